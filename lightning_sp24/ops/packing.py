"""Into packed storage, within it, and out of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Packed
from lightning_sp24.ops.gemm import fp8_scale
from lightning_sp24.ops.masking import check_mask
from lightning_sp24.ops.registry import as_results, is_eager, operator
from lightning_sp24.rules import Rule

aten = torch.ops.aten

# Each keeps zero at zero. They take the packed values, then a number and a word.
_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x, number, word: aten.relu(x),
    "gelu": lambda x, number, word: aten.gelu(x, approximate=word),
    "silu": lambda x, number, word: aten.silu(x),
    "scale": lambda x, number, word: x * number,
    "mul": lambda x, y, number, word: x * y,
    "add": lambda x, y, number, word: aten.add(x, y, alpha=number),
    "relu_backward": lambda grad, x, number, word: aten.threshold_backward(grad, x, number),
    "gelu_backward": lambda grad, x, number, word: aten.gelu_backward(grad, x, approximate=word),
    "silu_backward": lambda grad, x, number, word: aten.silu_backward(grad, x),
}


def sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    keep: Rule | Tensor,
    backend: str,
    *,
    rows: bool = True,
    columns: bool = False,
) -> Packed:
    """Prune by a rule or under a compact mask, cast to `dtype`, and pack the orientations named.

    A wider matrix is scaled to fill an FP8 `dtype`.
    """
    matrix, scale = matrix.detach(), None
    if matrix.dtype.itemsize == 1:
        matrix = matrix.bfloat16()  # exact, and what the kernels read
    elif dtype.itemsize == 1:
        scale = fp8_scale(matrix, dtype, 1, backend)
    if is_eager(matrix):
        return _sparsify(matrix, dtype, keep, backend, rows, columns, scale)
    rule, mask = (0, keep) if isinstance(keep, Tensor) else (keep.value, None)
    results = torch.ops.lightning_sp24.sparsify(
        matrix, dtype, rule, mask, backend, rows, columns, scale
    )
    return Packed(
        results[0] if rows else None,
        results[int(rows)] if columns else None,
        results[-1] if mask is None else mask,
        scale,
    )


def select_mask(matrix: Tensor, rule: Rule, requested_backend: str) -> Tensor:
    backend = backends.for_masks(requested_backend, matrix.device, matrix.dtype)
    return sparsify(matrix, matrix.dtype, rule, backend, rows=False).mask


def unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype, backend: str) -> Tensor:
    run = _unpack if is_eager(storage) else torch.ops.lightning_sp24.unpack
    return run(storage, rows, cols, dtype, backend)


def map_values(
    function: str,
    storages: Sequence[Tensor],
    rows: int,
    cols: int,
    dtype: torch.dtype,
    backend: str,
    number: float = 0.0,
    word: str = "",
) -> Tensor:
    """Apply one of the point-wise functions to storages that share a mask."""
    run = _map_values if is_eager(storages[0]) else torch.ops.lightning_sp24.map_values
    return run(function, storages, rows, cols, dtype, backend, number, word)


def _sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    keep: Rule | Tensor,
    backend: str,
    rows: bool,
    columns: bool,
    scale: Tensor | None,
) -> Packed:
    if isinstance(keep, Tensor):
        check_mask(keep, matrix)
    return BACKENDS[backend].sparsify(matrix, dtype, keep, rows, columns, scale)


def _fake_sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    rule: int,
    mask: Tensor | None,
    backend: str,
    rows: bool,
    columns: bool,
    scale: Tensor | None,
) -> list[Tensor]:
    height, width = matrix.shape
    shapes = [(height, width)] * rows + [(width, height)] * columns
    results = [BACKENDS[backend].empty_storage(matrix, *shape, dtype) for shape in shapes]
    if mask is None:
        results.append(matrix.new_empty(masks.compact_shape(height, width), dtype=torch.int16))
    return results


@operator(
    "sparsify(Tensor matrix, ScalarType dtype, int rule, Tensor? mask, str backend, bool rows, "
    "bool columns, Tensor? scale) -> Tensor[]",
    _fake_sparsify,
)
def _sparsify_operator(
    matrix: Tensor,
    dtype: torch.dtype,
    rule: int,
    mask: Tensor | None,
    backend: str,
    rows: bool,
    columns: bool,
    scale: Tensor | None,
) -> list[Tensor]:
    keep = Rule(rule) if mask is None else mask
    packed = _sparsify(matrix, dtype, keep, backend, rows, columns, scale)
    return as_results(packed[: 3 if mask is None else 2])


@operator(
    "unpack(Tensor storage, SymInt rows, SymInt cols, ScalarType dtype, str backend) -> Tensor",
    lambda storage, rows, cols, dtype, backend: storage.new_empty((rows, cols), dtype=dtype),
)
def _unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype, backend: str) -> Tensor:
    return BACKENDS[backend].unpack(storage, rows, cols, dtype)


@operator(
    "map_values(str function, Tensor[] storages, SymInt rows, SymInt cols, ScalarType dtype, "
    "str backend, float number, str word) -> Tensor",
    lambda function, storages, *_: storages[0].new_empty(storages[0].shape),
)
def _map_values(
    function: str,
    storages: Sequence[Tensor],
    rows: int,
    cols: int,
    dtype: torch.dtype,
    backend: str,
    number: float,
    word: str,
) -> Tensor:
    def apply(*values: Tensor) -> Tensor:
        return _POINTWISE[function](*values, number, word)

    return BACKENDS[backend].map_values(apply, storages, (rows, cols), dtype).contiguous()
