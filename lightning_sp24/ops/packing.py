"""Into packed storage, within it, and out of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Packed
from lightning_sp24.ops.masking import check_mask
from lightning_sp24.ops.registry import as_results, operator, spread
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
    """Prune by a rule or under a compact mask, cast to `dtype`, and pack the orientations named."""
    matrix = matrix.detach()
    if matrix.dtype.itemsize == 1:
        matrix = matrix.bfloat16()  # exact, and what the kernels read
    rule, given = (0, keep) if isinstance(keep, Tensor) else (keep.value, None)
    results = _sparsify(matrix, dtype, rule, given, backend, rows, columns)
    by_rows, by_columns, chosen = spread(results, (rows, columns, given is None))
    return Packed(by_rows, by_columns, chosen if given is None else given)


def select_mask(matrix: Tensor, rule: Rule, requested_backend: str) -> Tensor:
    backend = backends.for_masks(requested_backend, matrix.device, matrix.dtype)
    return sparsify(matrix, matrix.dtype, rule, backend, rows=False).mask


@operator(lambda storage, rows, cols, dtype, _: storage.new_empty((rows, cols), dtype=dtype))
def unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype, backend: str) -> Tensor:
    return BACKENDS[backend].unpack(storage, rows, cols, dtype)


@operator(lambda storage, *_: storage.new_empty(storage.shape))
def map_values(
    storage: Tensor,
    others: list[Tensor],
    rows: int,
    cols: int,
    function: str,
    dtype: torch.dtype,
    backend: str,
    number: float,
    word: str,
) -> Tensor:
    """Apply one of the point-wise functions to storages that share a mask."""

    def apply(*values: Tensor) -> Tensor:
        return _POINTWISE[function](*values, number, word)

    return BACKENDS[backend].map_values(apply, [storage, *others], (rows, cols), dtype).contiguous()


def _fake_sparsify(matrix: Tensor, dtype: torch.dtype, *options: Any) -> list[Tensor]:
    _, mask, backend, rows, columns = options
    height, width = matrix.shape
    shapes = [(height, width)] * rows + [(width, height)] * columns
    results = [BACKENDS[backend].empty_storage(matrix, *shape, dtype) for shape in shapes]
    if mask is None:
        results.append(matrix.new_empty(masks.compact_shape(height, width), dtype=torch.int16))
    return results


@operator(_fake_sparsify)
def _sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    rule: int,
    mask: Tensor | None,
    backend: str,
    rows: bool,
    columns: bool,
) -> list[Tensor]:
    if mask is not None:
        check_mask(mask, matrix)
    keep = Rule(rule) if mask is None else mask
    packed = BACKENDS[backend].sparsify(matrix, dtype, keep, rows, columns)
    return as_results(packed[: 3 if mask is None else 2])
