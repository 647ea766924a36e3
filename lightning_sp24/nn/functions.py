"""The layers' autograd functions. Each owns its three products and calls the operators directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.base import Packed

_Gradients = tuple[Tensor | None, ...]


class WeightSparseLinear(torch.autograd.Function):
    """`x @ (M * weight).T + bias`, given the packed weight. `weight` only receives the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        packed: Packed,
        backend: str,
        mask_gradient: bool,
        after_backward: Callable[[], None] | None,
    ) -> Tensor:
        assert packed.rows is not None
        ctx.transposable = packed.columns is not None
        for_input_grad = packed.rows if packed.columns is None else packed.columns
        ctx.save_for_backward(
            x if weight.requires_grad else None,
            for_input_grad if x.requires_grad else None,
            packed.mask if mask_gradient else None,
        )
        _remember_layer(ctx, weight, bias, backend)
        ctx.after_backward = after_backward
        return ops.matmul(packed.rows, weight.shape[0], x, bias, False, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        _refuse_second_derivative()
        x, storage, mask = ctx.saved_tensors
        out_features, in_features = ctx.weight_shape
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0] and ctx.transposable:
            grad_x = ops.matmul(storage, in_features, grad, None, False, ctx.backend)
        elif ctx.needs_input_grad[0]:
            grad_x = grad @ ops.unpack(storage, out_features, in_features, grad.dtype, ctx.backend)
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient(ctx, grad, x)
            if mask is not None:
                grad_weight = ops.apply_mask(grad_weight, mask, ctx.backend)
        if ctx.after_backward is not None:
            ctx.after_backward()
        return grad_x, grad_weight, _bias_gradient(ctx, grad), None, None, None, None


class ActivationSparseLinear(torch.autograd.Function):
    """`(M * x) @ weight.T + bias`, given the packed input. `x` only receives the gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        packed: Packed,
        backend: str,
        mask_gradient: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        assert packed.rows is not None
        cast_weight = weight.to(dtype)
        ctx.transposable = packed.columns is not None
        for_weight_grad = packed.rows if packed.columns is None else packed.columns
        ctx.save_for_backward(
            cast_weight if x.requires_grad else None,
            for_weight_grad if weight.requires_grad else None,
            packed.mask if mask_gradient else None,
        )
        _remember_layer(ctx, weight, bias, backend)
        return ops.matmul(packed.rows, x.shape[0], cast_weight, bias, True, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        _refuse_second_derivative()
        weight, storage, mask = ctx.saved_tensors
        in_features = ctx.weight_shape[1]
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ weight
            if mask is not None:
                grad_x = ops.apply_mask(grad_x, mask, ctx.backend)
        if ctx.needs_input_grad[1] and ctx.transposable:
            grad_weight = ops.matmul(storage, in_features, grad.t(), None, False, ctx.backend)
        elif ctx.needs_input_grad[1]:
            x = ops.unpack(storage, grad.shape[0], in_features, grad.dtype, ctx.backend)
            grad_weight = _weight_gradient(ctx, grad, x)
        return grad_x, grad_weight, _bias_gradient(ctx, grad), None, None, None, None


def _remember_layer(ctx: Any, weight: Tensor, bias: Tensor | None, backend: str) -> None:
    ctx.backend = backend
    ctx.weight_shape = tuple(weight.shape)
    ctx.weight_dtype = weight.dtype
    ctx.weight_is_row_major = weight.stride(1) == 1
    ctx.bias_dtype = None if bias is None else bias.dtype


def _weight_gradient(ctx: Any, grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x` in the weight's own layout and dtype, so that autograd need not copy it."""
    left, right = (grad.t(), x) if ctx.weight_is_row_major else (x.t(), grad)
    if grad.is_cuda and grad.dtype.itemsize == 2 and ctx.weight_dtype == torch.float32:
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        product = torch.mm(left, right).to(ctx.weight_dtype)
    return product if ctx.weight_is_row_major else product.t()


def _bias_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    return grad.sum(0, dtype=ctx.bias_dtype) if ctx.needs_input_grad[2] else None


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "2:4 layers have no second derivative, so create_graph=True cannot pass through one. "
            "Leave the layers that a gradient penalty goes through dense, with `exclude`."
        )
