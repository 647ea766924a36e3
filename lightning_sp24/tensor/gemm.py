"""GEMMs with a Sparse24Tensor on either side."""

from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.tensor.subclass import FP8, Sparse24Tensor, Unsupported, implements, unpacked


@implements("mm")
def _mm(func: Any, left: Tensor, right: Tensor) -> Tensor:
    return _gemm(left, right, None)


@implements("mv")
def _mv(func: Any, matrix: Tensor, vector: Tensor) -> Tensor:
    return _gemm(matrix, vector.unsqueeze(1), None).squeeze(1)


@implements("addmm")
def _addmm(
    func: Any, addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    if isinstance(addend, Sparse24Tensor):
        raise Unsupported("the term that is added must be dense")
    if (addend.dtype, addend.device) != (left.dtype, left.device):
        raise RuntimeError(
            f"addmm got a {addend.dtype} term on {addend.device} for a {left.dtype} GEMM on "
            f"{left.device}."
        )
    if alpha == beta == 1 and addend.shape == right.shape[1:]:
        return _gemm(left, right, addend)
    result = _gemm(left, right, None)
    scaled = result if alpha == 1 else result * alpha
    addend = addend.expand(result.shape)
    # A beta of 0 ignores NaN, as in torch.
    return scaled if beta == 0 else torch.add(scaled, addend, alpha=beta)


@implements("_scaled_mm")
def _scaled_mm(
    func: Any,
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    sparse, dense, sparse_first = _operands(left, right)
    out_dtype = out_dtype or left.dtype
    wide = (torch.bfloat16, torch.float16, torch.float32)
    if sparse.dtype != FP8 or dense.dtype not in (FP8, torch.float8_e5m2):
        raise Unsupported("the 2:4 operand must be float8_e4m3fn, and the other FP8 too")
    _check_scale("scale_a", scale_a, (left.shape[0], 1), left.device)
    _check_scale("scale_b", scale_b, (1, right.shape[1]), left.device)
    if scale_result is not None:
        raise Unsupported("`scale_result` is not available")
    if out_dtype not in wide:
        raise Unsupported("`out_dtype` must be given, as bf16, fp16 or fp32")
    if bias is not None and (bias.shape, bias.device) != (right.shape[1:], left.device):
        raise Unsupported("`bias` must hold one value for each column, on the operands' device")
    if bias is not None and bias.dtype not in wide:
        raise Unsupported("`bias` must be bf16, fp16 or fp32")

    storage, rows, backend = _along_sum(sparse, sparse_first)

    def multiply(scales: tuple[Tensor, Tensor], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        operands = storage, rows, dense, bias, sparse_first
        return ops.matmul(*operands, backend, dtype, *scales, use_fast_accum)

    if scale_a.numel() == 1 and scale_b.numel() == 1:
        return multiply((scale_a, scale_b), bias, out_dtype)
    # The kernels take one scale an operand. Scaling their fp32 sums still rounds to 16 bits once.
    unit = scale_a.new_ones(())
    result = multiply((unit, unit), None, torch.float32)
    result.mul_(scale_a.reshape(scale_a.numel(), 1)).mul_(scale_b.reshape(1, scale_b.numel()))
    return (result if bias is None else result.add_(bias)).to(out_dtype)


def _check_scale(name: str, scale: Tensor, row_wise: tuple[int, int], device: torch.device) -> None:
    fits = scale.numel() == 1 or scale.shape == row_wise
    if not fits or (scale.dtype, scale.device) != (torch.float32, device):
        raise Unsupported(
            f"each scale must be fp32 on {device}, and `{name}` one value or of shape {row_wise}, "
            f"but it is a {tuple(scale.shape)} tensor of {scale.dtype} on {scale.device}"
        )


def _gemm(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    sparse, dense, sparse_first = _operands(left, right)
    if sparse.dtype == FP8:
        raise Unsupported("FP8 operands go through torch._scaled_mm")
    if left.dtype != right.dtype:
        raise RuntimeError(f"A GEMM needs one dtype, but got {left.dtype} and {right.dtype}.")
    storage, rows, backend = _along_sum(sparse, sparse_first)
    return ops.matmul(storage, rows, dense, bias, sparse_first, backend)


def _operands(left: Tensor, right: Tensor) -> tuple[Sparse24Tensor, Tensor, bool]:
    """The sparse operand, the dense one with the summed axis last, and whether sparse is first."""
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(
            f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied."
        )
    if left.device != right.device:
        raise RuntimeError(f"The operands are on {left.device} and on {right.device}.")
    if isinstance(left, Sparse24Tensor) and not isinstance(right, Sparse24Tensor):
        return left, right.t(), True
    if isinstance(right, Sparse24Tensor) and not isinstance(left, Sparse24Tensor):
        return right, left, False
    raise Unsupported("tensor cores take only one sparse operand")


def _along_sum(sparse: Sparse24Tensor, sparse_first: bool) -> tuple[Tensor, int, str]:
    """The orientation whose rows run along the summed axis, their count, and its backend."""
    rows = sparse.shape[0 if sparse_first else 1]
    if sparse_first != sparse.format.transposed:
        return sparse.packed_rows, rows, sparse.format.backend
    if sparse.packed_columns is not None:
        return sparse.packed_columns, rows, sparse.format.backend
    # A row-wise mask is not 2:4 that way, so the GEMM runs at dense speed.
    return unpacked(sparse) if sparse_first else unpacked(sparse).t(), rows, "reference"
