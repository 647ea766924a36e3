"""Packing a 2:4 matrix for good, and multiplying by it.

A packed matrix is its storage, and in FP8 the `scales` of its rows. Those are held as the int32
bits of fp32 numbers, which no cast of a model's buffers touches.
"""

import functools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import backends, ops
from lightning_sp24.backends import blocks, devices, kernels, program
from lightning_sp24.backends.base import FP8_FORWARD, FP8_LINE, Operand, Scaled
from lightning_sp24.backends.grouped import GROUPED
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.errors import warn
from lightning_sp24.ops.registry import operator
from lightning_sp24.rules import Rule
from lightning_sp24.serving import row_scaling

_NATIVE = cast(NativeBackend, backends.BACKENDS["native"])


def pack(matrix: Tensor, fp8: bool) -> tuple[Tensor, Tensor | None]:
    """The storage of a matrix that is 2:4 along its rows, and its scales if it is to be FP8."""
    with torch.inference_mode(False):  # so that it can be loaded into, and saved for backward
        if fp8:
            values, scales = row_scaling.quantize(matrix)
            return blocks.pack(values), scales.view(torch.int32)
        if backends.device_obstacle(matrix.device):
            return blocks.pack(matrix), None
        storage = ops.sparsify(matrix, matrix.dtype, Rule.ROWWISE_ABS, "native").rows
    assert storage is not None
    return storage, None


@operator(lambda storage, _, rows, cols, dtype: storage.new_empty((rows, cols), dtype=dtype))
def unpack_blocks(
    storage: Tensor, scales: Tensor | None, rows: int, cols: int, dtype: torch.dtype
) -> Tensor:
    source = blocks if backends.device_obstacle(storage.device) else _NATIVE
    if scales is None:
        return source.unpack(storage, rows, cols, dtype)
    values = source.unpack(storage, rows, cols, FP8_FORWARD)
    return row_scaling.dequantize(values, scales.view(torch.float32), dtype)


def linear(
    x: Tensor,
    storage: Tensor,
    scales: Tensor | None,
    rows: int,
    bias: Tensor | None,
    activation: int | None = None,
) -> Tensor:
    """`F.linear` with a packed weight of `rows` outputs. It trusts its arguments.

    Only `matmul_fp8` takes an `activation`, and so that needs its kernels and no gradients.
    """
    learns = x.requires_grad or (bias is not None and bias.requires_grad)
    needs_grad, is_fp8 = learns and torch.is_grad_enabled(), scales is not None
    replays = not needs_grad and ops.is_eager(x) and x.numel() and has_kernels(x.device, is_fp8)
    if replays and not (is_fp8 and x.shape[-1] % FP8_LINE):
        how = rows, activation
        return program.replay(_launches, how, x.contiguous(), storage, scales, bias)[0]
    gemm = _FrozenLinear.apply if needs_grad else functools.partial(_gemm, activation=activation)
    return gemm(x.reshape(-1, x.shape[-1]), storage, scales, rows, bias).view(*x.shape[:-1], rows)


class _FrozenLinear(torch.autograd.Function):
    """A frozen packed weight's GEMM. The input's gradient is exact, on dense kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, storage: Tensor, scales: Tensor | None, rows: int, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(storage, scales)
        ctx.matrix = rows, x.shape[1], x.dtype
        return _gemm(x, storage, scales, rows, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_input, *_, for_bias = ctx.needs_input_grad
        grad_x = grad @ unpack_blocks(*ctx.saved_tensors, *ctx.matrix) if for_input else None
        return grad_x, None, None, None, grad.sum(0) if for_bias else None


def _launches(how: tuple[int, int | None], x: Tensor, *weights: Any) -> tuple[Tensor, None]:
    (rows, activation), (storage, scales, bias), (*leading, cols) = how, weights, x.shape
    matrix = x.view(x.numel() // cols, cols)
    return _gemm(matrix, storage, scales, rows, bias, activation).view(*leading, rows), None


def _gemm(
    x: Tensor,
    storage: Tensor,
    scales: Tensor | None,
    rows: int,
    bias: Tensor | None,
    activation: int | None = None,
) -> Tensor:
    if not has_kernels(x.device, scales is not None):
        matrix = unpack_blocks(storage, scales, rows, x.shape[1], x.dtype)
        x = x if scales is None else row_scaling.rounded(x)
        return ops.matmul(matrix, rows, x, bias, False, "reference")
    if scales is None:
        return ops.matmul(storage, rows, x, bias, False, "native")
    return matmul_fp8(x, storage, scales, rows, bias, activation, None)


@operator(lambda x, storage, scales, rows, *_: x.new_empty((x.shape[0], rows)))
def matmul_fp8(
    x: Tensor,
    storage: Tensor,
    scales: Tensor,
    rows: int,
    bias: Tensor | None,
    activation: int | None,
    ends: Tensor | None,
) -> Tensor:
    """On Hopper, cast each token and multiply it by the weight, or with `ends` by its expert's.

    With an `activation`, a token is `act(left half) * right half` of a row of `x`.
    """
    dtype, token_scales = x.dtype, cast(Tensor, None)
    x = F.pad(x, (0, -x.shape[1] % FP8_LINE)) if x.shape[1] % FP8_LINE else x
    if x.shape[0] > kernels.MOST_CAST_ROWS or activation is not None or ends is not None:
        x, token_scales = kernels.cast_rows(x, activation)
    if ends is None:
        scaled = Scaled(kernels.E4M3_BY_ROW, (scales, token_scales))
        return _NATIVE.matmul(storage, rows, x.contiguous(), bias, False, dtype, scaled)
    operands = Operand(x, token_scales), Operand(storage, scales, len(scales), kernels.E4M3_BY_ROW)
    return GROUPED["native"].by_stack(*operands, ends, (rows, x.shape[1]), dtype)


@operator(lambda x, storage, scales, rows, _: x.new_empty((x.shape[0], rows)))
def matmul_chosen(
    x: Tensor, storage: Tensor, scales: Tensor | None, rows: int, choices: Tensor
) -> Tensor:
    """On Hopper, multiply each token by the matrix of a stack that its int64 choice names."""
    scaled = None if scales is None else Scaled(kernels.E4M3_BY_ROW, (scales, cast(Tensor, None)))
    tokens, choices = x.contiguous(), choices.contiguous()
    return _NATIVE.matmul(storage, rows, tokens, None, False, x.dtype, scaled, choices)


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device, fp8: bool) -> bool:
    obstacle = backends.device_obstacle(device)
    if fp8 and not obstacle and not devices.architecture(device).sparse_fp8:
        obstacle = "2:4 FP8 needs a Hopper GPU"
    if obstacle:
        warn_of_unpacking(obstacle)
    return not obstacle


@functools.cache  # so that each reason is given once
def warn_of_unpacking(obstacle: str) -> None:
    warn(
        f"Packed layers give the same results and save memory here, but no speed-up: {obstacle}. "
        "They unpack their weight at every call, which is slower than dense; restore(model) "
        "makes them dense again."
    )
