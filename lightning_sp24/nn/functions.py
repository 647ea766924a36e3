"""The layers' autograd functions. Each owns its three products and calls the operators directly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.base import Forms, Packed
from lightning_sp24.nn.accumulation import accumulated_gradient

_Gradients = tuple[Tensor | None, ...]

# Forward values need the precision of e4m3, and gradients the range of e5m2.
FP8_FORWARD = torch.float8_e4m3fn
FP8_BACKWARD = torch.float8_e5m2


class Call(NamedTuple):
    """How one call of a layer is to run."""

    backend: str
    dtype: torch.dtype
    masks_gradient: bool
    transposable: bool
    estimates: bool = False
    repacks: bool = False
    """Whether backward packs the weight again, so that no packed copy need be saved."""
    after_backward: Callable[[], None] | None = None


class WeightSparseLinear(torch.autograd.Function):
    """`x @ (M * weight).T + bias`, given the packed weight. `weight` only receives the gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packed: Packed, call: Call
    ) -> Tensor:
        assert packed.rows is not None
        ctx.save_for_backward(
            x if weight.requires_grad else None,
            _source_of_transpose(weight, packed, call) if x.requires_grad else None,
            packed.mask if call.masks_gradient or call.repacks else None,
        )
        _remember_layer(ctx, weight, bias, call)
        return ops.matmul(packed.rows, weight.shape[0], x, bias, False, call.backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        _refuse_second_derivative()
        x, storage, mask = ctx.saved_tensors
        call, (out_features, in_features) = ctx.call, ctx.weight_shape
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = grad_bias = None
        if needs_x and call.repacks:
            storage = _repack(storage, call.dtype, mask, call)
        if needs_x and call.transposable:
            grad_x = ops.matmul(storage, in_features, grad, None, False, call.backend)
        elif needs_x:
            grad_x = grad @ ops.unpack(storage, out_features, in_features, grad.dtype, call.backend)

        if needs_weight and call.estimates:
            forms = Forms(estimate=True, column_sums=needs_bias)
            _, _, estimate, grad_bias = ops.prepare(grad, grad.dtype, None, forms, call.backend)
            assert estimate is not None
            grad_weight = ops.matmul(
                estimate, out_features, x.t(), None, ctx.row_major, call.backend, ctx.product_dtype
            )
        elif needs_weight:
            grad_weight = _dense_weight_gradient(ctx, grad, x)
        return _finish_backward(ctx, grad, grad_x, grad_weight, grad_bias, mask)


class Fp8SparseLinear(torch.autograd.Function):
    """`WeightSparseLinear` with all three products in FP8, and the input saved in FP8."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packed: Packed, call: Call
    ) -> Tensor:
        assert packed.rows is not None
        assert packed.scale is not None
        x_scale = ops.fp8_scale(x, FP8_FORWARD)
        forms = Forms(cast=True, cast_t=ctx.needs_input_grad[1])
        x_cast, x_cast_t, _, _ = ops.prepare(x, FP8_FORWARD, x_scale, forms, call.backend)
        assert x_cast is not None
        ctx.save_for_backward(
            x_cast_t,
            x_scale,
            _source_of_transpose(weight, packed, call) if x.requires_grad else None,
            packed.scale,
            packed.mask if call.masks_gradient or call.repacks else None,
        )
        _remember_layer(ctx, weight, bias, call)
        operands = packed.rows, FP8_FORWARD, weight.shape[0], x_cast, (packed.scale, x_scale)
        return ops.scaled_matmul(*operands, bias, False, call.backend, call.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        _refuse_second_derivative()
        x_t, x_scale, storage, weight_scale, mask = ctx.saved_tensors
        call, (out_features, in_features) = ctx.call, ctx.weight_shape
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        forms = Forms(
            cast=needs_x and call.transposable,
            cast_t=needs_weight and not call.estimates,
            estimate=needs_weight and call.estimates,
            column_sums=needs_bias,
        )
        # An entry of the estimate is the sum of two magnitudes.
        scale = ops.fp8_scale(grad, FP8_BACKWARD, headroom=2)
        cast, cast_t, estimate, grad_bias = ops.prepare(
            grad, FP8_BACKWARD, scale, forms, call.backend
        )

        grad_x = grad_weight = None
        if needs_x and call.repacks:
            storage = _repack(storage, FP8_FORWARD, mask, call)
        if cast is not None:
            operands = storage, FP8_FORWARD, in_features, cast, (weight_scale, scale)
            grad_x = ops.scaled_matmul(*operands, None, False, call.backend, grad.dtype)
        elif needs_x:
            weight = ops.unpack(storage, out_features, in_features, FP8_FORWARD, call.backend)
            grad_x = grad @ (weight.float() * weight_scale).to(grad.dtype)

        if estimate is not None:
            operands = estimate, FP8_BACKWARD, out_features, x_t, (scale, x_scale)
            grad_weight = ops.scaled_matmul(
                *operands, None, ctx.row_major, call.backend, ctx.product_dtype
            )
        elif cast_t is not None:
            grad_weight = _dense_fp8_weight_gradient(ctx, (cast_t, scale), (x_t, x_scale))
        return _finish_backward(ctx, grad, grad_x, grad_weight, grad_bias, mask)


class ActivationSparseLinear(torch.autograd.Function):
    """`(M * x) @ weight.T + bias`, given the packed input. `x` only receives the gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packed: Packed, call: Call
    ) -> Tensor:
        assert packed.rows is not None
        cast_weight = weight.to(call.dtype)
        ctx.save_for_backward(
            cast_weight if x.requires_grad else None,
            _source_of_transpose(x, packed, call) if weight.requires_grad else None,
            packed.mask if call.masks_gradient else None,
        )
        _remember_layer(ctx, weight, bias, call)
        return ops.matmul(packed.rows, x.shape[0], cast_weight, bias, True, call.backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        _refuse_second_derivative()
        weight, storage, mask = ctx.saved_tensors
        backend, in_features = ctx.call.backend, ctx.weight_shape[1]
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight
            if mask is not None:
                grad_x = ops.apply_mask(grad_x, mask, backend)
        if ctx.needs_input_grad[1] and ctx.call.transposable:
            grad_weight = ops.matmul(
                storage, in_features, grad.t(), None, not ctx.row_major, backend, ctx.product_dtype
            )
        elif ctx.needs_input_grad[1]:
            x = ops.unpack(storage, grad.shape[0], in_features, grad.dtype, backend)
            grad_weight = _dense_weight_gradient(ctx, grad, x)
        return _finish_backward(ctx, grad, grad_x, grad_weight, None, None)


def _source_of_transpose(matrix: Tensor, packed: Packed, call: Call) -> Tensor | None:
    """What backward needs. A row-wise mask has no second orientation, and is unpacked there."""
    if call.repacks:
        return matrix
    return packed.columns if call.transposable else packed.rows


def _repack(weight: Tensor, dtype: torch.dtype, mask: Tensor, call: Call) -> Tensor | None:
    columns = call.transposable
    packed = ops.sparsify(weight, dtype, mask, call.backend, rows=not columns, columns=columns)
    return packed.columns if columns else packed.rows


def _remember_layer(ctx: Any, weight: Tensor, bias: Tensor | None, call: Call) -> None:
    # The weight's gradient is computed in its own layout and dtype, so autograd need not copy it.
    ctx.call = call
    ctx.weight_shape = tuple(weight.shape)
    ctx.row_major = weight.stride(1) == 1
    ctx.product_dtype = torch.float32 if weight.dtype == torch.float32 else call.dtype
    ctx.bias_dtype = None if bias is None else bias.dtype


def _dense_weight_gradient(ctx: Any, grad: Tensor, x: Tensor) -> Tensor | None:
    """None if the product has added it to the weight's `.grad`."""
    left, right = (grad.t(), x) if ctx.row_major else (x.t(), grad)
    widens = grad.is_cuda and grad.dtype != ctx.product_dtype
    result: dict[str, Any] = {"out_dtype": ctx.product_dtype} if widens else {}
    if ops.is_eager(grad) and ctx.row_major and not ctx.call.masks_gradient:
        total = accumulated_gradient(ctx.next_functions[1][0])
        if total is not None and total.dtype == torch.float32 == result.get("out_dtype", x.dtype):
            torch.addmm(total, left, right, out=total, **result)
            return None
    return torch.mm(left, right, **result)


def _dense_fp8_weight_gradient(
    ctx: Any, grad_t: tuple[Tensor, Tensor], x_t: tuple[Tensor, Tensor]
) -> Tensor:
    (left, left_scale), (right, right_scale) = (grad_t, x_t) if ctx.row_major else (x_t, grad_t)
    if ctx.call.backend == "native" and right.shape[0] % 16 == 0 and right.shape[1] > 0:
        return torch._scaled_mm(
            left, right.t(), left_scale, right_scale, out_dtype=ctx.product_dtype
        )
    scales = left_scale, right_scale
    return ops.scaled_matmul(
        left, left.dtype, left.shape[0], right, scales, None, True, "reference", ctx.product_dtype
    )


def _finish_backward(
    ctx: Any,
    grad: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    weight_mask: Tensor | None,
) -> _Gradients:
    if grad_weight is not None and not ctx.row_major:
        grad_weight = grad_weight.t()
    if grad_weight is not None and weight_mask is not None and ctx.call.masks_gradient:
        grad_weight = ops.apply_mask(grad_weight, weight_mask, ctx.call.backend)
    if grad_bias is None and ctx.needs_input_grad[2]:
        grad_bias = grad.sum(0, dtype=ctx.bias_dtype)
    if ctx.call.after_backward is not None:
        ctx.call.after_backward()
    return grad_x, grad_weight, grad_bias, None, None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "2:4 layers have no second derivative, so create_graph=True cannot pass through one. "
            "Leave the layers that a gradient penalty goes through dense, with `exclude`."
        )
