"""The plain-torch back end: the same masks and results as the kernels, at dense speed.

Its storage is the masked matrix itself.
"""

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends.base import Packed
from lightning_sp24.backends.selection import select
from lightning_sp24.rules import Rule


class ReferenceBackend:
    name = "reference"

    def sparsify(
        self, matrix: Tensor, dtype: torch.dtype, keep: Rule | Tensor, rows: bool, columns: bool
    ) -> Packed:
        mask = keep if isinstance(keep, Tensor) else select(matrix, keep)
        if not (rows or columns):
            return Packed(None, None, mask)
        masked = _prune(matrix, mask).to(dtype).contiguous()
        return Packed(masked if rows else None, masked.t() if columns else None, mask)

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return like.new_empty((rows, cols), dtype=dtype)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return storage.clone(memory_format=torch.contiguous_format)

    def matmul(
        self, storage: Tensor, rows: int, dense: Tensor, bias: Tensor | None, sparse_first: bool
    ) -> Tensor:
        left, right = (storage, dense) if sparse_first else (dense, storage)
        with torch.autocast(dense.device.type, enabled=False):
            if bias is None:
                return torch.mm(left, right.t())
            return torch.addmm(bias.to(dense.dtype), left, right.t())


def _prune(matrix: Tensor, mask: Tensor) -> Tensor:
    """Zero the pruned entries. A tile that would lose all its non-finite ones keeps NaNs."""
    kept = masks.expand(mask, *matrix.shape)
    # The check would stall a GPU, but on the CPU it saves most of the work.
    if not (matrix.is_cpu and matrix.sum().isfinite()):
        non_finite = masks.compress(~matrix.isfinite())
        hidden = non_finite.bool() & ~(non_finite & mask).bool()
        matrix = matrix.masked_fill(masks.expand(mask * hidden, *matrix.shape), torch.nan)
    return matrix.where(kept, 0)


def apply_mask(
    source: Tensor,
    mask: Tensor,
    kept: float,
    pruned: float,
    weight: Tensor | None,
    decay: float,
    out: Tensor,
) -> None:
    is_kept = masks.expand(mask, *source.shape)
    exact = torch.promote_types(source.dtype, torch.float32)
    wide = source.to(exact)
    addend = 0.0 if weight is None else (weight.to(exact) * decay).masked_fill(is_kept, 0)
    out.copy_(torch.where(is_kept, wide * kept, wide * pruned) + addend)
