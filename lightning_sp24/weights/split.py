"""The owners of weights that tensor parallelism splits. Each multiplies by its rank's shard, and
leaves the collectives to the layer's style, as a dense layer does.

Importing this imports DTensor, which is slow.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.state import WeightState

_Observer = Callable[[Tensor, Tensor], Tensor]


class SplitWeight(LayerState):
    """By itself it serves a layer that is converted for dense FP8 alone."""

    def linear(self, x: Any, weight: Any, bias: Any, training: bool) -> Tensor:
        if not isinstance(weight, DTensor):  # the caller has taken this rank's shards itself
            return super().linear(arrived(x), weight, bias, training)
        mesh, is_rowwise = weight.device_mesh, splits_inputs(weight)
        x = own_features(x) if is_rowwise else all_features(x)
        y = super().linear(x, weight.to_local(), own_bias(bias, is_rowwise), training)
        placement = Partial() if is_rowwise else Shard(y.dim() - 1)
        return DTensor.from_local(y, mesh, [placement], run_check=False)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "A layer that tensor parallelism splits cannot be copied or pickled during a run. Copy "
            "the model before the run starts, or use its state_dict()."
        )


class ManagedSplitWeight(SplitWeight, WeightState):
    """Its masks cover this rank's shard."""

    _observer: Any = None

    @property
    def observer(self) -> _Observer | None:  # type: ignore[override]
        return None if self._observer is None else self._observe_whole

    @observer.setter
    def observer(self, observer: _Observer | None) -> None:
        self._observer = observer

    def _observe_whole(self, x: Any, y: Any) -> Tensor:
        """Calibration needs all features, so its few steps gather them."""
        if not self._observer.is_wanted:
            return y
        if isinstance(y, DTensor):
            seen = self._observer(arrived(x.detach().full_tensor()), arrived(y.full_tensor()))
            return DTensor.from_local(seen, y.device_mesh, [Replicate()], run_check=False)
        store: Any = self.store
        mesh = store.parameter.device_mesh
        mesh = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]
        if store.split_dim:
            return self._observer(_joined(x.detach(), mesh), y)
        whole = _joined(y.unflatten(-1, (store.blocks, -1)), mesh)
        seen = self._observer(x, whole.flatten(-2)).view_as(whole)
        replicated = DTensor.from_local(seen, mesh, [Replicate()], run_check=False)
        return own_features(replicated).flatten(-2)


def splits_inputs(weight: DTensor) -> bool:
    placement: Any = weight.placements[-1]
    return placement.dim % 2 == 1


def all_features(x: DTensor) -> Tensor:
    """The input of a column-wise layer, whose gradient is one term of a sum over the ranks."""
    return arrived(placed(x, Replicate()).to_local(grad_placements=[Partial()]))


def own_features(x: DTensor) -> Tensor:
    return arrived(placed(x, Shard(x.dim() - 1)).to_local())


def own_bias(bias: DTensor | None, is_rowwise: bool) -> Tensor | None:
    """A row-wise layer's outputs are summed, so one rank adds it. All need its gradient."""
    if bias is None:
        return None
    local = bias.to_local()
    return local - local.detach() if is_rowwise and bias.device_mesh.get_local_rank() else local


def placed(tensor: DTensor, placement: Placement, async_op: bool = False) -> DTensor:
    """A redistribution that changes nothing would still reduce the gradient."""
    if tensor.placements == (placement,):
        return tensor
    return tensor.redistribute(placements=[placement], async_op=async_op)


def arrived(tensor: Tensor) -> Tensor:
    """The kernels take pointers, so they would not wait for a collective."""
    return _Arrived.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _joined(own: Tensor, mesh: DeviceMesh) -> Tensor:
    split = DTensor.from_local(own, mesh, [Shard(own.dim() - 1)], run_check=False)
    return arrived(split.full_tensor())
