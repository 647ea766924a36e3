"""The autograd functions of every 2:4 layer, and of a fused MLP."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.core import mlp, operators, passes, sharing
from lightning_sp24.core.accumulation import accumulated_gradient
from lightning_sp24.core.passes import NO_MASK, Maybe
from lightning_sp24.core.plan import Plan
from lightning_sp24.ops.usage import Usage
from lightning_sp24.tensor import Sparse24Tensor

NO_SECOND_DERIVATIVE = (
    "2:4 layers have no second derivative, so create_graph=True cannot pass through one. Leave the "
    "layers that a gradient penalty goes through dense, with `exclude`."
)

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
        (rows, _, mask, scale), new_mask = loan = borrow(plan, owner, weight)
        held = weight, bias, mask, new_mask, rows, scale
        if cast := plan.shares_input and sharing.take(plan, x, owner):
            operand, dense, dense_scale = cast
            y, *packed = passes.run(passes.forward_after_cast, plan, x, operand, dense_scale, *held)
        else:
            y, operand, dense, dense_scale, *packed = passes.run(
                passes.forward, plan, x.contiguous(), *held
            )
            if plan.shares_input:
                sharing.offer(plan, x, owner, (operand, dense, dense_scale))
        ctx.plan, ctx.owner = plan, owner
        ctx.save_for_backward(dense, dense_scale, *settle(plan, owner, x, weight, loan, packed))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        plan = ctx.plan
        if ctx.owner is None or not ops.is_eager(grad):
            return *operators.backward(plan, grad, *ctx.saved_tensors), None, None
        total = _total(plan, ctx.next_functions[1][0])
        grad_x, grad_weight, grad_bias = passes.run(
            passes.backward, plan, grad.contiguous(), None, *ctx.saved_tensors, total
        )
        ctx.owner.after_backward()
        return grad_x, grad_weight if total is None else None, grad_bias, None, None


class _Mlp(torch.autograd.Function):
    """`parameters` are the layers' weights, then their biases. Each pass is one C call."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, plan: mlp.MlpPlan, owners: Sequence[Owner], *parameters: Maybe
    ) -> Tensor:
        loans, held, biases = [], list[Maybe](), parameters[len(owners) :]
        for i, owner in enumerate(owners):
            (rows, _, mask, scale), new_mask = loan = borrow(plan.layers[i], owner, parameters[i])
            loans.append(loan)
            held += parameters[i], biases[i], mask, new_mask, rows, scale
        y, *results = passes.run(mlp.forward, plan, x.contiguous(), *held)
        saved, packed = results[: mlp.SAVED], results[mlp.SAVED :]
        for i, owner in enumerate(owners):
            own = packed[4 * i : 4 * i + 4]
            saved += settle(plan.layers[i], owner, x, parameters[i], loans[i], own)
        ctx.plan, ctx.owners = plan, owners
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        plan, saved = ctx.plan, ctx.saved_tensors
        if isinstance(grad, Sparse24Tensor):
            grad = grad.to_dense()
        if ctx.owners is None or not ops.is_eager(grad):
            grad_x, *grads = operators.mlp_backward(plan, grad, saved)
            return grad_x, None, None, *grads
        totals, held, nodes = [], list[Maybe](), ctx.next_functions
        for i, owner in enumerate(ctx.owners):
            totals.append(_total(plan.layers[i], nodes[1 + i][0]))
            held += *saved[mlp.SAVED + 3 * i : mlp.SAVED + 3 * i + 3], totals[i]
            owner.after_backward()
        grad_x, *grads = passes.run(
            mlp.backward, plan, grad.contiguous(), None, *saved[: mlp.SAVED], *held
        )
        for i, total in enumerate(totals):
            if total is not None:
                grads[i] = None
        return grad_x, None, None, *grads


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
        ctx.plan, ctx.owner = plan, None
        for_backward = kept_for_backward(plan, weight, rows, columns, mask, scale)
        ctx.save_for_backward(saved, dense_scale, *for_backward)
        return y


class _TracedMlp(_Mlp):
    """Likewise. `held` has a mask and a usage token for each layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: mlp.MlpPlan, held: Any, *parameters: Maybe) -> Tensor:
        operand, saved_x, x_scale = passes.cast_dense(plan.layers[0], x)
        y, *results = operators.mlp_multiply(plan, operand, x_scale, parameters, held)
        saved, packed = [saved_x, x_scale, *results[: mlp.INNER]], results[mlp.INNER :]
        for i, layer in enumerate(plan.layers):
            rows, columns, chosen, scale = packed[4 * i : 4 * i + 4]
            mask = chosen if held[i][0] is None else held[i][0]
            saved += kept_for_backward(layer, parameters[i], rows, columns, mask, scale)
        ctx.plan, ctx.owners = plan, None
        ctx.save_for_backward(*saved)
        return y


def borrow(plan: Plan, owner: Owner, weight: Tensor) -> tuple[Parts, Tensor | None]:
    return owner.lend(plan, weight) if plan.prunes else ((None, None, None, None), None)


def settle(
    plan: Plan, owner: Owner, x: Tensor, weight: Tensor, loan: Any, packed: Sequence[Maybe]
) -> tuple[Maybe, Maybe, Maybe]:
    """Tell the owner what a forward pass did with its `loan`, and give what backward needs."""
    if not plan.prunes:
        if plan.sparse_backward:
            owner.usage.record(plan.backend, x, NO_MASK)
        else:
            owner.usage.ran_dense_fp8 = True
        return kept_for_backward(plan, weight, *packed)
    (rows, columns, mask, scale), new_mask = loan
    if rows is None:
        rows, columns, chosen, scale = packed
        if mask is None:
            mask = chosen if new_mask is None else new_mask
        owner.take((rows, columns, mask, scale))
    owner.usage.record(plan.backend, x, mask)
    return kept_for_backward(plan, weight, rows, columns, mask, scale)


def kept_for_backward(plan: Plan, weight: Tensor, *packed: Maybe) -> tuple[Maybe, Maybe, Maybe]:
    """What is saved depends on the plan alone, as activation checkpointing requires."""
    rows, columns, mask, scale = packed
    sparse = None
    if (plan.weight_grad if plan.sparse_input else plan.input_grad) is not None:
        sparse = weight if plan.repacks else columns if plan.transposable else rows
    return sparse, scale, mask if plan.masks_gradient or plan.repacks else None


def _total(plan: Plan, node: Any) -> Tensor | None:
    """The gradient so far, if wgrad is about to add to it."""
    is_plain = not (plan.masks_gradient or plan.fp8 or plan.estimates or plan.sparse_input)
    total = accumulated_gradient(node) if is_plain and plan.weight_grad == torch.float32 else None
    if total is not None:
        torch.autograd.graph.increment_version(total)
    return total


eager_linear = super(torch.autograd.Function, _Linear).apply  # type: ignore[misc]
"""Without `Function.apply`'s Python, which serves only functorch."""
eager_mlp = super(torch.autograd.Function, _Mlp).apply  # type: ignore[misc]


def traced_linear(
    x: Tensor, weight: Tensor, bias: Maybe, plan: Plan, mask: Maybe, token: Tensor
) -> Tensor:
    rows = _as_rows(x)
    if not plan.sparse_input:  # cast in the graph, both ways, where it can be fused
        rows = rows.to(plan.dtype)
        plan = plan._replace(input_grad=None if plan.input_grad is None else plan.dtype)
    y = _TracedLinear.apply(rows, weight, bias, plan, (mask, token))
    return y if x.dim() == 2 else y.view(*x.shape[:-1], plan.out_features)


def traced_mlp(x: Tensor, plan: mlp.MlpPlan, held: Sequence[Any], *parameters: Maybe) -> Tensor:
    dtype = plan.layers[0].dtype
    plan = plan._replace(input_grad=None if plan.input_grad is None else dtype)
    y = _TracedMlp.apply(_as_rows(x).to(dtype), plan, tuple(held), *parameters)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)
