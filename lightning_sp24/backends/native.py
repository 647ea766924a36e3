"""The backend that launches our own kernels. Its storage is described in `csrc/format.cuh`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.backends import devices, kernels, noise
from lightning_sp24.backends.base import (
    FP8_BACKWARD,
    FP8_FORWARD,
    FP8_LINE,
    Activating,
    Forms,
    Loss,
    LowRank,
    Norm,
    Packed,
    Prepared,
    Scaled,
    headroom_for,
)
from lightning_sp24.backends.kernels import CODES, Operation, address, as_word, launch, strided
from lightning_sp24.backends.reference import ReferenceBackend, fp8_factor
from lightning_sp24.masks import compact_shape
from lightning_sp24.rules import Rule

_BLOCK = 64
_METADATA_BYTES = 512
_GIVEN_MASK = 0


class NativeBackend(ReferenceBackend):
    name = "native"

    def __init__(self, gemm_kernel: int = -1) -> None:
        """`gemm_kernel` forces one GEMM configuration, for tests and benchmarks."""
        self.gemm_kernel = gemm_kernel

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        height, width = matrix.shape
        by_rows = self.empty_storage(matrix, height, width, dtype) if rows else None
        by_columns = self.empty_storage(matrix, width, height, dtype) if columns else None
        if matrix.itemsize == dtype.itemsize and matrix.dtype != dtype:
            matrix = matrix.to(torch.float32)  # the kernels do not convert between bf16 and fp16
        mask = sparsify_into(matrix, dtype, keep, by_rows, by_columns, None, scale)
        return Packed(by_rows, by_columns, mask)

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        prepared = self.empty_forms(matrix, matrix.shape, dtype, forms)
        source = *matrix.shape, CODES[matrix.dtype], CODES[dtype], *strided(matrix)
        key = noise.key(matrix.device) if forms.estimate else None
        fields = key, scale, *_form_fields(prepared, matrix.shape[0])
        launch(Operation.PREPARE, matrix, *source, *map(address, fields))
        return prepared

    def cast_merged(
        self, weight: Tensor, update: LowRank, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        factor = fp8_factor(FP8_FORWARD, 1) if scale is None else 0.0
        scale = weight.new_empty((), dtype=torch.float32) if scale is None else scale
        result = self.empty_forms(weight, weight.shape, FP8_FORWARD, forms)._replace(scale=scale)
        a, b = (kernels.aligned(matrix, torch.float32) for matrix in update[:2])
        weight, source = kernels.aligned(weight), (*weight.shape, a.shape[0], CODES[weight.dtype])
        words = *map(address, (weight, a, b, update.scale)), as_word(factor)
        launch(Operation.CAST_MERGED, weight, *source, *words, *map(address, (scale, *result[:2])))
        return result

    def column_sums(self, matrix: Tensor) -> Tensor:
        sums = self.prepare(matrix, matrix.dtype, None, Forms(column_sums=True)).column_sums
        assert sums is not None
        return sums

    def fp8_scale(self, matrix: Tensor, dtype: torch.dtype, headroom: int = 1) -> Tensor:
        return kernels.fp8_scale(matrix, fp8_factor(dtype, headroom))

    def amax(self, matrix: Tensor) -> Tensor:
        return kernels.fp8_scale(matrix, 0.0)

    def apply_mask(
        self, source: Tensor, mask: Tensor, kept: float, pruned: float, out: Tensor
    ) -> None:
        kernels.copy(source, out, None, mask.contiguous(), kept, pruned)

    def dequantize(self, matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        kernels.copy(matrix, out := matrix.new_empty(matrix.shape, dtype=dtype), scale)
        return out

    def activate(
        self,
        how: Activating,
        source: Tensor,
        factor: Tensor | None,
        hidden: Forms,
        grad: Tensor | None = None,
        gradients: Forms | None = None,
        used_rows: Tensor | None = None,
    ) -> list[Prepared]:
        (rows, cols), joined = source.shape, how.is_joined
        # The first result that is as wide as `grad` takes its place.
        asked: list[Any] = [(cols // (1 + joined), hidden, FP8_FORWARD, grad if joined else None)]
        if grad is not None and gradients is not None:
            asked += [(cols, gradients, FP8_BACKWARD, None if joined else grad)]
            asked += [(cols, gradients, FP8_BACKWARD, None)] * (factor is not None)
        results, outputs = [], list[Tensor | None]()
        for width, wanted, fp8, spare in asked:
            dtype = fp8 if how.is_fp8 else source.dtype
            result, fields = self.empty_result(source, (rows, width), dtype, wanted, spare)
            results.append(result)
            outputs += fields
        outputs += [None] * (len(outputs) // len(asked) * (3 - len(asked)))
        estimates = any(result.estimate is not None for result in results)
        key = noise.key(source.device) if estimates else None
        options = rows, cols // (1 + joined), CODES[source.dtype], how.activation, how.pruning
        factors = [
            as_word(fp8_factor(fp8, headroom_for(fp8, hidden.estimate)))
            for fp8 in (FP8_FORWARD, FP8_BACKWARD)
        ]
        inputs = map(address, (source, factor, grad, used_rows))
        words = *inputs, *factors, *map(address, (key, *outputs))
        launch(Operation.ACTIVATE, source, *options, *words, joined)
        return results

    def normalize(self, how: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return kernels.norm(how, x, weight, bias)[0]

    def norm_gradients(
        self, how: Norm, x: Tensor, weight: Tensor | None, grad: Tensor, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        return kernels.norm(how, x, weight, None, grad, needed)

    def log_sum_exp(self, logits: Tensor, counted: Tensor) -> Tensor:
        out = logits.new_empty(counted.shape, dtype=torch.float32)
        tensors = map(address, (logits, counted, out))
        launch(Operation.LOG_SUM_EXP, out, *logits.shape, CODES[logits.dtype], *tensors)
        return out

    def divergence(
        self, logits: Tensor, teacher: Tensor, counted: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        both = [side if side.stride(1) == 1 else side.contiguous() for side in (logits, teacher)]
        by_row = logits.new_empty(len(logits), dtype=torch.float32)
        log_sums, counted = by_row.new_empty((len(logits), 2)), counted.contiguous()
        options = CODES[logits.dtype], CODES[teacher.dtype], as_word(temperature)
        words = *strided(both[0]), *strided(both[1]), *map(address, (counted, by_row, log_sums))
        launch(Operation.DIVERGENCE, logits, *logits.shape, *options, *words)
        return by_row, log_sums

    def loss_gradient(self, loss: Loss, forms: Forms) -> Prepared:
        logits, labelled, taught, *derivative = loss
        result, fields = self.empty_result(logits, logits.shape, logits.dtype, forms)
        key = noise.key(logits.device) if forms.top or forms.estimate else None
        teacher, *by_row, temperature = taught or (logits, None, None, 1.0)
        words = CODES[logits.dtype], *strided(logits), *map(address, (labelled or [None] * 3)[:3])
        words += CODES[teacher.dtype], *strided(teacher), *map(address, by_row)
        words += *map(as_word, (temperature, *derivative)), *map(address, (key, *fields))
        launch(Operation.LOSS_GRADIENT, logits, *logits.shape, *words)
        return result

    def add(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        out, dtypes = left.new_empty(left.shape, dtype=dtype), (CODES[left.dtype], CODES[dtype])
        launch(Operation.ADD, out, out.numel(), *dtypes, *map(address, (left, right, out)))
        return out

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        step = 2 // dtype.itemsize
        block_bytes = _BLOCK * _BLOCK // 2 * dtype.itemsize + _METADATA_BYTES
        shape = _blocks(rows, step), _blocks(cols, step), block_bytes
        return like.new_empty(shape, dtype=torch.uint8)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        out = storage.new_empty((rows, cols), dtype=dtype)
        addresses = storage.data_ptr(), out.data_ptr()
        launch(Operation.UNPACK, out, rows, cols, dtype.itemsize, *addresses)
        return out

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        # Running over the metadata too, and then mending it, keeps the kernel vectorised.
        result = function(*(storage.view(dtype) for storage in storages)).view(torch.uint8)
        result[..., -_METADATA_BYTES:] = storages[0][..., -_METADATA_BYTES:]
        return result

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
        fp8: Scaled | None = None,
        choices: Tensor | None = None,
    ) -> Tensor:
        """With `choices`, the storage is a stack, in which each dense row names its own matrix."""
        out_dtype = out_dtype or dense.dtype
        if out_dtype == torch.float32 and not (
            self.gemm_kernel and devices.architecture(dense.device).sparse_fp32_result
        ):
            assert fp8 is None  # the portable kernel has neither
            return self.matmul(storage, rows, dense, bias, sparse_first).to(out_dtype)
        count, depth = dense.shape
        height, width = (rows, count) if sparse_first else (count, rows)
        if not (rows and count and depth):
            empty_sum = dense.new_zeros((height, width), dtype=out_dtype)
            return empty_sum if bias is None else empty_sum.add_(bias)

        dense, line_stride, transposed = kernels.aligned_lines(dense)
        splits, out_stride = 1, width + -width % 8
        if out_dtype == torch.float32:
            steps = (depth * dense.itemsize + 127) // 128
            splits, out_stride = _split_count(rows, count, steps, dense.device), width
        out = dense.new_empty((splits * height, out_stride), dtype=out_dtype)
        if bias is not None:
            bias = bias.contiguous()
        sparse_dtype = fp8.sparse_dtype if fp8 else dense.dtype
        dtypes = CODES[sparse_dtype], CODES[dense.dtype], CODES[out_dtype]
        operands = storage.data_ptr(), dense.data_ptr(), line_stride, transposed
        result = out.data_ptr(), out_stride, not sparse_first
        added = (0, 0) if bias is None else (bias.data_ptr(), CODES[bias.dtype])
        scaling = (*map(address, fp8.scales), not fp8.fast_accum) if fp8 else (0, 0, False)
        options = *scaling, bool(fp8 and fp8.is_wgrad), splits, self.gemm_kernel, address(choices)
        sizes = rows, count, depth
        launch(Operation.GEMM, out, *sizes, *dtypes, *operands, *result, *added, *options)
        if splits > 1:
            total = out.new_empty((height, width))
            launch(Operation.SUM, total, splits, total.numel(), out.data_ptr(), total.data_ptr())
            return total
        if out_stride > width:
            return out.new_empty((height, width)).copy_(out.narrow(1, 0, width))
        return out

    def dense_matmul(
        self,
        left: Tensor,
        right: Tensor,
        scales: tuple[Tensor, Tensor] | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        if not (left.numel() and right.numel()) or (scales and right.shape[0] % FP8_LINE):
            return super().dense_matmul(left, right, scales, bias, out_dtype)
        out = left.new_empty((left.shape[0], right.shape[0]), dtype=out_dtype)
        kernels.dense_gemm(left, right, scales or (None, None), bias, out)
        return out

    def add_matmul_(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        if left.numel() and right.numel():
            kernels.dense_gemm(left, right, (None, None), None, out, accumulates=True)

    def empty_result(
        self,
        like: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        wanted: Forms,
        plain: Tensor | None = None,
    ) -> tuple[Prepared, tuple[Tensor | None, ...]]:
        """Room for a computed matrix's forms in `dtype`, and the fields of its `Sp24Result`."""
        plain = None if not wanted.plain else like.new_empty(shape) if plain is None else plain
        scale = like.new_empty((), dtype=torch.float32) if dtype.itemsize == 1 else None
        result = self.empty_forms(like, shape, dtype, wanted)._replace(plain=plain, scale=scale)
        return result, (plain, scale, *_form_fields(result, shape[0]))


def _form_fields(prepared: Prepared, rows: int) -> tuple[Tensor | None, ...]:
    """The forms as a kernel takes them, followed by its workspace for the column sums."""
    sums = prepared.column_sums
    return *prepared[:5], None if sums is None else sums.new_empty((_blocks(rows), *sums.shape))


def sparsify_into(
    matrix: Tensor,
    dtype: torch.dtype,
    keep: Rule | Tensor,
    rows: Tensor | None,
    columns: Tensor | None,
    masked: Tensor | None,
    scale: Tensor | None = None,
) -> Tensor:
    """Fill whichever outputs are given, and return the mask."""
    if isinstance(keep, Rule):
        rule, mask = int(keep), matrix.new_empty(compact_shape(*matrix.shape), dtype=torch.int16)
    else:
        rule, mask = _GIVEN_MASK, keep.contiguous()
    source = *matrix.shape, CODES[matrix.dtype], CODES[dtype], rule, *strided(matrix)
    launch(Operation.SPARSIFY, matrix, *source, *map(address, (mask, rows, columns, masked, scale)))
    return mask


def _blocks(size: int, step: int = 1) -> int:
    return (size + step * _BLOCK - 1) // (step * _BLOCK) * step


@functools.lru_cache(maxsize=4096)
def _split_count(rows: int, cols: int, steps: int, device: torch.device) -> int:
    """How many ways to split a long sum, so that a small weight's gradient fills the GPU."""
    clusters = max(torch.cuda.get_device_properties(device).multi_processor_count // 2, 1)
    tiles = _blocks(rows, 4) * _blocks(cols, 4) // 16

    def time_in_steps(splits: int) -> float:
        waves = -(-tiles * splits // clusters)
        adding_up = tiles * splits / 6 if splits > 1 else 0
        return waves * (-(-steps // splits) + 8) + adding_up

    # The kernel rounds each part up, which must leave something for the last.
    usable = [n for n in range(1, 17) if (n - 1) * -(-steps // n) < steps]
    return min(usable, key=time_in_steps)
