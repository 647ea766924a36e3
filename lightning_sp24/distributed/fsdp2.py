"""FSDP2: each rank holds one chunk of a DTensor, along its mesh's last dimension."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.distributed.ranks import all_gather
from lightning_sp24.internals.sharding import is_dtensor, is_fsdp_class
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import SelectInto, WeightStore, is_transposed


class DTensorStore(WeightStore):
    """What FSDP2 and tensor parallelism have in common: the parameter is a DTensor."""

    is_sharded = True

    def __init__(self, layer: Any) -> None:
        self._shard, self._mesh = layer.weight, layer.weight.device_mesh
        super().__init__(layer)
        self.device = torch.empty(0, device=self._mesh.device_type).device

    @property
    def parameter(self) -> Tensor:
        # Moving the model may replace the weight, and a forward pass puts a gathered copy there.
        weight = self.layer.weight
        is_shard = is_dtensor(weight) and weight.device_mesh.ndim == self._mesh.ndim
        return weight if is_shard else self._shard

    def local(self, like_parameter: Any = None) -> Tensor:
        tensor: Any = self.parameter if like_parameter is None else like_parameter
        with torch.no_grad():
            return super().local(tensor.to_local() if is_dtensor(tensor) else tensor)

    def whole_bias(self) -> Tensor | None:
        bias: Any = super().whole_bias()
        return bias.to(self.device).full_tensor() if is_dtensor(bias) else bias


class Fsdp2Store(DTensorStore):
    is_gathered = True
    _MESH_DIM = -1

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        mesh, along = self._mesh, self._mesh.ndim + self._MESH_DIM
        self.parts, self._ranks = mesh.size(along), mesh.get_group(along)
        self._dim = self._shard.placements[along].dim ^ is_transposed(layer)
        self._size = self.held_shape[self._dim]
        unit = self._size // layer.experts if isinstance(layer, Stack) else 1
        self._chunk = unit * -(-self._size // (unit * self.parts))
        self._start = min(self._chunk * mesh.get_local_rank(along), self._size)
        self._length = min(self._chunk, self._size - self._start)
        self.holds_whole_tiles = self._chunk % 4 == 0 and self._size % 4 == 0

    @property
    def kind(self) -> tuple[object, ...]:
        return super().kind, self._ranks, self._dim, self.holds_whole_tiles

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(self._dim, self._start, self._length)

    def cut_mask(self, mask: Tensor) -> Tensor:
        if self.holds_whole_tiles:
            mask = mask.narrow(self._dim, self._start // 4, self._length // 4)
        else:
            mask = masks.compress(Fsdp2Store.cut(self, masks.expand(mask, *self.held_shape)))
        return mask.contiguous().to(self.parameter.device)

    def gather(self, local: Tensor) -> Tensor:
        rows = local.movedim(self._dim, 0)
        padded = rows.new_zeros((self._chunk, rows.shape[1]), device=self.device)
        padded[: len(rows)] = rows
        return all_gather(padded, self._ranks).flatten(0, 1)[: self._size].movedim(0, self._dim)

    @classmethod
    def select_masks(cls, parts: Mapping[Self, Tensor], select: SelectInto) -> list[Tensor]:
        """Each rank chooses for its own tiles, and one collective joins all the masks."""
        first, out = next(iter(parts)), {store: store.new_mask() for store in parts}
        if not first.holds_whole_tiles:
            for store, part in parts.items():
                select([Fsdp2Store.gather(store, part)], [out[store]])
            return list(out.values())
        dim, shapes = first._dim, [masks.compact_shape(*part.shape) for part in parts.values()]
        sizes = [store._chunk // 4 * mask.shape[1 - dim] for store, mask in out.items()]
        flat = parts[first].new_zeros(sum(sizes), dtype=torch.int16)
        # A last rank's shard can be short, or empty.
        slots = zip(flat.split(sizes), shapes, strict=True)
        select(list(parts.values()), [slot[: h * w].view(h, w) for slot, (h, w) in slots])
        by_rank = all_gather(flat.to(first.device), first._ranks)
        if dim == 0 and by_rank.numel() == sum(map(Tensor.numel, out.values())):
            views = [mask.view(len(by_rank), -1) for mask in out.values()]
            torch.split_with_sizes_copy(by_rank, sizes, 1, out=views)
        else:
            for (store, mask), joined in zip(out.items(), by_rank.split(sizes, 1), strict=True):
                for tiles, run in zip(mask.split(store._chunk // 4, dim), joined, strict=False):
                    tiles.copy_(run[: tiles.numel()].view(tiles.shape))
        return list(out.values())


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    return {layer: Fsdp2Store(layer) for layer in layers if is_dtensor(layer.weight)}


def reshard(wrapper: nn.Module) -> None:
    modules: Iterable[Any] = wrapper.modules()
    for module in modules:
        if is_fsdp_class(type(module)):
            module.reshard()
