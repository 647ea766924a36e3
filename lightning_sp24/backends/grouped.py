"""What each backend does for a mixture of experts: routing and grouped GEMMs.

A stack is one matrix, in which the experts lie one below the other, or side by side.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24.backends import kernels, noise
from lightning_sp24.backends.base import (
    FP8_FORWARD,
    Forms,
    Operand,
    Prepared,
    WithAmax,
    headroom_for,
)
from lightning_sp24.backends.kernels import CODES, Operation, address, launch
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.backends.reference import ReferenceBackend, fp8_factor, scale_for, widen

SIDE_MULTIPLE = 64
"""Our kernels need an expert's sides to be multiples of this, so that no block spans two."""
_REFERENCE, _NATIVE = ReferenceBackend(), NativeBackend()
_STACKED_ROWS, _DENSE_STACKED_ROWS, _SUMS = 0, 2, 4  # each stack of columns follows its rows
_PLAIN = Forms(plain=True)


def row_multiple(device: torch.device) -> int:
    """What each expert's rows are padded to, so that no wgrad stage or group of four spans two."""
    return 128 if device.type == "cuda" else 4


class Routing(NamedTuple):
    """Rows that are sorted by expert, with zeros between and after the experts. All is int32."""

    ends: Tensor
    """Where each expert's rows end, padding included."""
    choices: Tensor
    """For each row, its place in the flattened `places`, or -1 for padding."""
    places: Tensor
    """[tokens, active]: each choice's row, or -1 if it names no expert."""


class ReferenceGrouped:
    """Plain torch, which multiplies expert by expert, and so waits for the device."""

    def gather(
        self,
        tokens: WithAmax,
        routing: Routing,
        scores: WithAmax | None = None,
        wanted: Forms = _PLAIN,
        fp8: torch.dtype = FP8_FORWARD,
    ) -> Prepared:
        """Each row's token, times its score. The forms are in `fp8` if the tokens have a bound."""
        rows = _take(tokens.values, routing.choices // routing.places.shape[1])
        bound = tokens.amax
        if scores is not None:
            rows = widen(rows) * _take(scores.values.reshape(-1, 1), routing.choices)
            bound = None if bound is None or scores.amax is None else bound * scores.amax
        headroom = headroom_for(fp8, wanted.estimate)
        scale = None if bound is None else scale_for(bound, fp8, headroom)
        return _REFERENCE.result(rows, tokens.values.dtype, wanted, fp8, scale)

    def combine(
        self, rows: Tensor, routing: Routing, scores: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Each token's sum of its rows, times their scores."""
        chosen = widen(_take(rows, routing.places))
        if scores is not None:
            chosen = chosen * scores.where(routing.places >= 0, 0).unsqueeze(2)
        return chosen.sum(1).to(dtype)

    def score_gradients(self, rows: Tensor, routing: Routing, grad: Tensor) -> Tensor:
        """The gradient of the scores that `combine` was given, in fp32 at least."""
        return (widen(_take(rows, routing.places)) * grad.unsqueeze(1)).sum(2)

    def by_stack(
        self,
        rows: Operand,
        stack: Operand,
        ends: Tensor,
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        """Each expert's `rows @ matrix.T`, for matrices of this `shape`. What the result holds
        after the last expert's rows is undefined.
        """
        out = rows.data.new_zeros((len(rows.data), shape[0]), dtype=dtype)
        matrices, scales = _matrices(stack.data, len(ends), shape), _scales(rows, stack)
        for index, span in _spans(ends):
            expert_rows = rows.data[span, : shape[1]]
            out[span] = _REFERENCE.dense_matmul(expert_rows, matrices[index], scales, None, dtype)
        return out

    def sums(
        self, left: Operand, right: Operand, ends: Tensor, transposed: bool, dtype: torch.dtype
    ) -> Tensor:
        """Each expert's `left @ right.T` over its own columns, or the transposes, stacked."""
        left, right = (right, left) if transposed else (left, right)
        out = left.data.new_zeros((len(ends), len(left.data), len(right.data)), dtype=dtype)
        for index, span in _spans(ends):
            operands = left.data[:, span], right.data[:, span]
            out[index] = _REFERENCE.dense_matmul(*operands, _scales(left, right), None, dtype)
        return out.flatten(0, 1)


class DenseGrouped(ReferenceGrouped):
    """torch's grouped GEMM on the masked stack. It never meets FP8 or an estimate."""

    def by_stack(
        self,
        rows: Operand,
        stack: Operand,
        ends: Tensor,
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        matrices = _matrices(stack.data, len(ends), shape)
        if not (matrices.is_contiguous() or matrices.mT.is_contiguous()):
            matrices = matrices.contiguous()
        return F.grouped_mm(rows.data, matrices.mT, offs=ends)

    def sums(
        self, left: Operand, right: Operand, ends: Tensor, transposed: bool, dtype: torch.dtype
    ) -> Tensor:
        left, right = (right, left) if transposed else (left, right)
        return F.grouped_mm(left.data, right.data.t(), offs=ends).to(dtype).flatten(0, 1)


class NativeGrouped(ReferenceGrouped):
    """Each method is one kernel, for which nothing is read on the CPU. Matrices are contiguous."""

    def gather(
        self,
        tokens: WithAmax,
        routing: Routing,
        scores: WithAmax | None = None,
        wanted: Forms = _PLAIN,
        fp8: torch.dtype = FP8_FORWARD,
    ) -> Prepared:
        like = _aligned(tokens.values)
        shape, dtype = (len(routing.choices), like.shape[1]), like.dtype
        dtype = dtype if tokens.amax is None else fp8
        result, fields = _NATIVE.empty_result(like, shape, dtype, wanted)
        inputs = map(address, (like, tokens.amax, *(scores or (None, None))))
        key = noise.key(like.device) if wanted.estimate else None
        factor = kernels.as_word(fp8_factor(fp8, headroom_for(fp8, wanted.estimate)))
        words = CODES[dtype], *inputs, factor, *map(address, (key, *fields))
        launch(Operation.GATHER, like, *_routed(routing, like), *words)
        return result

    def combine(
        self, rows: Tensor, routing: Routing, scores: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        out = rows.new_empty((len(routing.places), rows.shape[1]), dtype=dtype)
        addresses = map(address, (rows := _aligned(rows), scores, out))
        launch(Operation.COMBINE, out, *_routed(routing, rows), CODES[dtype], *addresses)
        return out

    def score_gradients(self, rows: Tensor, routing: Routing, grad: Tensor) -> Tensor:
        out = rows.new_empty(routing.places.shape, dtype=torch.float32)
        tensors = _aligned(rows), _aligned(grad), out
        launch(Operation.SCORE_GRADIENTS, out, *_routed(routing, rows), *map(address, tensors))
        return out

    def by_stack(
        self,
        rows: Operand,
        stack: Operand,
        ends: Tensor,
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        out = rows.data.new_empty((_height(rows), shape[0]), dtype=dtype)
        is_wide = _height(stack) == shape[0]
        if rows.packed_rows is None:
            sizes = shape[0], *rows.data.shape
            _launch_gemm(stack, rows, sizes, ends, _STACKED_ROWS + is_wide, out, True)
        else:
            sizes = len(out), *shape
            _launch_gemm(rows, stack, sizes, ends, _DENSE_STACKED_ROWS + is_wide, out, False)
        return out

    def sums(
        self, left: Operand, right: Operand, ends: Tensor, transposed: bool, dtype: torch.dtype
    ) -> Tensor:
        if right.packed_rows is not None:
            left, right, transposed = right, left, not transposed
        height, width = (_height(left), _height(right))[:: -1 if transposed else 1]
        out = right.data.new_empty((len(ends) * height, width), dtype=dtype)
        _launch_gemm(left, right, (_height(left), *right.data.shape), ends, _SUMS, out, transposed)
        return out


GROUPED = {"native": NativeGrouped(), "dense": DenseGrouped(), "reference": ReferenceGrouped()}


def _launch_gemm(
    left: Operand,
    right: Operand,
    sizes: Sequence[int],
    ends: Tensor,
    grouping: int,
    out: Tensor,
    out_transposed: bool,
) -> None:
    """Fills an `Sp24GroupedGemmArgs`, whose m, n and k are the `sizes`."""
    dense, *dense_layout = kernels.aligned_lines(right.data)
    is_packed = left.packed_rows is not None
    first, *layout = (left.data, 0, False) if is_packed else kernels.aligned_lines(left.data)
    dtypes = left.packed_dtype or first.dtype, dense.dtype, out.dtype
    operands = first.data_ptr(), dense.data_ptr(), *dense_layout
    written = out.data_ptr(), out.shape[1], out_transposed, 0, 0
    fp8 = address(left.scale), address(right.scale), False, False
    gemm = *sizes, *map(CODES.__getitem__, dtypes), *operands, *written, *fp8, 1, -1, 0
    launch(Operation.GROUPED_GEMM, out, *gemm, grouping, len(ends), ends.data_ptr(), *layout)


def _routed(routing: Routing, matrix: Tensor) -> tuple[int, ...]:
    """An `Sp24Routing`, and the width and dtype of what is routed."""
    _, choices, places = routing
    indices = len(choices), choices.data_ptr(), places.data_ptr()
    return *places.shape, *indices, matrix.shape[1], CODES[matrix.dtype]


def _aligned(matrix: Tensor) -> Tensor:
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def _height(operand: Operand) -> int:
    return operand.packed_rows or len(operand.data)


def _take(matrix: Tensor, indices: Tensor) -> Tensor:
    """The rows of a matrix at these indices, with zeros for the index -1."""
    return F.pad(matrix, (0, 0, 0, 1))[indices]


def _matrices(stack: Tensor, experts: int, shape: tuple[int, int]) -> Tensor:
    """A stack viewed as [experts, *shape], without the padding of FP8 lines."""
    outputs, inputs = shape
    if len(stack) == outputs:
        return stack[:, : experts * inputs].unflatten(1, (experts, inputs)).transpose(0, 1)
    return stack[:, :inputs].unflatten(0, (experts, outputs))


def _scales(left: Operand, right: Operand) -> Any:
    return None if right.scale is None else (left.scale, right.scale)


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """The index and the rows of each expert that has any."""
    bounds = [] if ends.is_meta else [0, *ends.tolist()]
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end > start:
            yield index, slice(start, end)
