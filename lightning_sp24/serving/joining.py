"""Running packed layers that share an input as one GEMM: gate and up, or query, key and value.

The layers stay in the model as they are. Any call that needs gradients, or that a hook or an
adapter could tell from the model's own code, runs them one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.activations import Activation
from lightning_sp24.conversion import fusion, sharing
from lightning_sp24.conversion.blocks import is_known_attention
from lightning_sp24.conversion.override import Override
from lightning_sp24.nn.guards import unmixed_class
from lightning_sp24.serving import packed_gemm
from lightning_sp24.serving.packed import PackedLayer

_BLOCK_ROWS = 64
_PROJECTIONS = "q_proj", "k_proj", "v_proj"
# These give all three the same tensor, and take results that are slices of a wider one.
_SELF_ATTENTION = {
    f"{family}Attention"
    for family in (
        *("Gemma", "Gemma2", "Gemma3", "GptOss", "Granite", "Llama", "Mistral", "Mixtral", "Olmo"),
        *("Olmo2", "Olmoe", "Phi", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3"),
    )
}


class JointLayers:
    """Packed layers whose storage lies end to end, so that they can be multiplied as one matrix."""

    def __init__(self, layers: Sequence[PackedLayer]) -> None:
        self._layers, self._sizes = layers, [layer.matrix_shape[0] for layer in layers]
        self._whole = nn.Module()  # CUDA graphs copy a tensor at each replay, unless it is a buffer
        self._parts: list[Tensor] = []
        self.is_open = False
        self._last: tuple[Tensor | None, Sequence[Tensor]] = None, ()
        for layer in layers:
            layer.joint = self
        self.lay_out()

    def lay_out(self) -> None:
        """Make each layer's storage a view of one tensor, if all are still packed alike."""
        if self._is_laid_out():
            return
        self._whole, self._parts = nn.Module(), []
        kinds = {_kind(layer) for layer in self._layers}
        if None in kinds or len(kinds) > 1:
            return
        with torch.inference_mode(False):
            for name, rows_of_entry in (("packed_scales", 1), ("packed", _BLOCK_ROWS)):
                held = [getattr(layer, name) for layer in self._layers]
                whole = None if held[0] is None else torch.cat(held)
                self._whole.register_buffer(name, whole)
                if whole is not None:
                    self._parts = list(whole.split([size // rows_of_entry for size in self._sizes]))
                    for layer, part in zip(self._layers, self._parts, strict=True):
                        setattr(layer, name, part)

    def takes(self, x: Tensor) -> bool:
        return not (torch.is_grad_enabled() or x.is_nested) and self._is_laid_out()

    def __call__(self, x: Tensor) -> Tensor:
        """The layers' results side by side, for an input that it `takes`."""
        biases: list[Any] = [layer._parameters["bias"] for layer in self._layers]
        bias = None
        if any(part is not None for part in biases):  # joined anew, as they are parameters
            pairs = zip(biases, self._sizes, strict=True)
            bias = torch.cat([x.new_zeros(size) if part is None else part for part, size in pairs])
        whole: Any = self._whole._buffers
        x = self._layers[0].checked(x, rows := sum(self._sizes), bias)
        return packed_gemm.linear(x, whole["packed"], whole["packed_scales"], rows, bias)

    def split(self, results: Tensor) -> Sequence[Tensor]:
        return results.split(self._sizes, -1)

    def result_of(self, layer: nn.Module, x: Tensor) -> Tensor:
        """One layer's result. The first to be asked for an input computes those of all."""
        last_input, results = self._last
        if last_input is not x:
            self._last = x, (results := self.split(self(x)))
        return results[self._layers.index(layer)]

    def close(self) -> None:
        self.is_open, self._last = False, (None, ())

    def _is_laid_out(self) -> bool:
        pairs = zip(self._layers, self._parts, strict=False)
        are_held = (layer._buffers.get("packed") is part for layer, part in pairs)
        return len(self._parts) > 0 and all(are_held)


def _kind(layer: nn.Module) -> tuple[object, ...] | None:
    """What joint layers must have in common, or None for a layer that cannot be one of them."""
    if not isinstance(layer, PackedLayer) or layer.ignores_bias:
        return None
    kind = layer.matrix_shape[1], layer.weight_dtype, layer.is_fp8, layer.packed.device
    return None if layer.matrix_shape[0] % _BLOCK_ROWS else kind


class _PackedMlp:
    """An MLP whose first layers are one GEMM. In FP8, the last one's cast applies the gate."""

    def __init__(
        self, layers: list[Any], activation: Activation, activate: Callable[[Tensor], Tensor]
    ) -> None:
        *self._firsts, self._down = layers
        self._joint, self._activate = JointLayers(self._firsts), activate
        self._activation = int(activation)

    def __call__(self, x: Tensor) -> Tensor:
        down = self._down
        if not self._joint.takes(x):
            gate, *up = [layer(x) for layer in self._firsts]
        else:
            gate, *up = self._joint.split(both := self._joint(x))
            is_gated = both.shape[-1] == 2 * gate.shape[-1]
            if is_gated and down.is_fp8 and packed_gemm.has_kernels(x.device, True):
                rows, bias = down.matrix_shape[0], None if down.ignores_bias else down.bias
                down.checked(gate, rows, bias)
                weight = down.packed, down.packed_scales, rows, bias
                return packed_gemm.linear(both, *weight, self._activation)
        return down(self._activate(gate) * up[0] if up else self._activate(gate))


class _JointAttention(Override):
    """Lets query, key and value be one GEMM for as long as attention's own `forward` runs."""

    def __init__(self, attention: nn.Module, layers: list[PackedLayer]) -> None:
        super().__init__(attention, "forward")
        self._joint, self._guards = JointLayers(layers), sharing.guards_of(attention, layers)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._joint.is_open = self._guards.hold()
        try:
            return self.call_own(*args, **kwargs)
        finally:
            self._joint.close()


def join(model: nn.Module) -> None:
    """Join the packed layers of each gated MLP and each known self-attention."""
    for module in model.modules():
        children = {name for name, part in module.named_children() if isinstance(part, PackedLayer)}
        if len(children) < 3 or not any(map(_kind, module.children())):
            continue
        if unmixed_class(module).__name__ not in _SELF_ATTENTION:
            trace = fusion.trace_mlps(module, "forward", PackedLayer, _PackedMlp)
            if not isinstance(trace, str):
                fusion.FusedMethod(module, "forward", trace)
        elif is_known_attention(module) and children.issuperset(_PROJECTIONS):
            _JointAttention(module, [getattr(module, name) for name in _PROJECTIONS])
