"""Calling the converted layers of an MLP as one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.autograd import mlp
from lightning_sp24.autograd.function import eager_mlp
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.weights.watch import unwatched


class FusedMlp:
    """One autograd node and one C call each way, which takes less CPU time than dense layers do."""

    def __init__(
        self,
        layers: Sequence[SparseLayer],
        activation: Activation,
        activate: Callable[[Tensor], Tensor],
    ) -> None:
        """`activate` is the model's own form of the `activation`."""
        self._layers, self._activation, self._activate = layers, activation, activate

    def __call__(self, x: Tensor) -> Tensor:
        if ops.is_eager(x) and not x.is_nested:
            with unwatched():
                if (y := self._as_one(x)) is not None:
                    return y
        first, *up, down = self._layers
        hidden = self._activate(first(x))
        return down(hidden * up[0](x) if up else hidden)

    def _as_one(self, x: Tensor) -> Tensor | None:
        owners, weights, biases, facts = [], [], [], []
        for layer in self._layers:
            owner, w, b = layer.sp24, layer.weight, layer.bias
            if owner.rests:
                return None
            owners.append(owner)
            weights.append(w)
            biases.append(b)
            bias = None if b is None else (b.shape, b.dtype, b.device, b.requires_grad)
            weight = w.shape, w.dtype, w.device, w.requires_grad
            facts.append((owner.config, weight, bias, owner.caches(w)))
        if ops.all_eager(x, *weights):
            input = x.shape, x.dtype, (device := x.device), x.requires_grad
            modes = autocast_on(device), torch.is_grad_enabled(), layer.training
            if plan := mlp.plan_for(self._activation, input, *modes, *facts):
                return eager_mlp(x, plan, owners, *weights, *biases)
        return None
