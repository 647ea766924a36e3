"""The sparse layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import ops
from lightning_sp24.core import portable
from lightning_sp24.core.config import Fp8, LayerConfig, Target
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.nn import block, saving
from lightning_sp24.rules import rule_for_algo, rule_for_pattern
from lightning_sp24.tensor import Sparse24Tensor
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.store import is_transposed, oriented


class SparseLayer(saving.ConvertedModule):
    """Mixed in ahead of a dense layer's class. It adds no parameter and no buffer."""

    dense_class: ClassVar[type[nn.Module]]
    weight: Tensor
    bias: nn.Parameter
    sp24: LayerState

    @property
    def matrix(self) -> Tensor:
        """The weight as [out, in], the orientation of every mask."""
        return oriented(self, self.weight)

    def forward(self, input: Tensor) -> Tensor:
        if (output := (state := self.sp24).take_ready(input)) is not None:
            return output
        weight, bias = self.parameters_for(input)
        if state.rests(self.training):
            return F.linear(input, weight.t() if state.transposed else weight, bias)
        if state.is_split:
            from lightning_sp24.nn import split  # which imports DTensor, and that is slow

            return split.forward(linear, state, input, weight, bias)
        output = linear(state, input, weight, bias)
        return output if state.observer is None else state.observer(input, output)

    def parameters_for(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, as the forward of the layer's own class would use them."""
        config, weight = self.sp24.config, self.weight
        bias = None if config.ignores_bias else self.bias
        if config.casts_weight:
            return weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
        return weight, bias

    @torch.no_grad()
    def prune_(self) -> None:
        """Zero the weights that the forward pass leaves out."""
        if self.sp24.gemms.masks_weight and not self.weight.is_meta:
            saving.zero_pruned_(self.sp24, self.weight)

    def to_dense(self, masked: bool = True) -> nn.Module:
        """An independent layer of the original class, with the masked weight by default."""
        layer = copy.deepcopy(self)
        if masked:
            layer.prune_()
        return make_dense(layer)

    def extra_repr(self) -> str:
        config, gemms = self.sp24.config, self.sp24.gemms
        names = [name for name in ("dgrad", "wgrad") if getattr(gemms, name).sparse]
        mode = f"gemms={'+'.join(names)}" if names else "enabled=False"
        mode = f"gradient={gemms.gradient.value}" if gemms.forward.sparse else mode
        ours = f"2:4 {config.target}, {config.rule.name.lower()}, {mode}"
        parts = super().extra_repr(), ours if config.target else "dense FP8"
        return ", ".join(filter(None, parts))

    def sp24_states(self) -> dict[str, LayerState]:
        return {"weight": self.sp24}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.sp24 = self.sp24.unpickled_in(self)

    def _start(self, config: LayerConfig) -> None:
        self.sp24 = LayerState.start(config, is_transposed(self), self.weight.device)


def linear(state: LayerState, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What a converted layer computes."""
    gemms, y = state.gemms, None
    if gemms == DENSE:
        pass
    elif x.is_nested:
        y = forward_nested(lambda rows: linear(state, rows, weight, bias), x)
    elif ops.all_eager(x, weight):
        y = block.call((state,), x, (weight, bias), is_eager=True)
    elif isinstance(x, Sparse24Tensor):
        if gemms.forward.sparse:
            raise TypeError(
                "A 2:4 layer takes a dense input, as tensor cores take only one sparse operand. "
                "Call .to_dense() on it, or give it to an ordinary nn.Linear."
            )
    elif not portable.is_needed():
        y = block.call((state,), x, (weight, bias), is_eager=False)
    elif gemms.forward.sparse and not (portable.is_recording() and state.mask is not None):
        y = portable.linear(gemms, x, weight, bias, state.transposed)
    return F.linear(x, weight.t() if state.transposed else weight, bias) if y is None else y


class _SparseLinear(SparseLayer, nn.Linear):
    dense_class = nn.Linear

    def __init__(self, config: LayerConfig, *args: Any) -> None:
        super().__init__(*args)
        self._start(config)
        self.register_forward_pre_hook(keep_forward_called)

    @classmethod
    def from_dense(cls, linear: nn.Linear, **options: Any) -> Self:
        """A new layer that shares `linear`'s parameters. `options` are the constructor's."""
        if type(linear) is not nn.Linear:
            raise TypeError(
                f"from_dense takes a plain nn.Linear, and would discard the behaviour of a "
                f"{type(linear).__name__}. Use convert() for the other layers that it supports."
            )
        if inherited := sorted(options.keys() & {"bias", "device", "dtype"}):
            raise TypeError(
                f"from_dense shares the layer's parameters, so it takes no {inherited}."
            )
        if any(hooks for name, hooks in vars(linear).items() if name.endswith("_hooks")):
            raise ValueError("A new layer would lose this one's hooks. convert(layer) keeps them.")
        construct: Callable[..., Self] = cls  # a subclass, with nn.Linear's arguments
        layer = construct(linear.in_features, linear.out_features, device="meta", **options)
        layer.weight, layer.bias = linear.weight, linear.bias
        layer._start(layer.sp24.config)
        return layer.train(linear.training)


class Sparse24Linear(_SparseLinear):
    """An `nn.Linear` that multiplies by its weight pruned to 2:4. The weight itself stays dense.

    Args:
        pattern: "transposable" puts the forward pass and the input gradient on sparse tensor
            cores. "rowwise" keeps more of the weight, and speeds up the forward pass only.
        gradient: "ste" gives the weight its whole gradient; "dense" and "sparse" mask it.
        weight_grad: "mvue" puts the weight gradient on sparse tensor cores too, from an unbiased
            estimate of the output gradient.
        fp8: Multiply in FP8; with "all", while switched off too. 2:4 FP8 needs a Hopper GPU.
        backend: "auto", or one to force.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: str = "transposable",
        gradient: str = "ste",
        weight_grad: str = "exact",
        fp8: Fp8 = False,
        backend: str = "auto",
    ) -> None:
        rule = rule_for_pattern(pattern)
        config = LayerConfig.parse("weight", rule, gradient, backend, weight_grad, fp8)
        super().__init__(config, in_features, out_features, bias, device, dtype)


class Sparse24ActivationLinear(_SparseLinear):
    """An `nn.Linear` that prunes its input to 2:4.

    Args:
        algo: The default prunes each token by itself. A transposable rule speeds up the weight
            gradient too, but couples four neighbouring tokens, across the samples of a batch and,
            unless it is "causal1122", backward in time.
        gradient: "ste" gives the input its whole gradient; "dense" and "sparse" mask it.
        weight_grad: "mvue" speeds up the weight gradient under the default `algo` too.
        fp8: Multiply in FP8; with "all", while switched off too. 2:4 FP8 needs a Hopper GPU.
        backend: "auto", or one to force.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algo: str = "largest_abs_notranspose",
        gradient: str = "ste",
        weight_grad: str = "exact",
        fp8: Fp8 = False,
        backend: str = "auto",
    ) -> None:
        rule = rule_for_algo(algo)
        config = LayerConfig.parse("activation", rule, gradient, backend, weight_grad, fp8)
        super().__init__(config, in_features, out_features, bias, device, dtype)


def forward_nested(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Apply `forward` to the rows of a nested tensor, such as nn.TransformerEncoder evaluates."""
    if input.layout == torch.jagged:
        jagged: Any = input
        return torch.nested.nested_tensor_from_jagged(
            forward(jagged.values()), jagged.offsets(), jagged.lengths()
        )
    parts = input.unbind()
    joined = forward(torch.cat(parts))
    return torch.nested.as_nested_tensor(list(joined.split([len(part) for part in parts])))


def make_sparse(module: Any, config: LayerConfig) -> None:
    """Change a layer's class in place, which keeps its parameters, hooks and every reference."""
    if not isinstance(module, SparseLayer):
        module.__class__ = _sparse_class(module.__class__, config.target)
    else:
        module.sp24.release(masked=False)
        if not is_users_subclass(module):
            module.__class__ = _sparse_class(module.dense_class, config.target)
    module._start(config)


def make_dense(layer: SparseLayer) -> nn.Module:
    """Give a layer its dense class back. A user's subclass has none, and is only switched off."""
    layer.sp24.release()
    if is_users_subclass(layer):
        state = layer.sp24
        layer.sp24 = LayerState(state.config, DENSE, state.transposed, state.usage)
        return layer
    del layer.sp24
    module: nn.Module = layer
    module.__class__ = layer.dense_class
    allow_fused_evaluation(module)
    return module


def is_users_subclass(layer: SparseLayer) -> bool:
    return not type(layer).__module__.startswith("lightning_sp24.")


def keep_forward_called(module: nn.Module, args: tuple[object, ...]) -> None:
    """A pre-hook whose presence turns off nn.TransformerEncoderLayer's fused evaluation path,
    which reads the dense weights directly.
    """


def allow_fused_evaluation(module: nn.Module) -> None:
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is keep_forward_called:
            del module._forward_pre_hooks[key]


@functools.cache
def mixed_class(dense_class: type, mixin: type, prefix: str) -> Any:
    """A class with `mixin` ahead of `dense_class`. pickle cannot find it by its name, so each mixin
    reduces to a `_blank_*` function. Saved models name those functions, which must not move.
    """
    members = {"dense_class": dense_class, "sp24_mixin": mixin, "__repr__": nn.Module.__repr__}
    return type(prefix + dense_class.__name__, (mixin, dense_class), members)


class _MixedLayer(SparseLayer):
    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _blank_layer, (self.dense_class, self.sp24.config.target), self.__getstate__()


def _sparse_class(dense_class: type, target: Target | None) -> type[SparseLayer]:
    if dense_class is nn.Linear and target:
        return Sparse24Linear if target == "weight" else Sparse24ActivationLinear
    prefix = {"weight": "Sparse24", "activation": "Sparse24Activation", None: "Fp8"}[target]
    return mixed_class(dense_class, _MixedLayer, prefix)


def _blank_layer(dense_class: type, target: Target | None) -> SparseLayer:
    return object.__new__(_sparse_class(dense_class, target))
