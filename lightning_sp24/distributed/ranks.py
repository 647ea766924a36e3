"""What the processes of a run tell each other."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Value = TypeVar("_Value")


def all_gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's contiguous `part`, as [ranks, *part.shape]."""
    by_rank = part.new_empty((group.size(), *part.shape))
    # As bytes, because NCCL has no int16.
    received, sent = (tensor.view(-1).view(torch.uint8) for tensor in (by_rank, part))
    dist.all_gather_into_tensor(received, sent, group)
    return by_rank


class Ranks:
    """The processes of one run. Every method is a collective."""

    def __init__(self, count: int, device: torch.device | None) -> None:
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

    def first(self, value: _Value) -> _Value:
        """The value that rank 0 passed."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, device=self._device)
        return box[0]
