"""Calling the converted layers of an MLP, or layers that have one input, as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.core import portable
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.nn import block
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.ops.usage import FUSED
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.store import is_transposed

_UNFIT = "its parts differ in settings or dtype, or the kernels do not take their sizes or backend"
_HOOKED = "its adapters are not plain LoRA, are hooked, or have been added or replaced"


class PlainLayer:
    """A layer that is not converted, in an MLP whose last layer prunes the hidden values."""

    def __init__(self, layer: nn.Module, last: SparseLayer) -> None:
        self._layer: Any = layer
        self.sp24 = LayerState(last.sp24.config, DENSE, is_transposed(layer), None)  # type: ignore[arg-type]

    def parameters_for(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._layer.weight, self._layer.bias

    def __call__(self, x: Tensor) -> Tensor:
        return self._layer(x)


class FusedLayers:
    """A block's layers as one autograd node and one C call each way, with any LoRA adapters."""

    is_joined = False

    def __init__(self, layers: Sequence[Any], activation: Activation | None, activate: Any) -> None:
        """`activate` is the model's own form of an MLP's `activation`."""
        self._layers, self._activation, self._activate = layers, activation, activate
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self._adapted = [pair for pair in enumerate(layers) if hasattr(pair[1], "base_layer")]
        of_mlp = () if activation is None else self._bases
        self._usages = [base.sp24.usage for base in of_mlp if base.sp24.usage]
        self.report(FUSED)

    def report(self, status: str) -> None:
        if not torch.compiler.is_compiling():
            self._status = status
            for usage in self._usages:
                usage.fusion = status

    def as_one(self, x: Tensor) -> Any:
        """The output, or that of each sibling, or None if the layers have to run one by one."""
        last, adapters = self._bases[-1], []
        for index, layer in self._adapted:
            if (active := layer.adapters(index)) is None:
                self.report(_HOOKED)
                return None
            adapters += active
        if x.is_nested or (state := last.sp24).gemms == DENSE or state.rests(last.training):
            return None
        states = [layer.sp24 for layer in self._bases]
        parameters: list[Any] = []
        for layer in self._bases:
            parameters += layer.parameters_for(x)
        is_eager = ops.all_eager(x, *parameters[::2])
        for _, a, b, _, _ in adapters:
            is_eager = is_eager and ops.all_eager(a, b)
        if not (is_eager or (torch.compiler.is_compiling() and not portable.is_needed())):
            return None
        how = self._activation, None, None, adapters, self.is_joined
        y = block.call(states, x, parameters, is_eager, *how)
        status = _UNFIT if y is None else FUSED
        if is_eager and self._status != status and (state.gemms.is_sparse or adapters):
            self.report(status)
        return y

    def __call__(self, x: Tensor) -> Tensor:
        return self._one_by_one(x) if (y := self.as_one(x)) is None else y

    def _one_by_one(self, x: Tensor) -> Tensor:
        first, *up, down = self._layers
        hidden = self._activate(first(x))
        return down(hidden * up[0](x) if up else hidden)


class JoinedMlp(FusedLayers):
    """A gated MLP whose gate and up are the halves of one layer, as Phi-3's are."""

    is_joined = True

    def _one_by_one(self, x: Tensor) -> Tensor:
        both, down = self._layers
        gate, up = both(x).chunk(2, -1)
        return down(self._activate(gate) * up)
