"""Launching kernels. Each function fills one struct of `csrc/api.h`, in the order of its fields.

They trust their arguments. Given the `Buffer`s of `program.py` for tensors, they only record.
"""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.backends import library
from lightning_sp24.backends.base import Norm
from lightning_sp24.internals.pytorch import current_stream, reserved_sms

SOURCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CODES = {
    dtype: code
    for code, dtype in enumerate((*SOURCE_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2))
}
E4M3_BY_ROW: Any = "e4m3 by row"
"""In place of a packed matrix's dtype: both operands have a scale for each of their rows."""
CODES[E4M3_BY_ROW] = 16
MOST_CAST_ROWS = 2  # of a 16-bit operand that such a GEMM casts itself
WIDEST_NORM = 8192
_NORM_SUMS = 1 << 21  # room for the partial sums of each gradient of its parameters
_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_TALLY_SLICES = 256

Operation = IntEnum(
    "Operation",
    "END SPARSIFY PREPARE COPY UNPACK SCALE SUM GEMM DENSE_GEMM SELECT_MASKS DECAY TALLY "
    "ACTIVATE ADD GROUPED_GEMM GATHER COMBINE SCORE_GRADIENTS DIVERGENCE MERGE SPLIT REFRESH "
    "CAST_ROWS LOG_SUM_EXP LOSS_GRADIENT NORM CAST_MERGED",
    start=0,
)


def launch(operation: Operation, like: Any, *words: int) -> None:
    """Launch one kernel on the device of `like`, and on its current stream."""
    if isinstance(like, Tensor):
        code = array("q", (operation, len(words), 0, *words, Operation.END))
        run(code.tobytes(), like.get_device(), ())
    else:
        like.recording.launches.append((operation, words))


def run(code: bytes, device: int, buffers: Sequence[int]) -> None:
    call = array("q", (device, current_stream(device), reserved_sms() or 0, *buffers))
    if failure := library.load().sp24_run(code, call.tobytes()):
        raise RuntimeError(f"lightning_sp24 could not launch a kernel: {failure.decode()}")


def strided(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), *matrix.stride()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def copy(
    source: Tensor,
    out: Tensor,
    scale: Tensor | None = None,
    mask: Tensor | None = None,
    kept: float = 1.0,
    pruned: float = 0.0,
) -> None:
    matrices = CODES[source.dtype], CODES[out.dtype], *strided(source), *strided(out)
    factors = address(scale), address(mask), as_word(kept), as_word(pruned)
    launch(Operation.COPY, source, *source.shape, *matrices, *factors)


def fp8_scale(matrix: Tensor, factor: float) -> Tensor:
    """A matrix's FP8 scale for an `fp8_factor`, or with a `factor` of 0 its amax."""
    values = matrix.t() if matrix.t().is_contiguous() else matrix.contiguous()
    scale = values.new_empty((), dtype=torch.float32)
    source = values.numel(), CODES[values.dtype], values.data_ptr()
    launch(Operation.SCALE, scale, *source, as_word(factor), scale.data_ptr())
    return scale


def cast_rows(matrix: Tensor, activation: int | None) -> tuple[Tensor, Tensor]:
    """Each row in e4m3, and its scale. With an `activation`, of `act(left half) * right half`."""
    source, stride, _ = aligned_lines(matrix.contiguous())
    rows, cols = matrix.shape[0], matrix.shape[1] // (1 if activation is None else 2)
    out = matrix.new_empty((rows, cols), dtype=torch.float8_e4m3fn)
    scales = matrix.new_empty((rows,), dtype=torch.float32)
    read = CODES[matrix.dtype], source.data_ptr(), stride, activation is not None, activation or 0
    launch(Operation.CAST_ROWS, out, rows, cols, *read, out.data_ptr(), scales.data_ptr())
    return out, scales


def norm(
    how: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    grad: Tensor | None = None,
    needed: Sequence[bool] = (False, False),
) -> list[Any]:
    """A norm's result, or with `grad` the gradient of x. The weight's and the bias's follow."""
    out, cols = x.new_empty(x.shape, dtype=how.dtype if grad is None else x.dtype), x.shape[-1]
    parts, sums = _NORM_SUMS // cols, list[Tensor | None]()
    for is_needed in needed:
        shapes = (cols,), (parts, cols)
        sums += [x.new_empty(shape, dtype=torch.float32) if is_needed else None for shape in shapes]
    inputs = [None if tensor is None else aligned(tensor) for tensor in (x, weight, bias, grad)]
    dtypes = x.dtype, how.dtype, next(each.dtype for each in (weight, bias, x) if each is not None)
    options = *[CODES[dtype] for dtype in dtypes], as_word(how.eps), how.centers, how.adds_one
    tensors = map(address, (*inputs, out, *sums))
    launch(Operation.NORM, out, x.numel() // cols, cols, *options, *tensors, parts)
    return [out, *sums[::2]]


def dense_gemm(
    left: Tensor,
    right: Tensor,
    scales: Sequence[Tensor | None],
    bias: Tensor | None,
    out: Tensor,
    accumulates: bool = False,
) -> None:
    lines, operands = [aligned_lines(left), aligned_lines(right)], list[int]()
    for (matrix, stride, transposed), scale in zip(lines, scales, strict=True):
        operands += matrix.data_ptr(), stride, transposed, CODES[matrix.dtype], address(scale)
    bias = None if bias is None else aligned(bias, out.dtype)
    workspace = _cublas_workspace(out)
    result = out.data_ptr(), CODES[out.dtype], address(bias)
    spare = workspace.data_ptr(), _CUBLAS_WORKSPACE_BYTES
    sizes = *out.shape, left.shape[1]
    launch(Operation.DENSE_GEMM, out, *sizes, *operands, *result, *spare, accumulates)


def over_weights(
    operation: Operation,
    values: Sequence[Tensor],
    masks: Sequence[Tensor],
    *,
    grads: Sequence[Tensor] = (),
    previous_masks: Sequence[Tensor] = (),
    pruned: Sequence[Tensor | None] = (),
    rule: int = 0,
    decay: float = 0.0,
    grad_scale: Tensor | None = None,
    tallies: Tensor | None = None,
) -> None:
    """Launch on a table of `Sp24Weight`s. Sequences that the operation does not read are empty."""
    table, entries = array("q"), zip_longest(values, masks, grads, previous_masks, pruned)
    for matrix, mask, grad, previous, pruned_values in entries:
        grad_fields = (0, 0, 0) if grad is None else strided(grad)
        addresses = mask.data_ptr(), address(previous), address(pruned_values)
        table.extend((*matrix.shape, *strided(matrix), *grad_fields, *addresses))
    weights = len(values), table.buffer_info()[0], CODES[values[0].dtype]
    options = rule, as_word(decay), address(grad_scale), address(tallies)
    launch(operation, values[0], *weights, *options)


def tally(values: Sequence[Tensor], masks: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
    parts = values[0].new_empty((len(values), _TALLY_SLICES, 4), dtype=torch.float64)
    over_weights(Operation.TALLY, values, masks, previous_masks=previous, tallies=parts)
    return parts.sum(1)


def aligned(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor, or a copy, that is contiguous and starts on 16 bytes."""
    if dtype in (None, tensor.dtype) and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def aligned_lines(dense: Tensor) -> tuple[Tensor, int, bool]:
    """The operand, the stride of its lines, and whether they are its columns.

    The GEMMs address lines that start on 16 bytes, so any other layout is copied.
    """
    rows, cols = dense.shape
    row_stride, col_stride = dense.stride()
    alignment = 16 // dense.itemsize
    if dense.data_ptr() % 16 == 0:
        if col_stride == 1 and row_stride >= cols and row_stride % alignment == 0:
            return dense, row_stride, False
        if row_stride == 1 and col_stride >= rows and col_stride % 8 == 0 and dense.itemsize == 2:
            return dense, col_stride, True
    stride = cols + -cols % alignment
    return dense.new_empty((rows, stride)).narrow(1, 0, cols).copy_(dense), stride, False


def _cublas_workspace(like: Any) -> Tensor:
    """A workspace for cuBLAS. The GEMMs of a recording take turns with the same one."""
    new = like.new_empty((_CUBLAS_WORKSPACE_BYTES,), dtype=torch.uint8)
    return new if isinstance(like, Tensor) else like.recording.reused.setdefault("cublas", new)


def as_word(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]
