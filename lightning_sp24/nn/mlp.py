"""Calling the converted layers of an MLP as one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.core import mlp, portable
from lightning_sp24.core.function import eager_mlp, traced_mlp
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.ops.usage import FUSED
from lightning_sp24.weights.watch import unwatched

_UNFIT = "its layers differ in their settings, or the kernels do not take their sizes or backend"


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
        self._usages, self._status = [it.sp24.usage for it in layers], ""
        self.report(FUSED)

    def report(self, status: str) -> None:
        self._status = status
        for usage in self._usages:
            usage.fusion = status

    def __call__(self, x: Tensor) -> Tensor:
        if ops.is_eager(x) and not x.is_nested:
            with unwatched():
                if (y := self._as_one(x)) is not None:
                    return y
        elif _is_compiling_plainly(x) and (y := self._as_one(x, is_eager=False)) is not None:
            return y
        first, *up, down = self._layers
        hidden = self._activate(first(x))
        return down(hidden * up[0](x) if up else hidden)

    def _as_one(self, x: Tensor, is_eager: bool = True) -> Tensor | None:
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
            facts.append((owner.config, weight, bias, is_eager and owner.caches(w)))
        if is_eager and not ops.all_eager(x, *weights):
            return None
        input = x.shape, x.dtype, (device := x.device), x.requires_grad
        modes = autocast_on(device), torch.is_grad_enabled(), is_eager and layer.training
        plan = (mlp.plan_for if is_eager else mlp.make_plan)(
            self._activation, input, *modes, *facts
        )
        if (
            is_eager
            and owner.config.has_sparse_gemm
            and self._status != (status := FUSED if plan else _UNFIT)
        ):
            self.report(status)
        if plan is None:
            return None
        if is_eager:
            return eager_mlp(x, plan, owners, *weights, *biases)
        return traced_mlp(x, plan, [it.for_graph() for it in owners], *weights, *biases)


def _is_compiling_plainly(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and not (x.is_nested or portable.is_needed())
