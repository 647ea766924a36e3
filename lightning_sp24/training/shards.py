"""The part of a weight that this process holds: all of it, an FSDP2 shard or an FSDP1 slice.

Matrices are [out, in]. Masks always cover the whole weight, and are the same on every rank.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.nn.sharded import is_dtensor


class Part:
    """A weight that is held whole."""

    def __init__(self, local: Tensor) -> None:
        self.local = local
        self.shape = (local.shape[0], local.shape[1])
        self.device = local.device
        """Where the layer computes, which is not where an offloaded shard is kept."""
        self.count = 1
        """How many parts make up the weight."""

    def cut(self, whole: Tensor) -> Tensor:
        """This part of a whole matrix."""
        return whole

    def cut_mask(self, mask: Tensor) -> Tensor:
        """The compact mask of `local`."""
        return mask.to(self.local.device)

    def gather(self, local: Tensor) -> Tensor:
        """The whole matrix. A collective."""
        return local

    def mask_by(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """The whole weight's mask under a rule that looks at one tile at a time. A collective."""
        return choose(self.local)

    def scaled(self, columns: Tensor) -> "Part":
        """This part, in a new tensor, of the weight with each column multiplied by a factor."""
        part = copy.copy(self)
        part.local = self.local * self.cut(columns.expand(self.shape)).to(self.local.device)
        return part

    def nonzeros(self) -> Tensor:
        """The whole weight's non-zero entries as a compact mask. A collective."""
        return self.mask_by(lambda matrix: masks.compress(matrix != 0))


class Shard(Part):
    """One of the chunks of a DTensor along its mesh's last dimension."""

    def __init__(self, tensor: Any, transposed: bool) -> None:
        local, mesh = tensor.to_local(), tensor.device_mesh
        super().__init__(local.t() if transposed else local)
        self.shape = tuple(tensor.shape)[:: -1 if transposed else 1]
        self.device = torch.empty(0, device=mesh.device_type).device
        self.count = mesh.size(mesh.ndim - 1)
        self._group = mesh.get_group(mesh.ndim - 1)
        self._dim = tensor.placements[-1].dim ^ transposed
        self._size = self.shape[self._dim]
        self._chunk = -(-self._size // self.count)
        self._start = min(self._chunk * mesh.get_local_rank(mesh.ndim - 1), self._size)
        self._holds_whole_tiles = self._chunk % 4 == 0 and self._size % 4 == 0

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(self._dim, self._start, self.local.shape[self._dim])

    def cut_mask(self, mask: Tensor) -> Tensor:
        if self._holds_whole_tiles:
            mask = mask.narrow(self._dim, self._start // 4, self.local.shape[self._dim] // 4)
        else:
            mask = masks.compress(self.cut(masks.expand(mask, *self.shape)))
        return mask.contiguous().to(self.local.device)

    def gather(self, local: Tensor) -> Tensor:
        return self._join(local, self._chunk, self._size)

    def mask_by(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        if not self._holds_whole_tiles:
            return choose(self.gather(self.local))
        own = choose(self.local.to(self.device))
        return self._join(own, self._chunk // 4, self._size // 4).contiguous()

    def _join(self, own: Tensor, chunk: int, size: int) -> Tensor:
        own = own.movedim(self._dim, 0)
        padded = own.new_zeros((chunk, own.shape[1]), device=self.device)
        padded[: len(own)] = own
        whole = padded.new_empty((chunk * self.count, own.shape[1]))
        # As bytes, because NCCL has no int16.
        dist.all_gather_into_tensor(whole.view(torch.uint8), padded.view(torch.uint8), self._group)
        return whole[:size].movedim(0, self._dim)


class Slice(Part):
    """A run, perhaps empty, of the flattened weight. `local` is a matrix of one row."""

    def __init__(
        self,
        flat: Tensor,
        shape: tuple[int, int],
        transposed: bool,
        start: int,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        super().__init__(flat.unsqueeze(0))
        self.shape, self.device, self.count = shape, device, group.size()
        self._transposed, self._group = transposed, group
        self._span = slice(start, start + len(flat))

    def cut(self, whole: Tensor) -> Tensor:
        return (whole.t() if self._transposed else whole).flatten()[None, self._span]

    def cut_mask(self, mask: Tensor) -> Tensor:
        return masks.compress(self.cut(masks.expand(mask, *self.shape))).to(self.local.device)

    def gather(self, local: Tensor) -> Tensor:
        # A sum, because the ranks' runs can differ in length by as much as the whole weight.
        stored = local.new_zeros(self.shape[:: -1 if self._transposed else 1], device=self.device)
        stored.view(-1)[self._span] = local[0]
        dist.all_reduce(stored, group=self._group)
        return stored.t() if self._transposed else stored

    def mask_by(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        return choose(self.gather(self.local))


def part_of(layer: nn.Module, like_weight: Any) -> Part:
    """`like_weight` is the layer's weight or its gradient, in the orientation that it stores."""
    tensor, transposed = like_weight.detach(), not isinstance(layer, nn.Linear)
    if is_dtensor(tensor):
        return Shard(tensor, transposed)
    return Part(tensor.t() if transposed else tensor)


class Ranks:
    """The processes of one run. Every method is a collective."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count = count
        self.index = dist.get_rank() if count > 1 else 0
        self._device = device

    def sum(self, values: list[Any]) -> list[Any]:
        """The sums over ranks of a list, or a table, of numbers."""
        if self.count == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(totals)
        return totals.tolist()

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """What each rank passed."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Any) -> list[Any]:
        """What each rank passed, on rank 0. The others get nothing."""
        values = [value] * self.count if self.index == 0 else []
        if self.count > 1:
            dist.gather_object(value, values or None, dst=0)
        return values

    def first(self, value: int) -> int:
        """The value that rank 0 passed."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, device=self._device)
        return box[0]
