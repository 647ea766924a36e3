"""The records that the backends take and give."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8_LINE = 16
"""Dense FP8 operands have their lines zero-padded to a multiple of this."""

# Forward values need the precision of e4m3, and gradients the range of e5m2.
FP8_FORWARD = torch.float8_e4m3fn
FP8_BACKWARD = torch.float8_e5m2
GRADIENT_HEADROOM = 2  # an entry of the estimate is the sum of two magnitudes


class Packed(NamedTuple):
    """A pruned matrix in one backend's own storage.

    `rows` serves GEMMs that sum along the matrix's rows, and `columns` is the same for its
    transpose. Either is None if it was not asked for.
    """

    rows: Tensor | None
    columns: Tensor | None
    mask: Tensor


class Operand(NamedTuple):
    """A matrix whose rows run along the summed axis: dense or packed, 16-bit or FP8."""

    data: Tensor
    scale: Tensor | None = None
    packed_rows: int | None = None
    packed_dtype: torch.dtype | None = None


class Scaled(NamedTuple):
    """What a sparse GEMM needs besides, if its operands are FP8."""

    sparse_dtype: torch.dtype
    scales: tuple[Tensor, Tensor]
    """Both multiply the result, before the bias is added."""
    fast_accum: bool = True
    amax: Tensor | None = None
    """The kernel writes here the largest magnitude of a 16-bit result."""


class Forms(NamedTuple):
    """Which forms of a matrix a kernel should write. `Prepared` describes them."""

    cast: bool = False
    cast_t: bool = False
    estimate: bool = False
    column_sums: bool = False
    plain: bool = False


class Prepared(NamedTuple):
    """A matrix in the forms that were asked for."""

    cast: Tensor | None = None
    """The matrix in FP8, with padded lines."""
    cast_t: Tensor | None = None
    """Its transpose, likewise."""
    estimate: Tensor | None = None
    """The packed, unbiased 1:2 estimate of its transpose."""
    column_sums: Tensor | None = None
    """In fp32 at least."""
    plain: Tensor | None = None
    """The matrix itself. Only a kernel that computes the matrix writes this, and the scale."""
    scale: Tensor | None = None


class WithAmax(NamedTuple):
    """A GEMM's contiguous result, whose rows are a multiple of eight long."""

    values: Tensor
    amax: Tensor | None
    """Its largest magnitude, if and only if what is made of it is to be FP8."""


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
