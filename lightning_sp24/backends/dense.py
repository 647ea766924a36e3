"""Masked dense GEMMs on a GPU: the reference backend's storage, with our kernels around it."""

from typing import Any

import torch
from torch import Tensor

from lightning_sp24.backends import native
from lightning_sp24.backends.base import Packed
from lightning_sp24.backends.kernels import SOURCE_DTYPES
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.rules import Rule

_NATIVE = native.NativeBackend()


def _native_in_16_bits(method: str, operand: int) -> Any:
    """A method that uses our kernels in 16 bits, and in fp32 torch, which may be set to TF32."""

    def call(self: ReferenceBackend, *args: Any) -> Any:
        if args[operand].itemsize == 2:
            return getattr(_NATIVE, method)(*args)
        return getattr(ReferenceBackend, method)(self, *args)

    return call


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
        if not (rows or columns) or dtype not in SOURCE_DTYPES:
            mask = native.sparsify_into(matrix, matrix.dtype, keep, None, None, None)
            return super().sparsify(matrix, dtype, mask, rows, columns, scale)
        masked = matrix.new_empty(matrix.shape, dtype=dtype)
        mask = native.sparsify_into(matrix, dtype, keep, None, None, masked)
        return Packed(masked if rows else None, masked.t() if columns else None, mask)

    apply_mask = staticmethod(_NATIVE.apply_mask)
    dequantize = staticmethod(_NATIVE.dequantize)

    column_sums = _native_in_16_bits("column_sums", 0)
    dense_matmul = _native_in_16_bits("dense_matmul", 0)
    add_matmul_ = _native_in_16_bits("add_matmul_", 0)
    activate = _native_in_16_bits("activate", 1)
    add = _native_in_16_bits("add", 0)
