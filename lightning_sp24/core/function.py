"""The autograd function of every block: one for eager calls, and one for tracers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.base import FP8_BACKWARD, HEADROOM
from lightning_sp24.backends.grouped import Routing
from lightning_sp24.core import block, operators
from lightning_sp24.core.operands import Cast, required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import Flat, ForBackward, Inputs, Outputs
from lightning_sp24.internals import pytorch
from lightning_sp24.ops.usage import Usage
from lightning_sp24.tensor import Sparse24Tensor

NO_SECOND_DERIVATIVE = (
    "2:4 layers have no second derivative, so create_graph=True cannot pass through one. Leave the "
    "layers that a gradient penalty goes through dense, with `exclude`."
)

Call = tuple[Sequence[Usage | None], Sequence[Cast], Routing | None, list[Cast]]
"""Each layer's usage, the given casts, the routing, and a list for the casts to hand out."""


class _Eager(torch.autograd.Function):
    """A block outside any trace. `tensors` are the scores, the adapters and the parameters."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, call: Call, x: Tensor, *tensors: Tensor | None) -> Any:
        usages, casts, routing, kept = call
        inputs = x.contiguous(), *tensors, *Inputs.constants(casts, routing)
        results = operators.run_forward(plan, usages, inputs)
        if plan.kept_casts:
            results, kept[:] = Outputs.take_kept(plan, results)
        ctx.plan, ctx.usages = plan, usages
        if plan.adapted:  # activation checkpointing runs Python thrice for each saved tensor
            results, held = ForBackward.take_adapters(plan, results)
            ctx.held = list(map(Tensor.detach, held)), pytorch.versions(held)
        count = len(plan.last_layers)
        ctx.save_for_backward(*results[count:])
        return results[0] if count == 1 else tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Flat:
        plan, usages = ctx.plan, ctx.usages
        if torch.is_grad_enabled() or not all(map(ops.is_eager, upstream)):
            return _traced_backward(plan, [None] * len(usages), upstream, _saved(ctx))
        grads = list(map(in_memory, upstream))
        if not plan.routes:
            return None, None, *operators.run_backward(plan, usages, grads, None, _saved(ctx))
        # Experts save so much that the peak memory depends on freeing it on the way.
        saved = ForBackward.unflatten(plan, ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        return None, None, *operators.call_backward(plan, usages, grads, None, saved)


def in_memory(grad: Tensor) -> Tensor:
    """A gradient for a kernel. torch also has zeros without storage, and views that negate."""
    is_plain = grad.is_contiguous() and grad.data_ptr() and not grad.is_neg()
    return grad if is_plain else grad.new_empty(grad.shape).copy_(grad)


def _saved(ctx: Any) -> Flat:
    if not ctx.plan.adapted:
        return ctx.saved_tensors
    held, versions = ctx.held
    if pytorch.versions(held) != versions:
        raise RuntimeError(
            "A LoRA matrix was modified by an inplace operation between forward and backward. "
            "Take the optimizer's step after the last backward pass that needs it."
        )
    return *ctx.saved_tensors, *held


class _Traced(torch.autograd.Function):
    """A block in a trace. Casts, scales and sums of activations and gradients stay outside the
    operators, where a compiler can fuse them, and share them between layers that have one input.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, call: tuple[Flat, Flat], *tensors: Tensor | None) -> Any:
        tokens, constants = call
        if _casts_in_graph(plan):
            cast = block.cast_input(plan.layers[0], required(tensors[0]))
            constants = [*cast, *constants[len(cast) :]]
        y, *saved = operators.traced_forward(plan, tokens, (*tensors, *constants))
        ctx.plan = plan
        ctx.save_for_backward(*tokens, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Flat:
        count, saved = len(ctx.plan.layers), ctx.saved_tensors
        return _traced_backward(ctx.plan, saved[:count], [grad], saved[count:])


def _traced_backward(plan: Plan, tokens: Flat, grads: Sequence[Tensor], saved: Flat) -> Flat:
    if torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    grads = [grad.to_dense() if isinstance(grad, Sparse24Tensor) else grad for grad in grads]
    last, scale, grad_bias = plan.layers[-1], None, None
    matrix, forms = grads[-1].reshape(-1, last.out_features), last.gradient.wanted
    if last.gradient.narrowest.itemsize == 1:
        scale = None if plan.routes else ops.fp8_scale(matrix, FP8_BACKWARD, HEADROOM)
    elif last.bias_grad is not None and not (forms.top or forms.estimate):
        grad_bias = matrix.sum(0, dtype=last.bias_grad)
        plan = plan._replace(layers=(*plan.layers[:-1], last._replace(bias_grad=None)))
    *gradients, summed = operators.traced_backward(plan, tokens, grads, scale, saved)
    return None, None, *gradients, summed if grad_bias is None else grad_bias


eager = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]
"""`_Eager.apply` without the Python of `Function.apply`, which serves only functorch."""


def traced(plan: Plan, call: Call, x: Tensor, *tensors: Tensor | None) -> Tensor:
    usages, casts, routing, _ = call
    rows = x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)
    if _casts_in_graph(plan):  # both ways
        rows = rows.to(plan.layers[0].dtype)
        plan = plan._replace(input_grad=None if plan.input_grad is None else rows.dtype)
    tokens = [None if usage is None else usage.token for usage in usages]
    constants = Inputs.constants(casts, routing)
    y = _Traced.apply(plan, (tokens, constants), rows, *tensors)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _casts_in_graph(plan: Plan) -> bool:
    return not plan.routes and plan.layers[0].gemms.forward.sparse != "input"
