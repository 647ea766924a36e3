"""A layer that tensor parallelism splits. It multiplies by its rank's shard, and leaves the
collectives to the layer's style, as a dense layer does.

Importing this imports DTensor, which is slow.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from lightning_sp24.core.gemms import DENSE
from lightning_sp24.weights.layer_state import LayerState

_Linear = Callable[[LayerState, Tensor, Tensor, Tensor | None], Tensor]


def forward(linear: _Linear, state: LayerState, x: Any, weight: Tensor, bias: Any) -> Tensor:
    if state.gemms == DENSE:
        y = F.linear(x, weight, bias)
    elif not isinstance(weight, DTensor):  # the caller has taken this rank's shards itself
        y = linear(state, arrived(x), weight, bias)
    else:
        is_rowwise = splits_inputs(weight)
        local = local_features(x) if is_rowwise else all_features(x)
        y = linear(state, local, weight.to_local(), local_bias(bias, is_rowwise))
        placement = Partial() if is_rowwise else Shard(y.dim() - 1)
        y = DTensor.from_local(y, weight.device_mesh, [placement], run_check=False)
    return _observed(state, x, y) if getattr(state.observer, "is_wanted", False) else y


def _observed(state: Any, x: Any, y: Tensor) -> Tensor:
    """Show the observer all features, which the few steps of calibration have to gather."""
    observer, store = state.observer, state.store
    if isinstance(y, DTensor):
        seen = observer(arrived(x.detach().full_tensor()), arrived(y.full_tensor()))
        return DTensor.from_local(seen, y.device_mesh, [Replicate()], run_check=False)
    mesh = store.parameter.device_mesh
    mesh = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]
    if store.split_dim:
        return observer(_joined(x.detach(), mesh), y)
    whole = _joined(y.unflatten(-1, (store.blocks, -1)), mesh)
    seen = observer(x, whole.flatten(-2)).view_as(whole)
    replicated = DTensor.from_local(seen, mesh, [Replicate()], run_check=False)
    return local_features(replicated).flatten(-2)


def splits_inputs(weight: DTensor) -> bool:
    placement: Any = weight.placements[-1]
    return placement.dim % 2 == 1


def all_features(x: DTensor) -> Tensor:
    """The input of a column-wise layer, whose gradient is one term of a sum over the ranks."""
    return arrived(placed(x, Replicate()).to_local(grad_placements=[Partial()]))


def local_features(x: DTensor) -> Tensor:
    return arrived(placed(x, Shard(x.dim() - 1)).to_local())


def local_bias(bias: DTensor | None, is_rowwise: bool) -> Tensor | None:
    """This rank's bias. Of a row-wise layer only one rank adds it, but all get its gradient."""
    if bias is None:
        return None
    local = bias.to_local()
    return local - local.detach() if is_rowwise and bias.device_mesh.get_local_rank() else local


def placed(tensor: DTensor, placement: Placement, async_op: bool = False) -> DTensor:
    """Redistribute only if needed, as one that changes nothing would still reduce the gradient."""
    if tensor.placements == (placement,):
        return tensor
    return tensor.redistribute(placements=[placement], async_op=async_op)


def arrived(tensor: Tensor) -> Tensor:
    """Wait for the collective that fills a tensor, as kernels that take pointers would not."""
    return _Arrived.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _joined(shard: Tensor, mesh: DeviceMesh) -> Tensor:
    split = DTensor.from_local(shard, mesh, [Shard(shard.dim() - 1)], run_check=False)
    return arrived(split.full_tensor())
