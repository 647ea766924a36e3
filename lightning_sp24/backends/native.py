"""The back end that launches our own kernels. Its storage is described in `csrc/format.cuh`."""

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import library
from lightning_sp24.backends.base import Packed
from lightning_sp24.rules import Rule

DTYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
BLOCK = 64
BLOCK_BYTES = 4608
_GIVEN_MASK = 0
_LINE_ALIGNMENT = 8  # elements: the GEMM addresses lines that start on 16 bytes


class NativeBackend:
    name = "native"

    def __init__(self, gemm_kernel: int = -1) -> None:
        """`gemm_kernel` forces one GEMM configuration, for tests and benchmarks."""
        self.gemm_kernel = gemm_kernel

    def sparsify(
        self, matrix: Tensor, dtype: torch.dtype, keep: Rule | Tensor, rows: bool, columns: bool
    ) -> Packed:
        height, width = matrix.shape
        if isinstance(keep, Tensor):
            rule, mask = _GIVEN_MASK, keep.contiguous()
        else:
            rule = keep
            mask = matrix.new_empty(masks.compact_shape(height, width), dtype=torch.int16)
        packed = Packed(
            self.empty_storage(matrix, height, width, dtype) if rows else None,
            self.empty_storage(matrix, width, height, dtype) if columns else None,
            mask,
        )
        args = library.SPARSIFY_ARGS.pack(
            *_queue(matrix),
            height,
            width,
            DTYPE_CODES[matrix.dtype],
            DTYPE_CODES[dtype] if rows or columns else 0,
            rule,
            *_strided(matrix),
            mask.data_ptr(),
            _address(packed.rows),
            _address(packed.columns),
        )
        _check(library.load().sp24_sparsify(args), "sparsify")
        return packed

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        blocks = (rows + BLOCK - 1) // BLOCK, (cols + BLOCK - 1) // BLOCK
        return like.new_empty((*blocks, BLOCK_BYTES), dtype=torch.uint8)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        out = storage.new_empty((rows, cols), dtype=dtype)
        args = library.UNPACK_ARGS.pack(
            *_queue(storage), rows, cols, storage.data_ptr(), out.data_ptr()
        )
        _check(library.load().sp24_unpack(args), "unpack")
        return out

    def matmul(
        self, storage: Tensor, rows: int, dense: Tensor, bias: Tensor | None, sparse_first: bool
    ) -> Tensor:
        count, depth = dense.shape
        height, width = (rows, count) if sparse_first else (count, rows)
        if not (rows and count and depth):
            empty_sum = dense.new_zeros((height, width))
            return empty_sum if bias is None else empty_sum.add_(bias)

        dense, line_stride, transposed = _aligned_lines(dense)
        padded_width = width + -width % _LINE_ALIGNMENT
        out = dense.new_empty((height, padded_width))
        if bias is not None:
            bias = bias.contiguous()
        args = library.GEMM_ARGS.pack(
            *_queue(dense),
            rows,
            count,
            depth,
            DTYPE_CODES[dense.dtype],
            storage.data_ptr(),
            dense.data_ptr(),
            line_stride,
            transposed,
            out.data_ptr(),
            padded_width,
            not sparse_first,
            _address(bias),
            0 if bias is None else DTYPE_CODES[bias.dtype],
            self.gemm_kernel,
        )
        _check(library.load().sp24_gemm(args), "GEMM")
        if padded_width == width:
            return out
        return out[:, :width].clone(memory_format=torch.contiguous_format)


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
        DTYPE_CODES[source.dtype],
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


def _aligned_lines(dense: Tensor) -> tuple[Tensor, int, bool]:
    """The operand, the stride of its lines, and whether they are its columns. Copies if it must."""
    rows, cols = dense.shape
    row_stride, col_stride = dense.stride()
    if dense.data_ptr() % 16 == 0:
        if col_stride == 1 and row_stride >= cols and row_stride % _LINE_ALIGNMENT == 0:
            return dense, row_stride, False
        if row_stride == 1 and col_stride >= rows and col_stride % _LINE_ALIGNMENT == 0:
            return dense, col_stride, True
    stride = cols + -cols % _LINE_ALIGNMENT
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
