"""A layer's forward and backward pass: forward, dgrad and wgrad, each one GEMM of two operands.

This one definition serves every setting and backend. On our kernels it is recorded, and replayed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.autograd.plan import Plan
from lightning_sp24.backends import BACKENDS, program
from lightning_sp24.backends.base import Forms, Packed
from lightning_sp24.ops.masking import check_mask
from lightning_sp24.rules import Rule

# Forward values need the precision of e4m3, and gradients the range of e5m2.
FP8_FORWARD = torch.float8_e4m3fn
FP8_BACKWARD = torch.float8_e5m2
GRADIENT_HEADROOM = 2  # an entry of the estimate is the sum of two magnitudes

Maybe = Any
"""A tensor where the plan calls for one, and None otherwise."""
NO_MASK: Maybe = None


class Operand(NamedTuple):
    """A matrix whose rows run along the summed axis: dense or packed, 16-bit or FP8."""

    data: Tensor
    scale: Maybe = None
    packed_rows: int | None = None
    packed_dtype: Any = None


def run(function: Callable[..., Any], plan: Any, *tensors: Maybe) -> Any:
    """A layer's pass or an MLP's. The first tensor is the one that holds the tokens."""
    if plan.replays and tensors[0].numel():
        return program.replay(function, plan, *tensors)
    first, *others = function(plan, *tensors)
    return None if first is None else first.detach(), *others  # a view could not be written to


def forward(plan: Plan, x: Tensor, weight: Tensor, bias: Maybe, *held: Maybe) -> tuple[Maybe, ...]:
    """The output, the dense operand and its scale for backward, then what `multiply` packed."""
    dense, sparse = (weight, x) if plan.sparse_input else (x, weight)
    operand, saved, scale = cast_dense(plan, dense)
    y, *packed = multiply(plan, operand, scale, sparse, bias, *held)
    return y.view(*x.shape[:-1], plan.out_features), saved, scale, *packed


def cast_dense(plan: Plan, dense: Tensor) -> tuple[Tensor, Maybe, Maybe]:
    """The dense operand for forward, the same for backward, and their scale."""
    dense = dense.to(plan.dtype)
    is_saved = (plan.input_grad if plan.sparse_input else plan.weight_grad) is not None
    if not plan.fp8:
        return dense, dense if is_saved else None, None
    scale = ops.fp8_scale(matrix := _matrix(dense), FP8_FORWARD, 1, plan.backend)
    forms = Forms(cast=True, cast_t=is_saved)
    prepared: Any = ops.prepare(matrix, FP8_FORWARD, scale, forms, plan.backend)
    return prepared.cast, prepared.cast_t, scale


def multiply(
    plan: Plan,
    dense: Tensor,
    dense_scale: Maybe,
    sparse: Tensor,
    bias: Maybe,
    mask: Maybe,
    new_mask: Maybe = None,
    rows: Maybe = None,
    scale: Maybe = None,
) -> tuple[Maybe, ...]:
    """The output as a matrix, then the fields of a `Packed`, of which only new ones are not None.

    Unless its `rows` are given, `sparse` is packed: under `mask`, or else by the plan's rule.
    """
    matrix = _matrix(sparse) if plan.sparse_input else _oriented(plan, sparse)
    gives: tuple[Maybe, ...] = (None,) * 4
    if rows is None:
        if plan.fp8:
            scale = BACKENDS[plan.backend].fp8_scale(matrix, FP8_FORWARD)
        packed = _pack(plan, matrix, mask, new_mask, scale, True, plan.gives_columns)
        rows, gives_mask = packed.rows, plan.gives_mask and mask is None and new_mask is None
        kept_rows, kept_mask = (
            rows if plan.gives_rows else None,
            packed.mask if gives_mask else None,
        )
        gives = kept_rows, packed.columns, kept_mask, scale

    packed_operand = _sparse_operand(plan, rows, scale, matrix.shape[0])
    if plan.sparse_input:
        x, weight = packed_operand, Operand(_oriented(plan, dense))
    else:
        x, weight = Operand(_matrix(dense), dense_scale), packed_operand
    return _gemm(plan, x, weight, plan.dtype, bias), *gives


def backward(
    plan: Plan,
    grad: Tensor,
    grad_scale: Maybe,
    dense: Maybe,
    dense_scale: Maybe,
    sparse: Maybe,
    sparse_scale: Maybe,
    mask: Maybe,
    total: Maybe = None,
) -> tuple[Maybe, Maybe, Maybe]:
    """The gradients of the input, the weight and the bias. The weight's is added to `total`."""
    backend, matrix = BACKENDS[plan.backend], _matrix(grad)
    g, g_t, grad_bias = _gradient_operands(plan, matrix, grad_scale)
    grad_x = grad_weight = None

    if plan.input_grad is not None:
        if plan.sparse_input:
            weight_t = Operand(_oriented(plan, dense).t())
        else:
            weight_t = _sparse_transpose(plan, sparse, sparse_scale, mask, plan.out_features)
        grad_x = _gemm(plan, g, weight_t, plan.dtype)
        if plan.masks_gradient and plan.sparse_input:
            backend.apply_mask(grad_x, mask, 1.0, 0.0, grad_x)
        grad_x = grad_x.to(plan.input_grad).view(*grad.shape[:-1], plan.in_features)

    if plan.weight_grad is not None:
        if plan.sparse_input:
            x_t = _sparse_transpose(plan, sparse, None, mask, matrix.shape[0])
        else:
            x_t = Operand(dense, dense_scale) if plan.fp8 else Operand(_matrix(dense).t())
        # In the weight's own layout, so that autograd need not copy it.
        left, right = (x_t, g_t) if plan.transposed else (g_t, x_t)
        grad_weight = _gemm(plan, left, right, plan.weight_grad, total=total)
        if plan.masks_gradient and not plan.sparse_input:
            oriented = _oriented(plan, grad_weight)
            backend.apply_mask(oriented, mask, 1.0, 0.0, oriented)

    return grad_x, grad_weight, None if grad_bias is None else grad_bias.to(plan.bias_grad)


def packed_dtype(plan: Plan) -> torch.dtype:
    return FP8_FORWARD if plan.fp8 else plan.dtype


def _gemm(
    plan: Plan,
    left: Operand,
    right: Operand,
    out_dtype: torch.dtype,
    bias: Maybe = None,
    total: Maybe = None,
) -> Tensor:
    """`left @ right.T + bias`. Only a dense one can be added to a `total`."""
    backend, sparse_first = BACKENDS[plan.backend], left.packed_rows is not None
    sparse, dense = (left, right) if sparse_first else (right, left)
    if (rows := sparse.packed_rows) is None:
        scales = None if left.scale is None else (left.scale, right.scale)
        return backend.dense_matmul(left.data, right.data, scales, bias, out_dtype, total)
    if sparse.scale is None:
        return backend.matmul(sparse.data, rows, dense.data, bias, sparse_first, out_dtype)
    operands = sparse.data, sparse.packed_dtype, rows, dense.data, (sparse.scale, dense.scale)
    return backend.scaled_matmul(*operands, bias, sparse_first, out_dtype, True)


def _gradient_operands(plan: Plan, grad: Tensor, scale: Maybe) -> tuple[Operand, Operand, Maybe]:
    """The output's gradient for dgrad, its transpose for wgrad, and the sums of its columns."""
    backend, g, g_t = BACKENDS[plan.backend], Operand(grad), Operand(grad.t())
    for_weight, for_bias = plan.weight_grad is not None, plan.bias_grad is not None
    if not (plan.fp8 or (plan.estimates and for_weight)):
        return g, g_t, backend.column_sums(grad) if for_bias else None

    dtype = FP8_BACKWARD if plan.fp8 else plan.dtype
    if plan.fp8 and scale is None:
        scale = backend.fp8_scale(grad, dtype, GRADIENT_HEADROOM)
    forms = Forms(
        cast=plan.fp8 and plan.transposable and plan.input_grad is not None,
        cast_t=for_weight and not plan.estimates,
        estimate=for_weight and plan.estimates,
        column_sums=for_bias,
    )
    cast, cast_t, estimate, sums = backend.prepare(grad, dtype, scale, forms)
    if estimate is not None:
        g_t = Operand(estimate, scale, plan.out_features, dtype)
    elif cast_t is not None:
        g_t = Operand(cast_t, scale)
    return g if cast is None else Operand(cast, scale), g_t, sums


def _sparse_operand(plan: Plan, storage: Tensor, scale: Maybe, rows: int) -> Operand:
    return Operand(storage, scale, rows if plan.prunes else None, packed_dtype(plan))


def _sparse_transpose(plan: Plan, saved: Tensor, scale: Maybe, mask: Maybe, rows: int) -> Operand:
    """`saved` is the packed transpose, the packed rows of a row-wise mask, or the weight itself."""
    backend, dtype, columns = BACKENDS[plan.backend], packed_dtype(plan), plan.transposable
    storage: Maybe = saved
    if plan.repacks:
        storage = _pack(plan, _oriented(plan, saved), mask, None, scale, not columns, columns)[
            columns
        ]
    if columns:
        return _sparse_operand(plan, storage, scale, plan.in_features)
    if plan.backend != "dense":
        storage = backend.unpack(storage, rows, plan.in_features, dtype)
    return Operand((backend.dequantize(storage, scale, plan.dtype) if plan.fp8 else storage).t())


def _pack(
    plan: Plan,
    matrix: Tensor,
    mask: Maybe,
    new_mask: Maybe,
    scale: Maybe,
    rows: bool,
    columns: bool,
) -> Packed:
    if not plan.prunes:
        cast: Any = BACKENDS[plan.backend].prepare(matrix, FP8_FORWARD, scale, Forms(rows, columns))
        return Packed(cast.cast, cast.cast_t, NO_MASK, scale)
    if (given := new_mask if mask is None else mask) is not None:
        check_mask(given, matrix)
    keep, dtype = Rule(plan.rule) if mask is None else mask, packed_dtype(plan)
    return BACKENDS[plan.backend].sparsify(matrix, dtype, keep, rows, columns, scale, new_mask)


def _matrix(tokens: Tensor) -> Tensor:
    if len(tokens.shape) == 2:
        return tokens
    return tokens.contiguous().view(math.prod(tokens.shape[:-1]), tokens.shape[-1])


def _oriented(plan: Plan, weight: Tensor) -> Tensor:
    return weight.t() if plan.transposed else weight
