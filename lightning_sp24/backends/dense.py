"""Masked dense products on a GPU: the reference back end, with our kernels choosing the mask."""

import torch
from torch import Tensor

from lightning_sp24.backends import native
from lightning_sp24.backends.base import Packed
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.rules import Rule


class MaskedDenseBackend(ReferenceBackend):
    name = "dense"

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        if not (rows or columns) or dtype not in native.SOURCE_DTYPES:
            mask = native.sparsify_into(matrix, matrix.dtype, keep, None, None, None)
            return super().sparsify(matrix, dtype, mask, rows, columns, scale)
        masked = matrix.new_empty(matrix.shape, dtype=dtype)
        mask = native.sparsify_into(matrix, dtype, keep, None, None, masked)
        return Packed(masked if rows else None, masked.t() if columns else None, mask)
