"""The autograd function of every 2:4 layer."""

from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.autograd import operators, passes
from lightning_sp24.autograd.accumulation import accumulated_gradient
from lightning_sp24.autograd.passes import Maybe
from lightning_sp24.autograd.plan import Plan
from lightning_sp24.ops.usage import Usage

Parts = tuple[Maybe, Maybe, Maybe, Maybe]
"""The fields of a `Packed`."""


class Owner(Protocol):
    """Whoever holds a layer's mask and packed weight between calls."""

    usage: Usage

    def lend(self, plan: Plan, weight: Tensor) -> tuple[Parts, Tensor | None]:
        """What it has that fits this call, and where a newly chosen mask is to be written."""

    def take(self, parts: Parts) -> None:
        """The call that it lent to has packed the weight."""

    def after_backward(self) -> None:
        """A backward pass is done with what it was lent."""


class _Linear(torch.autograd.Function):
    """`x @ weight.T + bias`, with one of the two pruned. Each pass is one C call."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, plan: Plan, owner: Owner
    ) -> Tensor:
        (rows, columns, mask, scale), new_mask = owner.lend(plan, weight)
        y, dense, dense_scale, *packed = passes.run(
            passes.forward, plan, x.contiguous(), weight, bias, mask, new_mask, rows, scale
        )
        if rows is None:
            rows, columns, chosen, scale = packed
            if mask is None:
                mask = chosen if new_mask is None else new_mask
            owner.take((rows, columns, mask, scale))
        owner.usage.record(plan.backend, x, mask)
        ctx.owner = owner
        _save(ctx, plan, weight, dense, dense_scale, rows, columns, mask, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "2:4 layers have no second derivative, so create_graph=True cannot pass through "
                "one. Leave the layers that a gradient penalty goes through dense, with `exclude`."
            )
        plan, total = ctx.plan, None
        if ctx.owner is None or not ops.is_eager(grad):
            return *operators.backward(plan, grad, *ctx.saved_tensors), None, None
        if plan.weight_grad == torch.float32 and not (
            plan.masks_gradient or plan.fp8 or plan.estimates or plan.sparse_input
        ):
            total = accumulated_gradient(ctx.next_functions[1][0])
        grad_x, grad_weight, grad_bias = passes.run(
            passes.backward, plan, grad.contiguous(), None, *ctx.saved_tensors, total
        )
        ctx.owner.after_backward()
        if total is not None:
            torch.autograd.graph.increment_version(total)
        return grad_x, grad_weight if total is None else None, grad_bias, None, None


class _TracedLinear(_Linear):
    """The same through registered operators, on a matrix. `held` is a mask and a usage token."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Maybe, plan: Plan, held: Any) -> Tensor:
        dense, sparse = (weight, x) if plan.sparse_input else (x, weight)
        operand, saved, dense_scale = passes.cast_dense(plan, dense)
        y, rows, columns, chosen, scale = operators.multiply(
            plan, operand, dense_scale, sparse, bias, *held
        )
        mask = chosen if held[0] is None else held[0]
        ctx.owner = None
        _save(ctx, plan, weight, saved, dense_scale, rows, columns, mask, scale)
        return y


def _save(
    ctx: Any, plan: Plan, weight: Tensor, dense: Maybe, dense_scale: Maybe, *packed: Maybe
) -> None:
    """What is saved depends on the plan alone, as activation checkpointing requires."""
    rows, columns, mask, scale = packed
    sparse = None
    if (plan.weight_grad if plan.sparse_input else plan.input_grad) is not None:
        sparse = weight if plan.repacks else columns if plan.transposable else rows
    needs_mask = plan.masks_gradient or plan.repacks
    ctx.plan = plan
    ctx.save_for_backward(dense, dense_scale, sparse, scale, mask if needs_mask else None)


eager_linear = super(torch.autograd.Function, _Linear).apply  # type: ignore[misc]
"""Without `Function.apply`'s Python, which serves only functorch."""


def traced_linear(
    x: Tensor, weight: Tensor, bias: Maybe, plan: Plan, mask: Maybe, token: Tensor
) -> Tensor:
    rows = x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)
    if not plan.sparse_input:  # cast in the graph, both ways, where it can be fused
        rows = rows.to(plan.dtype)
        plan = plan._replace(input_grad=None if plan.input_grad is None else plan.dtype)
    y = _TracedLinear.apply(rows, weight, bias, plan, (mask, token))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], plan.out_features)
