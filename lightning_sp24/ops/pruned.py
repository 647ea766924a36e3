"""Moving pruned values into masked weights and out again. On a GPU, 128 weights take one launch.

A non-zero at a pruned place has been written there by other code, and wins over the held value.
Nothing here moves a version counter, and nothing can be traced.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import kernels, selection
from lightning_sp24.backends.kernels import Operation
from lightning_sp24.ops.batched import run_on_kernels
from lightning_sp24.rules import Rule


class Part(NamedTuple):
    """A weight, or the piece of one that a rank holds."""

    values: Tensor
    """A view, [out, in]."""
    mask: Tensor
    """Compact, or a boolean matrix for a piece that cuts through tiles."""
    pruned: Tensor | None
    """As `new_pruned` gives, or None if the pruned values are zero and stay so."""

    @property
    def is_tiled(self) -> bool:
        return self.mask.dtype != torch.bool

    def new_pruned(self) -> Tensor:
        """Zeros to hold the pruned values: two for each row of a tile, or one for each entry."""
        return self.values.new_zeros((*self.mask.shape, 8) if self.is_tiled else self.mask.shape)


def merge_(parts: Sequence[Part], rule: Rule | None, backend: str) -> None:
    """Put the pruned values back. A `rule` mends each tile whose mask would drop a written one."""
    for values, mask, pruned in _launch(Operation.MERGE, parts, rule, backend):
        written = None if rule is None else masks.compress(values != 0) & ~mask
        chosen = mask
        if rule is not None and written is not None and written.any():
            chosen = mask.where(written == 0, selection.select(values, rule))
        if pruned is not None:
            values.data.copy_(values.where(values != 0, _spread(Part(values, mask, pruned))))
        mask.data.copy_(chosen)


def split_(parts: Sequence[Part], backend: str) -> None:
    """Moves the values that the masks prune out of the weights, and leaves zeros."""
    for part in _launch(Operation.SPLIT, parts, None, backend):
        values, mask, pruned = part
        kept = masks.expand(mask, *values.shape) if part.is_tiled else mask
        if pruned is not None and part.is_tiled:
            groups = _in_groups(values).gather(2, masks.places(~mask))
            pruned.copy_(groups.unflatten(0, (-1, 4)).transpose(1, 2).flatten(2))
        elif pruned is not None:
            pruned.copy_(values.masked_fill(kept, 0))
        values.data.masked_fill_(~kept, 0)


def refresh_(parts: Sequence[Part], previous: Sequence[Tensor], rule: Rule, backend: str) -> None:
    """Chooses the masks of whole weights anew, and copies the old ones to `previous`."""
    values, kept, pruned = zip(*parts, strict=True)
    if run_on_kernels(backend, [values], [kept]):
        kernels.over_weights(
            Operation.REFRESH, values, kept, previous_masks=previous, pruned=pruned, rule=rule
        )
        return
    for part, before in zip(parts, previous, strict=True):
        merge_([part], None, backend)
        before.copy_(part.mask)
        part.mask.data.copy_(selection.select(part.values, rule))
        split_([part], backend)


def _launch(
    operation: Operation, parts: Sequence[Part], rule: Rule | None, backend: str
) -> Iterator[Part]:
    """Run the operation on the parts that the kernels take, and yield the others."""
    by_kind = defaultdict(list)
    for part in parts:
        by_kind[part.is_tiled, part.values.device, part.values.dtype].append(part)
    for alike in by_kind.values():
        values, kept, pruned = zip(*alike, strict=True)
        if alike[0].is_tiled and run_on_kernels(backend, [values], [kept]):
            kernels.over_weights(operation, values, kept, pruned=pruned, rule=rule or 0)
        else:
            yield from (part for part in alike if part.values.numel())


def _spread(part: Part) -> Tensor:
    """The pruned values in their places."""
    assert part.pruned is not None
    if not part.is_tiled:
        return part.pruned
    (rows, cols), groups = part.values.shape, part.pruned.unflatten(2, (4, 2)).transpose(1, 2)
    whole = _in_groups(torch.zeros_like(part.values))
    whole.scatter_(2, masks.places(~part.mask), groups.flatten(0, 1))
    return whole.flatten(1)[:rows, :cols]


def _in_groups(matrix: Tensor) -> Tensor:
    """The matrix as [rows, groups, 4], padded to whole tiles."""
    return masks.in_groups(F.pad(matrix, (0, 0, 0, -len(matrix) % 4)))
