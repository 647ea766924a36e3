"""Tensor parallelism: each rank computes with its own rows or columns, and masks those alone."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.distributed.fsdp2 import DTensorStore, Fsdp2Store
from lightning_sp24.distributed.ranks import all_gather
from lightning_sp24.internals import styles
from lightning_sp24.internals.sharding import blocks, is_dtensor, is_fsdp_class, is_shard
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.store import WeightStore, features


class SplitStore(DTensorStore):
    """The last dimension of the weight's mesh splits it. A packed layer, such as a gate and an up
    projection in one, is split block by block.
    """

    is_split = True

    def __init__(self, layer: Any) -> None:
        mesh, placement = layer.weight.device_mesh, layer.weight.placements[-1]
        self._split_ranks = mesh.get_group(mesh.ndim - 1)
        self._index, self._degree = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
        self.split_dim: int = placement.dim % 2
        self.blocks = blocks(placement)
        super().__init__(layer)
        self.parts *= self._degree

    @property
    def held_shape(self) -> tuple[int, int]:
        rows, cols = self.shape
        return (rows, cols // self._degree) if self.split_dim else (rows // self._degree, cols)

    @property
    def kind(self) -> tuple[object, ...]:
        return super().kind, self._split_ranks

    def cut(self, whole: Tensor) -> Tensor:
        return super().cut(self._shard_of(whole))

    def gather(self, local: Tensor) -> Tensor:
        return self._joined(super().gather(local))

    def held_mask(self, whole: Tensor) -> Tensor:
        return self._shard_of(whole).contiguous()

    def whole_mask(self, held: Tensor) -> Tensor:
        return self._joined(held).to(held.device)

    def _shard_of(self, whole: Tensor) -> Tensor:
        dim = self.split_dim
        by_rank = whole.unflatten(dim, (self.blocks, self._degree, -1))
        return by_rank.select(dim + 1, self._index).flatten(dim, dim + 1)

    def _joined(self, held: Tensor) -> Tensor:
        dim = self.split_dim
        by_rank = all_gather(held.to(self.device).contiguous(), self._split_ranks)
        by_block = by_rank.unflatten(dim + 1, (self.blocks, -1)).movedim(0, dim + 1)
        return by_block.flatten(dim, dim + 2).contiguous()


class SplitFsdp2Store(SplitStore, Fsdp2Store):
    """FSDP2 shards what tensor parallelism has left to each rank."""

    _MESH_DIM = -2


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    return {
        layer: (SplitFsdp2Store if is_gathered else SplitStore)(layer)
        for layer, is_gathered in split_layers(wrapper, layers).items()
    }


def split_layers(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, bool]:
    """The layers that tensor parallelism splits, each with whether FSDP2 gathers it too."""
    gathered = _gathered(wrapper)
    found = {layer: parent_of(layer) in gathered for layer in layers}
    return {layer: found[layer] for layer in found if _is_split(layer.weight, found[layer])}


def first_rank_with_this_batch(wrapper: nn.Module) -> int:
    """Ranks that split a model each compute the gradient of whatever is left whole, and nothing
    averages those. So they have to draw the same random numbers.
    """
    gathered = _gathered(wrapper)
    for module in wrapper.modules():
        for weight in module.parameters(recurse=False):
            if _is_split(weight, module in gathered):
                mesh = weight.device_mesh  # type: ignore[attr-defined]
                return dist.get_global_rank(mesh.get_group(mesh.ndim - 1), 0)
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def obstacle(layer: Any, is_gathered: bool) -> str:
    """Why no store can take one of the `split_layers`, or "" if one can."""
    weight = layer.weight
    *outer, last = weight.placements
    is_sharded_too = bool(outer) and is_shard(outer[-1])
    is_known = (
        isinstance(layer, nn.Linear)
        and weight.shape == features(layer)[::-1]
        and is_shard(last)
        and (is_sharded_too and not any(map(is_shard, outer[:-1])) if is_gathered else not outer)
        and (blocks(last) == 1 or (not outer and styles.is_transformers_forward(layer)))
    )
    if not is_known:
        return f"its weight is placed as {weight.placements}"
    if weight.shape[last.dim] % (4 * blocks(last) * weight.device_mesh.size(len(outer))):
        return "its shards cut 4x4 tiles"
    return ""


def _is_split(weight: Any, is_gathered: bool) -> bool:
    """Whether a weight is still distributed in the forward pass."""
    if not is_dtensor(weight):
        return False
    *outer, last = weight.placements
    return not (is_gathered and last.is_shard() and all(axis.is_replicate() for axis in outer))


def _gathered(wrapper: nn.Module) -> set[nn.Module]:
    units = (module for module in wrapper.modules() if is_fsdp_class(type(module)))
    return {inner for unit in units for inner in unit.modules()}
