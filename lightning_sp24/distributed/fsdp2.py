"""FSDP2: each rank holds one chunk of a DTensor, along its mesh's last dimension."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.internals.sharding import is_dtensor, is_fsdp_class
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import SelectInto, WeightStore, is_transposed


class Fsdp2Store(WeightStore):
    is_sharded = is_gathered = True
    _MESH_DIM = -1

    def __init__(self, layer: Any) -> None:
        self._shard = layer.weight
        super().__init__(layer)
        mesh = self._shard.device_mesh
        self.device = torch.empty(0, device=mesh.device_type).device
        along = mesh.ndim + self._MESH_DIM
        self.parts, self._ranks = mesh.size(along), mesh.get_group(along)
        self._dim = self._shard.placements[along].dim ^ is_transposed(layer)
        self._size = self.held_shape[self._dim]
        unit = self._size // layer.experts if isinstance(layer, Stack) else 1
        self._chunk = unit * -(-self._size // (unit * self.parts))
        self._start = min(self._chunk * mesh.get_local_rank(along), self._size)
        self._length = min(self._chunk, self._size - self._start)
        self.holds_whole_tiles = self._chunk % 4 == 0 and self._size % 4 == 0

    @property
    def parameter(self) -> Tensor:
        weight = self.layer.weight  # which moving the model to another device may replace
        return weight if is_dtensor(weight) else self._shard

    @property
    def kind(self) -> tuple[object, ...]:
        return super().kind, self._ranks, self._dim, self.holds_whole_tiles

    def local(self, like_parameter: Any = None) -> Tensor:
        tensor: Any = self.parameter if like_parameter is None else like_parameter
        with torch.no_grad():
            return super().local(tensor.to_local() if is_dtensor(tensor) else tensor)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(self._dim, self._start, self._length)

    def cut_mask(self, mask: Tensor) -> Tensor:
        if self.holds_whole_tiles:
            mask = mask.narrow(self._dim, self._start // 4, self._length // 4)
        else:
            mask = masks.compress(Fsdp2Store.cut(self, masks.expand(mask, *self.held_shape)))
        return mask.contiguous().to(self.parameter.device)

    def gather(self, local: Tensor) -> Tensor:
        own = local.movedim(self._dim, 0)
        padded = own.new_zeros((self._chunk, own.shape[1]), device=self.device)
        padded[: len(own)] = own
        return self._from_all_ranks(padded)[: self._size].movedim(0, self._dim)

    def whole_bias(self) -> Tensor | None:
        bias: Any = super().whole_bias()
        return bias.to(self.device).full_tensor() if is_dtensor(bias) else bias

    @classmethod
    def select_masks(
        cls,
        stores: Sequence[Self],
        parts: Sequence[Tensor],
        out: Sequence[Tensor],
        select: SelectInto,
    ) -> None:
        """Each rank chooses for its own tiles, and one collective joins all the masks."""
        first = stores[0]
        if not first.holds_whole_tiles:
            for store, part, mask in zip(stores, parts, out, strict=True):
                select([Fsdp2Store.gather(store, part)], [mask])
            return
        dim, shapes = first._dim, [masks.compact_shape(*part.shape) for part in parts]
        sizes = [it._chunk // 4 * mask.shape[1 - dim] for it, mask in zip(stores, out, strict=True)]
        flat = parts[0].new_zeros(sum(sizes), dtype=torch.int16)
        # A last rank's shard can be short, or empty.
        own = [it[: h * w].view(h, w) for it, (h, w) in zip(flat.split(sizes), shapes, strict=True)]
        select(parts, own)
        by_rank = first._from_all_ranks(flat.to(first.device).unsqueeze(0))
        if dim == 0 and by_rank.numel() == sum(map(Tensor.numel, out)):
            torch.split_with_sizes_copy(
                by_rank, sizes, 1, out=[m.view(len(by_rank), -1) for m in out]
            )
            return
        for store, joined, mask in zip(stores, by_rank.split(sizes, 1), out, strict=True):
            for tiles, run in zip(mask.split(store._chunk // 4, dim), joined, strict=False):
                tiles.copy_(run[: tiles.numel()].view(tiles.shape))

    def _from_all_ranks(self, own: Tensor) -> Tensor:
        whole = own.new_empty((len(own) * self._ranks.size(), own.shape[1]))
        # As bytes, because NCCL has no int16.
        dist.all_gather_into_tensor(whole.view(torch.uint8), own.view(torch.uint8), self._ranks)
        return whole


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    return {layer: Fsdp2Store(layer) for layer in layers if is_dtensor(layer.weight)}


def reshard(wrapper: nn.Module) -> None:
    modules: Iterable[Any] = wrapper.modules()
    for module in modules:
        if is_fsdp_class(type(module)):
            module.reshard()
