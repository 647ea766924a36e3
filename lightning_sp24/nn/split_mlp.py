"""Calling an MLP that tensor parallelism splits as one, on this rank's shards."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard

from lightning_sp24.activations import Activation
from lightning_sp24.internals import pytorch
from lightning_sp24.internals.styles import Style, style_of
from lightning_sp24.nn import split
from lightning_sp24.nn.linear import SparseLayer, linear
from lightning_sp24.nn.mlp import FusedLayers


class SplitMlp(FusedLayers):
    """Column-wise layers, then a row-wise one. It does what their styles would at its two ends."""

    def __init__(
        self,
        layers: Sequence[SparseLayer],
        activation: Activation,
        activate: Callable[[Tensor], Tensor],
        ends: tuple[Style, Style],
    ) -> None:
        shards: Any = [_Shard(layer, layer is layers[-1]) for layer in layers]
        super().__init__(shards, activation, activate)
        self._whole_layers, self._ends, self._patches = layers, ends, _patches(layers)

    def __call__(self, x: Any) -> Tensor:
        first, *up, down = self._whole_layers
        if _patches(self._whole_layers) != self._patches or down.sp24.rests(down.training):
            hidden = self._activate(first(x))
            return down(hidden * up[0](x) if up else hidden)
        weight: Any = first.weight
        mesh, (start, end) = weight.device_mesh, self._ends
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [start.input_layout], run_check=False)
        term = super().__call__(split.all_features(x))
        y = DTensor.from_local(term, mesh, [Partial()], run_check=False)
        y = split.placed(y, end.output_layout, async_op=not torch.compiler.is_compiling())
        return y.to_local() if end.gives_local else y


def styles_at_ends(layers: Sequence[Any]) -> tuple[Style, Style] | None:
    """The styles of an MLP's first and last layers, if its hidden features stay on their ranks."""
    if not all(layer.sp24.is_split for layer in layers):
        return None
    first, *up, last = map(style_of, layers)
    if first is None or last is None or any(style != first for style in up):
        return None
    only_last = all(split.splits_inputs(layer.weight) == (layer is layers[-1]) for layer in layers)
    stays_split = first.output_layout == last.input_layout == Shard(-1)
    return (first, last) if only_last and stays_split else None


class _Shard:
    """What `FusedLayers` needs of a layer."""

    training = True  # or `SplitMlp` would have called the whole layers

    def __init__(self, layer: Any, is_rowwise: bool) -> None:
        self._layer, self._is_rowwise, self.sp24 = layer, is_rowwise, layer.sp24

    def parameters_for(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._layer.parameters_for(input)
        return weight.to_local(), split.local_bias(bias, self._is_rowwise)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(self.sp24, x, *self.parameters_for(x))


def _patches(layers: Sequence[Any]) -> list[tuple[object, ...]]:
    """What is attached to each layer. Whatever is added later has to run, layer by layer."""
    hooks = pytorch.CALL_HOOKS
    return [
        (sum(len(attrs[name]) for name in hooks), attrs.get("forward"), attrs.get("sp24"))
        for attrs in map(vars, layers)
    ]
