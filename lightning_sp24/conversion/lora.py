"""Running PEFT's plain LoRA adapters in the block of the converted layer beneath them."""

from typing import Any

from torch import Tensor, nn

from lightning_sp24.conversion.override import Override
from lightning_sp24.nn.block import Lora
from lightning_sp24.nn.guards import Guards, full_name, is_unpatched
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.mlp import FusedLayers


class AdaptedLayer(Override):
    """Replaces the `forward` of a `lora.Linear`, which still gets every call that is not plain."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper, "forward")
        self._wrapper, self.base_layer, self._guards = wrapper, wrapper.base_layer, Guards()
        self._state, self._alone = self.base_layer.sp24, FusedLayers([self], None, None)
        parts = wrapper.lora_A, wrapper.lora_B, wrapper.lora_dropout
        self._parts = {name: [part[name] for part in parts] for name in wrapper.lora_A}
        self._guards.expect_item(vars(wrapper), "lora_variant", {})
        self._guards.pin_attribute(type(wrapper), "forward")
        self._guards.expect_plain_call(self.base_layer)
        for parent in (wrapper, *parts):
            self._guards.expect_item(vars(parent), "_modules", dict(parent._modules))
        for module in (module for part in parts for module in part.values()):
            self._guards.expect_item(module._parameters, "bias", None)
            self._guards.expect_plain_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(x := args[0]) is Tensor and not kwargs:
            y = self._state.take_ready(x)
            if y is not None or (y := self._alone.as_one(x)) is not None:
                return y
        return self.call_own(*args, **kwargs)

    def adapters(self, index: int) -> list[Lora] | None:
        """What PEFT would add now to a block's layer at `index`, or None if only PEFT can tell."""
        wrapper, found = self._wrapper, []
        if not self._guards.hold() or self._state.is_split or self._state.observer is not None:
            return None
        if wrapper.disable_adapters or wrapper.merged:  # if both, PEFT first undoes the merge
            return None if wrapper.disable_adapters and wrapper.merged else []
        for name in [name for name in wrapper.active_adapters if name in self._parts]:
            (a, b, dropout), scaling = self._parts[name], wrapper.scaling[name]
            rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0
            if isinstance(scaling, Tensor) or rate >= 1 or (rate and dropout.inplace):
                return None
            found.append((index, a.weight, b.weight, scaling, rate))
        return found


def is_plain_lora(module: Any) -> bool:
    """Whether it is PEFT's own LoRA layer, made of torch's own modules, on a converted layer."""
    if full_name(type(module)) != "peft.tuners.lora.layer.Linear" or "forward" in vars(module):
        return False
    matrices = set(map(type, (*module.lora_A.values(), *module.lora_B.values())))
    dropouts = set(map(type, module.lora_dropout.values()))
    are_torchs = matrices == {nn.Linear} and dropouts <= {nn.Dropout, nn.Identity}
    are_known = are_torchs and all(map(is_unpatched, (type(module), *matrices, *dropouts)))
    return are_known and type(module.base_layer).forward is SparseLayer.forward


def base_of(module: Any) -> Any:
    """The layer beneath adapters that have joined it, or else the module itself."""
    is_adapted = isinstance(module, nn.Module) and isinstance(Override.of(module), AdaptedLayer)
    return module.base_layer if is_adapted else module
