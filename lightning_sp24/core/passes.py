"""A layer's forward and backward pass: forward, dgrad and wgrad, each one GEMM of two operands.

This one definition serves every setting and backend. On our kernels it is recorded, and replayed.
With `ends`, the weight is a stack of experts, and those say where each one's tokens end.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends import BACKENDS, program
from lightning_sp24.backends.base import (
    FP8_BACKWARD,
    FP8_FORWARD,
    GRADIENT_HEADROOM,
    Forms,
    Operand,
    Packed,
    Prepared,
    Result,
    Wanted,
    WithAmax,
)
from lightning_sp24.backends.grouped import GROUPED
from lightning_sp24.core.plan import Plan
from lightning_sp24.ops.masking import check_mask
from lightning_sp24.rules import Rule

Maybe = Any
"""A tensor where the plan calls for one, and None otherwise."""
NO_MASK: Maybe = None


def run(function: Callable[..., Any], plan: Any, *tensors: Maybe) -> Any:
    """A layer's pass or an MLP's. The first tensor is the one that holds the tokens."""
    if plan.replays and tensors[0].numel():
        return program.replay(function, plan, *tensors)
    first, *others = function(plan, *tensors)
    return None if first is None else first.detach(), *others  # a view could not be written to


def forward(plan: Plan, x: Tensor, weight: Tensor, bias: Maybe, *held: Maybe) -> tuple[Maybe, ...]:
    """The output, what `cast_dense` gave, then what `multiply` packed. Of the dense operand for
    forward, only one that the plan shares is given.
    """
    dense, sparse = (weight, x) if plan.sparse_input else (x, weight)
    operand, saved, scale = cast_dense(plan, dense)
    y, *packed = forward_after_cast(plan, x, operand, scale, sparse, bias, *held)
    return y, operand if plan.shares_input else None, saved, scale, *packed


def forward_after_cast(plan: Plan, x: Tensor, *arguments: Maybe) -> tuple[Maybe, ...]:
    """`multiply`, with the output in the shape of `x`."""
    y, *packed = multiply(plan, *arguments)
    return y.view(*x.shape[:-1], plan.out_features), *packed


def cast_dense(plan: Plan, dense: Tensor) -> tuple[Tensor, Maybe, Maybe]:
    """The dense operand for forward, the same for backward, and their scale."""
    dense = dense.to(plan.dtype)
    is_saved = (plan.input_grad if plan.sparse_input else plan.weight_grad) is not None
    if not plan.fp8:
        return dense, dense if is_saved else None, None
    result: Any = prepare_input(plan, as_matrix(dense), Forms(cast=True, cast_t=is_saved))
    return result.prepared.cast, result.prepared.cast_t, result.scale


def prepare_input(plan: Plan, matrix: Tensor, forms: Forms) -> Result:
    """Only FP8 has `forms`."""
    if not plan.fp8:
        return Result(matrix, Prepared(None, None, None, None), None)
    scale = ops.fp8_scale(matrix, FP8_FORWARD, 1, plan.backend)
    return Result(matrix, ops.prepare(matrix, FP8_FORWARD, scale, forms, plan.backend), scale)


def multiply(plan: Plan, *arguments: Maybe) -> tuple[Maybe, ...]:
    """The output as a matrix, then what `multiply_bounded` packed."""
    y, *packed = multiply_bounded(plan, False, *arguments)
    return y.values, *packed


def multiply_bounded(
    plan: Plan,
    finds_amax: bool,
    dense: Tensor,
    dense_scale: Maybe,
    sparse: Tensor,
    bias: Maybe,
    mask: Maybe,
    new_mask: Maybe = None,
    rows: Maybe = None,
    scale: Maybe = None,
    ends: Maybe = None,
) -> tuple[Maybe, ...]:
    """The `WithAmax` output, then the fields of a `Packed`, of which only new ones are not None.

    Unless its `rows` are given, `sparse` is packed: under `mask`, or else by the plan's rule.
    """
    matrix = as_matrix(sparse) if plan.sparse_input else _oriented(plan, sparse)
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

    if plan.sparse_input:
        x = _sparse_operand(plan, rows, scale, matrix.shape[0])
        weight = Operand(_oriented(plan, dense))
    else:
        x = Operand(as_matrix(dense), dense_scale)
        weight = _sparse_operand(plan, rows, scale, plan.matrix_shape[0])
    if ends is not None:
        shape, grouped = (plan.out_features, plan.in_features), GROUPED[plan.backend]
        return grouped.by_stack(x, weight, ends, shape, plan.dtype, finds_amax), *gives
    return _gemm(plan, x, weight, plan.dtype, bias, finds_amax=finds_amax), *gives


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
    ends: Maybe = None,
) -> tuple[Maybe, Maybe, Maybe]:
    """The gradients of the input, the weight and the bias. The weight's is added to `total`."""
    prepared = prepare_gradient(plan, as_matrix(grad), grad_scale)
    grad_x = None
    if plan.input_grad is not None:
        grad_x = dgrad(plan, prepared, dense, sparse, sparse_scale, mask, ends=ends).values
        grad_x = grad_x.to(plan.input_grad).view(*grad.shape[:-1], plan.in_features)
    saved = dense, dense_scale, sparse, mask
    return grad_x, *parameter_gradients(plan, prepared, *saved, total, ends)


def gradient_forms(plan: Plan) -> Wanted:
    """What dgrad, wgrad and the bias need of the output's gradient."""
    for_input, for_weight = plan.input_grad is not None, plan.weight_grad is not None
    forms = Forms(
        cast=for_input and plan.fp8 and plan.transposable,
        cast_t=for_weight and plan.fp8 and not plan.estimates,
        estimate=for_weight and plan.estimates,
        column_sums=plan.bias_grad is not None,
    )
    return Wanted(
        (for_input and not forms.cast) or (for_weight and not (plan.fp8 or plan.estimates)), forms
    )


def prepare_gradient(plan: Plan, grad: Tensor, scale: Maybe) -> Result:
    backend, forms = BACKENDS[plan.backend], gradient_forms(plan).forms
    if not (plan.fp8 or forms.estimate):
        sums = backend.column_sums(grad) if forms.column_sums else None
        return Result(grad, Prepared(None, None, None, sums), None)
    if plan.fp8 and scale is None:
        scale = backend.fp8_scale(grad, FP8_BACKWARD, GRADIENT_HEADROOM)
    return Result(grad, backend.prepare(grad, _gradient_dtype(plan), scale, forms), scale)


def dgrad(
    plan: Plan,
    grad: Result,
    dense: Maybe,
    sparse: Maybe,
    sparse_scale: Maybe,
    mask: Maybe,
    finds_amax: bool = False,
    ends: Maybe = None,
) -> WithAmax:
    plain: Maybe = grad.plain
    g = Operand(plain) if (cast := grad.prepared.cast) is None else Operand(cast, grad.scale)
    if plan.sparse_input:
        weight_t = Operand(_oriented(plan, dense).t())
    else:
        weight_t = _sparse_transpose(plan, sparse, sparse_scale, mask, plan.matrix_shape[0])
    if ends is not None:
        shape = plan.in_features, plan.out_features
        return GROUPED[plan.backend].by_stack(g, weight_t, ends, shape, plan.dtype, finds_amax)
    result = _gemm(plan, g, weight_t, plan.dtype, finds_amax=finds_amax)
    if plan.masks_gradient and plan.sparse_input:
        BACKENDS[plan.backend].apply_mask(result.values, mask, 1.0, 0.0, result.values)
    return result


def parameter_gradients(
    plan: Plan,
    grad: Result,
    dense: Maybe,
    dense_scale: Maybe,
    sparse: Maybe,
    mask: Maybe,
    total: Maybe,
    ends: Maybe = None,
) -> tuple[Maybe, Maybe]:
    """wgrad, which is added to `total`, and the bias's gradient."""
    plain: Maybe = grad.plain
    _, cast_t, estimate, sums = grad.prepared
    grad_bias = None if sums is None else sums.to(plan.bias_grad)
    if plan.weight_grad is None:
        return None, grad_bias
    if estimate is not None:
        g_t = Operand(estimate, grad.scale, plan.out_features, _gradient_dtype(plan))
    else:
        g_t = Operand(plain.t()) if cast_t is None else Operand(cast_t, grad.scale)
    if plan.sparse_input:
        x_t = _sparse_transpose(plan, sparse, None, mask, plain.shape[0])
    else:
        x_t = Operand(dense, dense_scale) if plan.fp8 else Operand(as_matrix(dense).t())
    # In the weight's own layout, so that autograd need not copy it.
    if ends is None:
        left, right = (x_t, g_t) if plan.transposed else (g_t, x_t)
        grad_weight = _gemm(plan, left, right, plan.weight_grad, total=total).values
    else:
        grad_weight = GROUPED[plan.backend].sums(g_t, x_t, ends, plan.transposed, plan.weight_grad)
    if plan.masks_gradient and not plan.sparse_input:
        oriented = _oriented(plan, grad_weight)
        BACKENDS[plan.backend].apply_mask(oriented, mask, 1.0, 0.0, oriented)
    return grad_weight, grad_bias


def packed_dtype(plan: Plan) -> torch.dtype:
    return FP8_FORWARD if plan.fp8 else plan.dtype


def _gemm(
    plan: Plan,
    left: Operand,
    right: Operand,
    out_dtype: torch.dtype,
    bias: Maybe = None,
    total: Maybe = None,
    finds_amax: bool = False,
) -> WithAmax:
    """`left @ right.T + bias`. Only a dense one can be added to a `total`."""
    backend, sparse_first = BACKENDS[plan.backend], left.packed_rows is not None
    sparse, dense = (left, right) if sparse_first else (right, left)
    if (rows := sparse.packed_rows) is None:
        scales = None if left.scale is None else (left.scale, right.scale)
        result = backend.dense_matmul(left.data, right.data, scales, bias, out_dtype, total)
        return WithAmax(result, backend.amax(result) if finds_amax else None)
    if sparse.scale is None:
        return WithAmax(
            backend.matmul(sparse.data, rows, dense.data, bias, sparse_first, out_dtype), None
        )
    amax = sparse.scale.new_empty(()) if finds_amax else None
    operands = sparse.data, sparse.packed_dtype, rows, dense.data, (sparse.scale, dense.scale)
    result = backend.scaled_matmul(*operands, bias, sparse_first, out_dtype, True, amax)
    return WithAmax(result, amax)


def _gradient_dtype(plan: Plan) -> torch.dtype:
    return FP8_BACKWARD if plan.fp8 else plan.dtype


def _sparse_operand(plan: Plan, storage: Tensor, scale: Maybe, rows: int) -> Operand:
    return Operand(storage, scale, rows if plan.prunes else None, packed_dtype(plan))


def _sparse_transpose(plan: Plan, saved: Tensor, scale: Maybe, mask: Maybe, rows: int) -> Operand:
    """`saved` is the packed transpose, the packed rows of a row-wise mask, or the weight itself."""
    backend, dtype, columns = BACKENDS[plan.backend], packed_dtype(plan), plan.transposable
    storage: Maybe = saved
    cols = plan.matrix_shape[1]
    if plan.prunes_in_dgrad:  # no other GEMM shares this mask, so it need not be transposable
        transpose = _oriented(plan, saved).t()
        storage = backend.sparsify(transpose, dtype, Rule.ROWWISE_ABS, True, False, scale).rows
        return Operand(storage, scale, cols, dtype)
    if plan.repacks:
        storage = _pack(plan, _oriented(plan, saved), mask, None, scale, not columns, columns)[
            columns
        ]
    if columns:
        return _sparse_operand(plan, storage, scale, cols)
    if plan.prunes and plan.backend != "dense":
        storage = backend.unpack(storage, rows, cols, dtype)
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
    if not (plan.prunes or plan.fp8):
        return Packed(matrix.to(plan.dtype), None, NO_MASK)
    if not plan.prunes:
        cast: Any = BACKENDS[plan.backend].prepare(matrix, FP8_FORWARD, scale, Forms(rows, columns))
        return Packed(cast.cast, cast.cast_t, NO_MASK, scale)
    if (given := new_mask if mask is None else mask) is not None:
        check_mask(given, matrix)
    keep, dtype = Rule(plan.rule) if mask is None else mask, packed_dtype(plan)
    return BACKENDS[plan.backend].sparsify(matrix, dtype, keep, rows, columns, scale, new_mask)


def as_matrix(tokens: Tensor) -> Tensor:
    if len(tokens.shape) == 2:
        return tokens
    return tokens.contiguous().view(math.prod(tokens.shape[:-1]), tokens.shape[-1])


def _oriented(plan: Plan, weight: Tensor) -> Tensor:
    return weight.t() if plan.transposed else weight
