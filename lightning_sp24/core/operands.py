"""Casting and packing a matrix for the two GEMMs that use it.

A GEMM sums along the rows of both its operands. So each of a layer's three matrices is needed
twice: as it is, which is called its `rows`, and transposed, which is called its `columns`.
"""

import math
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Forms, LowRank, Operand, Prepared, headroom_for
from lightning_sp24.core.gemms import MVUE, Method
from lightning_sp24.rules import Rule

_Value = TypeVar("_Value")


class Format(NamedTuple):
    """How one operand is stored: packed if a `method` prunes it, and with a scale if it is FP8."""

    dtype: torch.dtype
    method: Method | None = None


class Formats(NamedTuple):
    """How the GEMMs take one matrix. An operand that no GEMM needs has None."""

    backend: str
    dtype: torch.dtype
    """The dtype of the GEMMs' results, and of whatever is not FP8."""
    rows: Format | None
    columns: Format | None
    column_sums: bool = False
    transposed: bool = False
    """Whether the matrix is stored as its transpose."""
    repacks: bool = False
    """Whether backward starts again from the source, so that forward saves no copy."""
    plain: bool = False
    """Whether something besides the GEMMs reads the matrix."""

    @property
    def narrowest(self) -> torch.dtype:
        fp8 = [use.dtype for use in (self.rows, self.columns) if use and use.dtype.itemsize == 1]
        return fp8[0] if fp8 else self.dtype

    @property
    def saves(self) -> Literal["source", "rows", "columns"] | None:
        """What forward leaves for the backward GEMM."""
        if self.rows is None or self.columns is None:
            return None
        if self.repacks or (self.columns.method is not None and self.rows.method is None):
            return "source"
        is_copy = self.columns != Format(self.dtype)
        return "columns" if is_copy and self.columns == self.rows else "rows"

    @property
    def wanted(self) -> Forms:
        """What one pass of a kernel can write. Any other operand is made from the plain values."""
        is_fp8, dense = self.narrowest.itemsize == 1, Format(self.narrowest)
        cast, cast_t = is_fp8 and self.rows == dense, is_fp8 and self.columns == dense
        top = self.rows == Format(self.narrowest, Rule.ROWWISE_ABS) and self.backend != "cusparselt"
        estimate = self.columns == Format(self.narrowest, MVUE)
        plain = (self.rows and not (cast or top)) or (self.columns and not (cast_t or estimate))
        return Forms(cast, cast_t, top, estimate, self.column_sums, self.plain or bool(plain))

    def matrix(self, stored: Tensor) -> Tensor:
        """The stored tensor as a matrix, with its axes of tokens or experts folded into rows."""
        if len(stored.shape) != 2:
            stored = stored.contiguous().view(math.prod(stored.shape[:-1]), stored.shape[-1])
        return stored.t() if self.transposed else stored


class Saved(NamedTuple):
    """What backward has of the input or of a weight."""

    data: Tensor | None = None
    """The source, its rows or its columns, as `Formats.saves` says."""
    scale: Tensor | None = None
    mask: Tensor | None = None
    """The compact mask that its gradient gets."""


class Cast(NamedTuple):
    """The input or a weight, ready for forward, followed by the fields of its `Saved`."""

    rows: Tensor | None = None
    data: Tensor | None = None
    scale: Tensor | None = None
    mask: Tensor | None = None


class Operands(NamedTuple):
    """An activation or a gradient, ready for its GEMMs, and for the gradient of a bias."""

    rows: Operand | None
    columns: Operand | None
    column_sums: Tensor | None
    tokens: int
    plain: Tensor | None = None


def required(value: _Value | None) -> _Value:
    """Return a value that the plan calls for, and that therefore is not None."""
    assert value is not None
    return value


def cast(
    formats: Formats, source: Tensor, scale: Tensor | None = None, update: LowRank | None = None
) -> Cast:
    """Makes forward's operand, and in the same pass what backward needs.

    An `update` is added to a frozen weight in dense FP8, here and again in `columns_of`.
    """
    rows, saves = required(formats.rows), formats.saves
    if update is not None:
        matrix, backend = formats.matrix(source), BACKENDS[formats.backend]
        prepared = backend.cast_merged(matrix, update, scale, Forms(cast=True))
        result = Cast(prepared.cast, scale=prepared.scale)
    elif isinstance(rows.method, Rule):
        scale = _scale(formats, matrix := formats.matrix(source), scale)
        packed, columns, mask = BACKENDS[formats.backend].sparsify(
            matrix, rows.dtype, rows.method, True, saves == "columns", scale
        )
        result = Cast(packed, columns, scale, mask)
    elif rows.dtype.itemsize == 1:
        matrix, forms = formats.matrix(source), Forms(cast=True, cast_t=saves == "columns")
        scale = _scale(formats, matrix, scale)
        prepared = ops.prepare(matrix, rows.dtype, scale, forms, formats.backend)
        result = Cast(prepared.cast, prepared.cast_t, scale)
    else:
        result = Cast(source.to(rows.dtype))
    data = source if saves == "source" else result.rows if saves == "rows" else result.data
    return Cast(result.rows, data, result.scale, result.mask)


def rows_of(formats: Formats, cast: Cast, height: int) -> Operand:
    """Forward's operand, of a matrix with `height` rows."""
    return _as_operand(formats, required(formats.rows), required(cast.rows), cast.scale, height)


def columns_of(
    formats: Formats, saved: Saved, shape: tuple[int, int], update: LowRank | None = None
) -> Operand:
    """The backward GEMM's operand, of a matrix of this `shape`."""
    backend, saves, data = BACKENDS[formats.backend], formats.saves, required(saved.data)
    rows, columns = required(formats.rows), required(formats.columns)
    if update is not None:
        merged = backend.cast_merged(formats.matrix(data), update, saved.scale, Forms(cast_t=True))
        data, saves = required(merged.cast_t), "columns"
    if saves == "source":
        matrix, saves = formats.matrix(data), "columns" if columns == rows else "rows"
        if not isinstance(rows.method, Rule):
            return _make(formats, columns, matrix, saved.scale, transposes=True)
        # The rule finds forward's mask again.
        packed = backend.sparsify(
            matrix, rows.dtype, rows.method, saves == "rows", saves == "columns", saved.scale
        )
        data = required(packed.rows if saves == "rows" else packed.columns)
    if saves == "columns":
        return _as_operand(formats, columns, data, saved.scale, shape[1])
    if rows == Format(formats.dtype):
        data = formats.matrix(data)
    elif rows.method is not None and formats.backend != "dense":
        data = backend.unpack(data, *shape, rows.dtype)
    if rows.dtype.itemsize == 1:
        data = backend.dequantize(data, required(saved.scale), formats.dtype)
    return _make(formats, columns, data, None, transposes=True)


def prepare_gradient(formats: Formats, grad: Tensor, scale: Tensor | None = None) -> Operands:
    """Make the operands of a layer's output gradient. A compiled graph supplies the `scale`."""
    backend, matrix, forms = BACKENDS[formats.backend], formats.matrix(grad), formats.wanted
    scale = _scale(formats, matrix, scale)
    if forms.cast or forms.cast_t or forms.top or forms.estimate:
        prepared = backend.prepare(matrix, formats.narrowest, scale, forms)
    else:
        prepared = Prepared(column_sums=backend.column_sums(matrix) if forms.column_sums else None)
    return as_operands(formats, prepared._replace(plain=matrix, scale=scale), *matrix.shape)


def as_operands(formats: Formats, written: Prepared, tokens: int, features: int) -> Operands:
    """A matrix's operands, from what a kernel has written of `formats.wanted`."""
    cast, cast_t, top, estimate, sums, plain, scale = written

    def operand(use: Format | None, form: Tensor | None, transposes: bool) -> Operand | None:
        if use is None:
            return None
        if form is None:
            return _make(formats, use, required(plain), scale, transposes)
        return _as_operand(formats, use, form, scale, features if transposes else tokens)

    columns = operand(formats.columns, cast_t if estimate is None else estimate, True)
    rows = operand(formats.rows, cast if top is None else top, False)
    return Operands(rows, columns, sums, tokens, plain)


def _make(
    formats: Formats, use: Format, matrix: Tensor, scale: Tensor | None, transposes: bool
) -> Operand:
    """One operand in a pass of its own: the matrix, or its transpose."""
    if use.dtype.itemsize == 1:
        scale = _scale(formats, matrix, scale)
    elif isinstance(use.method, Rule):
        scale = None
    else:
        scale, matrix = None, matrix.to(use.dtype)
    backend, lines = BACKENDS[formats.backend], matrix.t() if transposes else matrix
    if use == Format(formats.dtype):
        return Operand(lines)
    if isinstance(use.method, Rule):
        data = backend.sparsify(lines, use.dtype, use.method, True, False, scale).rows
    elif use.method == MVUE:
        data = backend.prepare(lines.t(), use.dtype, scale, Forms(estimate=True)).estimate
    else:
        prepared = backend.prepare(matrix, use.dtype, scale, Forms(not transposes, transposes))
        data = prepared.cast_t if transposes else prepared.cast
    return _as_operand(formats, use, required(data), scale, lines.shape[0])


def _as_operand(
    formats: Formats, use: Format, data: Tensor, scale: Tensor | None, height: int
) -> Operand:
    if use == Format(formats.dtype):
        return Operand(formats.matrix(data))
    scale = scale if use.dtype.itemsize == 1 else None
    return Operand(data, scale, None if use.method is None else height, use.dtype)


def _scale(formats: Formats, matrix: Tensor, known: Tensor | None) -> Tensor | None:
    """The FP8 scale, if any, with room for an estimate, which can be twice the amax."""
    if (dtype := formats.narrowest).itemsize > 1 or known is not None:
        return known
    estimates = Format(dtype, MVUE) in (formats.rows, formats.columns)
    return ops.fp8_scale(matrix, dtype, headroom_for(dtype, estimates), formats.backend)
