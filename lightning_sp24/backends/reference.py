"""The plain-torch back end: the same masks and results as the kernels, at dense speed.

Its storage is the masked matrix itself.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import noise
from lightning_sp24.backends.base import FP8_LINE, Forms, Packed, Prepared
from lightning_sp24.backends.selection import select
from lightning_sp24.rules import Rule


class ReferenceBackend:
    name = "reference"

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        mask = keep if isinstance(keep, Tensor) else select(matrix, keep)
        if not (rows or columns):
            return Packed(None, None, mask)
        masked = _cast(_prune(matrix, mask), dtype, scale).contiguous()
        return Packed(masked if rows else None, masked.t() if columns else None, mask, scale)

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        def cast(lines: Tensor) -> Tensor:
            return _cast(F.pad(lines, (0, -lines.shape[1] % FP8_LINE)), dtype, scale).contiguous()

        return Prepared(
            cast(matrix) if forms.cast else None,
            cast(matrix.t()) if forms.cast_t else None,
            _cast(_estimate(matrix), dtype, scale).t().contiguous() if forms.estimate else None,
            matrix.sum(0, dtype=torch.float32) if forms.column_sums else None,
        )

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return like.new_empty((rows, cols), dtype=dtype)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return storage.clone(memory_format=torch.contiguous_format)

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        return function(*storages)

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        left, right = (storage, dense) if sparse_first else (dense, storage)
        device = dense.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.matmul(storage, rows, dense, bias, sparse_first, out_dtype)
        if out_dtype not in (None, dense.dtype):
            left, right = left.to(out_dtype), right.to(out_dtype)
        if bias is None:
            return torch.mm(left, right.t())
        return torch.addmm(bias.to(left.dtype), left, right.t())

    def scaled_matmul(
        self,
        storage: Tensor,
        sparse_dtype: torch.dtype,
        rows: int,
        dense: Tensor,
        scales: tuple[Tensor, Tensor],
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype,
        fast_accum: bool,
    ) -> Tensor:
        unpadded = dense[:, : storage.shape[1]].float()
        product = self.matmul(storage.float(), rows, unpadded, None, sparse_first)
        product *= scales[0].reshape(()) * scales[1].reshape(())
        return (product if bias is None else product + bias).to(out_dtype)


def _cast(matrix: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1:
        return matrix.to(dtype)
    scaled = matrix.float() if scale is None else matrix.float() * scale.reciprocal()
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)


def _estimate(matrix: Tensor) -> Tensor:
    """Of each two neighbours in a column, one is kept, with a probability in proportion to its
    magnitude, and takes the sum of both magnitudes. The expectation is the matrix itself.
    """
    rows, cols = matrix.shape
    groups = (rows + 3) // 4
    wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    first, second = F.pad(wide, (0, 0, 0, -rows % 4)).reshape(groups, 2, 2, cols).unbind(2)
    words = noise.draw(matrix.device, groups * cols).view(groups, cols)
    uniform = (torch.stack((words & 0xFFFF, words >> 16), 1) + 0.5) / 65536
    total = first.abs() + second.abs()
    took_first = (second == 0) | (uniform * total < first.abs())
    kept = total.copysign(first).where(took_first, 0), total.copysign(second).where(~took_first, 0)
    return torch.stack(kept, 2).reshape(4 * groups, cols)[:rows]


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
