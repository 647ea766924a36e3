"""The sparse GEMMs, and getting their other operands ready."""

import torch
from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_LINE, Forms, Prepared
from lightning_sp24.ops.registry import is_eager, operator, spread


def autocast_on(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return (
        torch.get_autocast_dtype(kind)
        if kind != "meta" and torch.is_autocast_enabled(kind)
        else None
    )


def under_autocast(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    is_eligible = dtype.is_floating_point and dtype.itemsize in (2, 4)
    return autocast if autocast is not None and is_eligible else dtype


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply this tensor here."""
    return under_autocast(tensor.dtype, autocast_on(tensor.device))


def matmul(
    storage: Tensor,
    rows: int,
    dense: Tensor,
    bias: Tensor | None,
    sparse_first: bool,
    backend: str,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`, plus bias."""
    run = _matmul if is_eager(dense) else torch.ops.lightning_sp24.matmul
    return run(storage, rows, dense, bias, sparse_first, backend, out_dtype)


def scaled_matmul(
    storage: Tensor,
    sparse_dtype: torch.dtype,
    rows: int,
    dense: Tensor,
    scales: tuple[Tensor, Tensor],
    bias: Tensor | None,
    sparse_first: bool,
    backend: str,
    out_dtype: torch.dtype,
    fast_accum: bool = True,
) -> Tensor:
    """`matmul` for FP8 operands. Both scales multiply the result."""
    run = _scaled_matmul if is_eager(dense) else torch.ops.lightning_sp24.scaled_matmul
    return run(
        storage,
        sparse_dtype,
        rows,
        dense,
        *scales,
        bias,
        sparse_first,
        backend,
        out_dtype,
        fast_accum,
    )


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
    if is_eager(matrix):
        return BACKENDS[backend].prepare(matrix, dtype, scale, forms)
    results = torch.ops.lightning_sp24.prepare(matrix, dtype, scale, list(forms), backend)
    return Prepared(*spread(results, list(forms)))


def _fake_result(
    rows: int, dense: Tensor, sparse_first: bool, out_dtype: torch.dtype | None
) -> Tensor:
    count = dense.shape[0]
    return dense.new_empty((rows, count) if sparse_first else (count, rows), dtype=out_dtype)


@operator(
    "matmul(Tensor storage, SymInt rows, Tensor dense, Tensor? bias, bool sparse_first, "
    "str backend, ScalarType? out_dtype) -> Tensor",
    lambda storage, rows, dense, bias, sparse_first, backend, out_dtype: _fake_result(
        rows, dense, sparse_first, out_dtype
    ),
)
def _matmul(
    storage: Tensor,
    rows: int,
    dense: Tensor,
    bias: Tensor | None,
    sparse_first: bool,
    backend: str,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return BACKENDS[backend].matmul(storage, rows, dense, bias, sparse_first, out_dtype)


@operator(
    "scaled_matmul(Tensor storage, ScalarType sparse_dtype, SymInt rows, Tensor dense, "
    "Tensor sparse_scale, Tensor dense_scale, Tensor? bias, bool sparse_first, str backend, "
    "ScalarType out_dtype, bool fast_accum) -> Tensor",
    lambda storage, kind, rows, dense, a, b, bias, sparse_first, backend, out_dtype, fast: (
        _fake_result(rows, dense, sparse_first, out_dtype)
    ),
)
def _scaled_matmul(
    storage: Tensor,
    sparse_dtype: torch.dtype,
    rows: int,
    dense: Tensor,
    sparse_scale: Tensor,
    dense_scale: Tensor,
    bias: Tensor | None,
    sparse_first: bool,
    backend: str,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    scales = sparse_scale, dense_scale
    return BACKENDS[backend].scaled_matmul(
        storage, sparse_dtype, rows, dense, scales, bias, sparse_first, out_dtype, fast_accum
    )


def _fake_prepare(
    matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: list[bool], backend: str
) -> list[Tensor]:
    rows, cols = matrix.shape
    padded_rows, padded_cols = ((n + FP8_LINE - 1) // FP8_LINE * FP8_LINE for n in (rows, cols))
    every_form = Prepared(
        matrix.new_empty((rows, padded_cols), dtype=dtype),
        matrix.new_empty((cols, padded_rows), dtype=dtype),
        BACKENDS[backend].empty_storage(matrix, cols, rows, dtype),
        matrix.new_empty(cols, dtype=torch.float32),
    )
    return [
        form for form, wanted in zip(every_form, forms, strict=True) if wanted and form is not None
    ]


@operator(
    "prepare(Tensor matrix, ScalarType dtype, Tensor? scale, bool[] forms, str backend) "
    "-> Tensor[]",
    _fake_prepare,
)
def _prepare(
    matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: list[bool], backend: str
) -> list[Tensor]:
    prepared = BACKENDS[backend].prepare(matrix, dtype, scale, Forms(*forms))
    return [form for form in prepared if form is not None]
