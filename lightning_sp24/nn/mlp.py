"""Calling the converted layers of an MLP as one."""

from collections.abc import Callable, Sequence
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

_UNFIT = "its layers differ in their settings, or the kernels do not take their sizes or backend"


class PlainLayer:
    """A layer that is not converted, in an MLP whose last layer prunes the hidden values."""

    def __init__(self, layer: nn.Module, last: SparseLayer) -> None:
        self._layer: Any = layer
        self.sp24 = LayerState(last.sp24.config, DENSE, is_transposed(layer), None)  # type: ignore[arg-type]

    def parameters_for(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._layer.weight, self._layer.bias

    def __call__(self, x: Tensor) -> Tensor:
        return self._layer(x)


class FusedMlp:
    """An MLP as one autograd node and one C call each way: less CPU time than dense layers take."""

    def __init__(
        self,
        layers: Sequence[SparseLayer],
        activation: Activation,
        activate: Callable[[Tensor], Tensor],
    ) -> None:
        """`activate` is the model's own form of the `activation`."""
        self._layers, self._activation, self._activate = layers, activation, activate
        self._usages, self._status = [layer.sp24.usage for layer in layers if layer.sp24.usage], ""
        self.report(FUSED)

    def report(self, status: str) -> None:
        self._status = status
        for usage in self._usages:
            usage.fusion = status

    def __call__(self, x: Tensor) -> Tensor:
        if not x.is_nested and (y := self._as_one(x)) is not None:
            return y
        first, *up, down = self._layers
        hidden = self._activate(first(x))
        return down(hidden * up[0](x) if up else hidden)

    def _as_one(self, x: Tensor) -> Tensor | None:
        last = self._layers[-1]
        if (state := last.sp24).gemms == DENSE or state.rests(last.training):
            return None
        states = [layer.sp24 for layer in self._layers]
        parameters: list[Any] = []
        for layer in self._layers:
            parameters += layer.parameters_for(x)
        is_eager = ops.all_eager(x, *parameters[::2])
        if not (is_eager or (torch.compiler.is_compiling() and not portable.is_needed())):
            return None
        y = block.call(states, x, parameters, is_eager, self._activation)
        status = _UNFIT if y is None else FUSED
        if is_eager and self._status != status and state.gemms.is_sparse:
            self.report(status)
        return y
