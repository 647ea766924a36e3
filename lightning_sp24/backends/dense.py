"""Masked dense GEMMs on a GPU: the reference backend's storage, with our kernels around it."""

import torch
from torch import Tensor

from lightning_sp24.backends import native
from lightning_sp24.backends.base import Packed
from lightning_sp24.backends.kernels import SOURCE_DTYPES
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.rules import Rule

_NATIVE = native.NativeBackend()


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
        new_mask: Tensor | None = None,
    ) -> Packed:
        if not (rows or columns) or dtype not in SOURCE_DTYPES:
            mask = native.sparsify_into(
                matrix, matrix.dtype, keep, None, None, None, None, new_mask
            )
            return super().sparsify(matrix, dtype, mask, rows, columns, scale)
        masked = matrix.new_empty(matrix.shape, dtype=dtype)
        mask = native.sparsify_into(matrix, dtype, keep, None, None, masked, None, new_mask)
        return Packed(masked if rows else None, masked.t() if columns else None, mask)

    apply_mask = staticmethod(_NATIVE.apply_mask)

    # fp32 stays with torch, whose settings say whether it may use TF32.
    def column_sums(self, matrix: Tensor) -> Tensor:
        return (_NATIVE.column_sums if matrix.itemsize == 2 else super().column_sums)(matrix)

    def dense_matmul(
        self,
        left: Tensor,
        right: Tensor,
        scales: tuple[Tensor, Tensor] | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
        total: Tensor | None = None,
    ) -> Tensor:
        matmul = _NATIVE.dense_matmul if left.itemsize == 2 else super().dense_matmul
        return matmul(left, right, scales, bias, out_dtype, total)
