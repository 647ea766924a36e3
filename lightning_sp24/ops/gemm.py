"""The sparse GEMMs, and getting their other operands ready."""

from typing import Any

import torch
from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_FORWARD, Forms, Prepared, Scaled
from lightning_sp24.ops.registry import is_eager, operator, spread


def autocast_on(device: torch.device) -> torch.dtype | None:
    is_on = (kind := device.type) != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def under_autocast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    is_eligible = dtype.is_floating_point and dtype.itemsize in (2, 4)
    return autocast if autocast is not None and is_eligible else dtype


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply this tensor here."""
    return under_autocast(tensor.dtype, autocast_on(tensor.device))


def _fake_matmul(
    storage: Tensor, rows: int, dense: Tensor, _: object, sparse_first: bool, *options: Any
) -> Tensor:
    shape = (rows, dense.shape[0]) if sparse_first else (dense.shape[0], rows)
    return dense.new_empty(shape, dtype=options[1] if options[1:] else None)


@operator(_fake_matmul, leader=2)
def matmul(
    storage: Tensor,
    rows: int,
    dense: Tensor,
    bias: Tensor | None,
    sparse_first: bool,
    backend: str,
    out_dtype: torch.dtype | None = None,
    sparse_scale: Tensor | None = None,
    dense_scale: Tensor | None = None,
    fast_accum: bool = True,
) -> Tensor:
    """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`, plus bias.

    With scales the operands are FP8, and S is e4m3.
    """
    fp8 = None
    if sparse_scale is not None and dense_scale is not None:
        fp8 = Scaled(FP8_FORWARD, (sparse_scale, dense_scale), fast_accum)
    return BACKENDS[backend].matmul(storage, rows, dense, bias, sparse_first, out_dtype, fp8)


def fp8_scale(
    matrix: Tensor, dtype: torch.dtype, headroom: int = 1, backend: str = "reference"
) -> Tensor:
    """The divisor that makes a matrix fit an FP8 dtype. It is not finite if the matrix is not.

    A graph gets plain torch operations, which a compiler can fuse into the matrix's producer. The
    result is a power of two, which the rounding that such fusion skips will hardly ever move.
    """
    return BACKENDS[backend if is_eager(matrix) else "reference"].fp8_scale(matrix, dtype, headroom)


def prepare(
    matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms, backend: str
) -> Prepared:
    """Write the forms in which an activation or a gradient enters the GEMMs, in one pass."""
    return Prepared(*spread(_prepare(matrix, dtype, scale, list(forms), backend), forms))


def _fake_prepare(
    matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: list[bool], backend: str
) -> list[Tensor]:
    prepared = BACKENDS[backend].empty_forms(matrix, matrix.shape, dtype, Forms(*forms))
    return [form for form in prepared if form is not None]


@operator(_fake_prepare)
def _prepare(
    matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: list[bool], backend: str
) -> list[Tensor]:
    prepared = BACKENDS[backend].prepare(matrix, dtype, scale, Forms(*forms))
    return [form for form in prepared if form is not None]
