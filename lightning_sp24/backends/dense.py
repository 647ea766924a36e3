"""Masked dense products on a GPU: the reference back end, with our kernels choosing the mask."""

import torch
from torch import Tensor

from lightning_sp24.backends import native
from lightning_sp24.backends.base import Packed
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.rules import Rule


class MaskedDenseBackend(ReferenceBackend):
    name = "dense"
    _native = native.NativeBackend()

    def sparsify(
        self, matrix: Tensor, dtype: torch.dtype, keep: Rule | Tensor, rows: bool, columns: bool
    ) -> Packed:
        if not (rows or columns) or dtype.itemsize != 2:
            mask = self._native.sparsify(matrix, dtype, keep, rows=False, columns=False).mask
            return super().sparsify(matrix, dtype, mask, rows, columns)
        storage, _, mask = self._native.sparsify(matrix, dtype, keep, rows=True, columns=False)
        assert storage is not None
        masked = self._native.unpack(storage, matrix.shape[0], matrix.shape[1], dtype)
        return Packed(masked if rows else None, masked.t() if columns else None, mask)
