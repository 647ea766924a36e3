"""The back end that launches our own kernels. Its storage is described in `csrc/format.cuh`."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import library, noise
from lightning_sp24.backends.base import FP8_LINE, Forms, Packed, Prepared
from lightning_sp24.rules import Rule

SOURCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CODES = {
    dtype: code
    for code, dtype in enumerate((*SOURCE_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2))
}
_BLOCK = 64
_METADATA_BYTES = 512
_GIVEN_MASK = 0


class NativeBackend:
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
            matrix = matrix.float()  # the kernels do not convert between bf16 and fp16
        mask = sparsify_into(matrix, dtype, keep, by_rows, by_columns, None, scale)
        return Packed(by_rows, by_columns, mask, scale)

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        rows, cols = matrix.shape
        new = matrix.new_empty
        cast = new((rows, cols + -cols % FP8_LINE), dtype=dtype) if forms.cast else None
        cast_t = new((cols, rows + -rows % FP8_LINE), dtype=dtype) if forms.cast_t else None
        estimate = self.empty_storage(matrix, cols, rows, dtype) if forms.estimate else None
        sums = block_sums = None
        if forms.column_sums:
            sums = new(cols, dtype=torch.float32)
            block_sums = sums.new_empty((_blocks(rows), cols))
        args = library.PREPARE_ARGS.pack(
            *_queue(matrix),
            rows,
            cols,
            _CODES[matrix.dtype],
            _CODES[dtype],
            *_strided(matrix),
            _address(scale),
            noise.key(matrix.device).data_ptr() if forms.estimate else 0,
            *map(_address, (cast, cast_t, estimate, sums, block_sums)),
        )
        _check(library.load().sp24_prepare(args), "prepare")
        return Prepared(cast, cast_t, estimate, sums)

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        step = 2 // dtype.itemsize
        block_bytes = _BLOCK * _BLOCK // 2 * dtype.itemsize + _METADATA_BYTES
        shape = _blocks(rows, step), _blocks(cols, step), block_bytes
        return like.new_empty(shape, dtype=torch.uint8)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        out = storage.new_empty((rows, cols), dtype=dtype)
        args = library.UNPACK_ARGS.pack(
            *_queue(storage), rows, cols, dtype.itemsize, storage.data_ptr(), out.data_ptr()
        )
        _check(library.load().sp24_unpack(args), "unpack")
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
    ) -> Tensor:
        dtype = dense.dtype
        if out_dtype == torch.float32 and not (self.gemm_kernel and is_hopper(dense.device)):
            return self._gemm(storage, dtype, rows, dense, bias, sparse_first, dtype).float()
        return self._gemm(storage, dtype, rows, dense, bias, sparse_first, out_dtype or dtype)

    def scaled_matmul(
        self,
        storage: Tensor,
        sparse_dtype: torch.dtype,
        rows: int,
        dense: Tensor,
        scales: tuple[Tensor, Tensor],
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype,
        fast_accum: bool,
    ) -> Tensor:
        fp8_args = scales[0].data_ptr(), scales[1].data_ptr(), not fast_accum
        return self._gemm(
            storage, sparse_dtype, rows, dense, bias, sparse_first, out_dtype, fp8_args
        )

    def _gemm(
        self,
        storage: Tensor,
        sparse_dtype: torch.dtype,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype,
        fp8_args: tuple[int, int, bool] = (0, 0, False),
    ) -> Tensor:
        count, depth = dense.shape
        height, width = (rows, count) if sparse_first else (count, rows)
        if not (rows and count and depth):
            empty_sum = dense.new_zeros((height, width), dtype=out_dtype)
            return empty_sum if bias is None else empty_sum.add_(bias)

        dense, line_stride, transposed = _aligned_lines(dense)
        splits, out_stride = 1, width + -width % 8
        if out_dtype == torch.float32:
            steps = (depth * dense.itemsize + 127) // 128
            splits, out_stride = _split_count(rows, count, steps, dense.device), width
        out = dense.new_empty((splits * height, out_stride), dtype=out_dtype)
        if bias is not None:
            bias = bias.contiguous()
        args = library.GEMM_ARGS.pack(
            *_queue(dense),
            rows,
            count,
            depth,
            _CODES[sparse_dtype],
            _CODES[dense.dtype],
            _CODES[out_dtype],
            storage.data_ptr(),
            dense.data_ptr(),
            line_stride,
            transposed,
            out.data_ptr(),
            out_stride,
            not sparse_first,
            _address(bias),
            0 if bias is None else _CODES[bias.dtype],
            *fp8_args,
            splits,
            self.gemm_kernel,
        )
        _check(library.load().sp24_gemm(args), "GEMM")
        if splits > 1:
            return out.view(splits, height, width).sum(0)
        if out_stride > width:
            return out[:, :width].clone(memory_format=torch.contiguous_format)
        return out


def linear(input: Tensor, storage: Tensor, rows: int, bias: Tensor | None) -> Tensor | None:
    """`input @ S.T + bias` over any leading axes, in the least host time: it makes no views.

    None if the input or the result would need a copy, which `matmul` can make.
    """
    *leading, depth = input.shape
    address, count, code = input.data_ptr(), input.numel() // depth, _CODES[input.dtype]
    is_dense = input.is_contiguous() and (bias is None or bias.is_contiguous())
    if not (is_dense and count) or address % 16 or depth % 8 or rows % 8:
        return None
    out = input.new_empty((*leading, rows))
    operands = storage.data_ptr(), address, depth, False
    result = out.data_ptr(), rows, True
    added = (0, 0) if bias is None else (bias.data_ptr(), _CODES[bias.dtype])
    options = 0, 0, False, 1, -1  # no FP8 scales, no promotion, one sum, any kernel
    args = library.GEMM_ARGS.pack(
        *_queue(input), rows, count, depth, code, code, code, *operands, *result, *added, *options
    )
    _check(library.load().sp24_gemm(args), "GEMM")
    return out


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
    if isinstance(keep, Tensor):
        rule, mask = _GIVEN_MASK, keep.contiguous()
    else:
        rule, mask = keep, matrix.new_empty(masks.compact_shape(*matrix.shape), dtype=torch.int16)
    args = library.SPARSIFY_ARGS.pack(
        *_queue(matrix),
        *matrix.shape,
        _CODES[matrix.dtype],
        _CODES[dtype],
        rule,
        *_strided(matrix),
        *map(_address, (mask, rows, columns, masked, scale)),
    )
    _check(library.load().sp24_sparsify(args), "sparsify")
    return mask


def apply_mask(
    source: Tensor,
    mask: Tensor,
    kept: float,
    pruned: float,
    weight: Tensor | None,
    decay: float,
    out: Tensor,
) -> None:
    mask = mask.contiguous()
    args = library.APPLY_MASK_ARGS.pack(
        *_queue(source),
        *source.shape,
        _CODES[source.dtype],
        *_strided(source),
        *((0, 0, 0) if weight is None else _strided(weight)),
        *_strided(out),
        mask.data_ptr(),
        kept,
        pruned,
        decay,
    )
    _check(library.load().sp24_apply_mask(args), "apply-mask")
    torch.autograd.graph.increment_version(out)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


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

    # The kernel rounds each share up, which must leave something for the last.
    usable = [n for n in range(1, 17) if (n - 1) * -(-steps // n) < steps]
    return min(usable, key=time_in_steps)


def _aligned_lines(dense: Tensor) -> tuple[Tensor, int, bool]:
    """The operand, the stride of its lines, and whether they are its columns.

    The GEMM addresses lines that start on 16 bytes, so any other layout is copied.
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
    return dense.new_empty((rows, stride))[:, :cols].copy_(dense), stride, False


def _queue(tensor: Tensor) -> tuple[int, int]:
    # torch.cuda.current_stream() costs several microseconds; compiled code makes this same call.
    device = tensor.get_device()
    return device, torch._C._cuda_getCurrentRawStream(device)


def _strided(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), *matrix.stride()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _check(failure: bytes | None, kernel: str) -> None:
    if failure is not None:
        raise RuntimeError(
            f"lightning_sp24 could not launch its {kernel} kernel: {failure.decode()}"
        )
