"""The autograd functions of stacked experts, and their operators for compiled graphs."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends.grouped import Routing
from lightning_sp24.core import experts, function, operators
from lightning_sp24.core.experts import INNER, ExpertsPlan
from lightning_sp24.core.function import NO_SECOND_DERIVATIVE, Owner
from lightning_sp24.core.passes import Maybe
from lightning_sp24.ops.registry import as_results, operator, spread
from lightning_sp24.ops.usage import Usage
from lightning_sp24.weights.stack import as_matrix

Held = tuple[Maybe, Maybe, Maybe]
"""A stack's mask, its usage token, and its packed rows if it has nothing else."""


class EagerExperts(torch.autograd.Function):
    """A stack that runs dense in 16 bits has None for its owner."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scores: Maybe,
        plan: ExpertsPlan,
        routing: Routing,
        owners: Sequence[Any],
        *stacks: Tensor,
    ) -> Tensor:
        loans = list(map(function.borrow, plan.layers, owners, stacks))
        matrices = [as_matrix(it, False) for it in stacks]
        held = [
            (matrix, mask, new_mask, rows, scale)
            for matrix, ((rows, _, mask, scale), new_mask) in zip(matrices, loans, strict=True)
        ]
        y, *results = experts.forward(plan, x, scores, routing, held)
        saved = results[:INNER]
        for i, (layer, owner) in enumerate(zip(plan.layers, owners, strict=True)):
            packed = results[INNER + 4 * i : INNER + 4 * i + 4]
            if owner is None:
                saved += function.kept_for_backward(layer, matrices[i], *packed)
            else:
                saved += function.settle(layer, owner, x, matrices[i], loans[i], packed)
        _save(ctx, plan, owners, x, scores, *routing, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        plan, saved = ctx.plan, list(ctx.saved_tensors)
        if ctx.owners is None or not ops.is_eager(grad):
            results = torch.ops.lightning_sp24.experts_backward(_as_text(plan), grad, saved)
            gradients = spread(results, [it is not None for it in _gradient_dtypes(plan)])
        else:
            ctx.maybe_clear_saved_tensors()
            for owner in filter(None, ctx.owners):
                owner.after_backward()
            gradients = experts.backward(plan, grad, saved)
        stacks = [
            None if it is None else it.unflatten(0, (layer.experts, -1))
            for it, layer in zip(gradients[2:], plan.layers, strict=True)
        ]
        return *gradients[:2], None, None, None, *(*stacks, None)[:2]


class TracedExperts(EagerExperts):
    """The same through registered operators. A stack that is absent, or only packed, is None."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        x: Tensor,
        scores: Maybe,
        plan: ExpertsPlan,
        routing: Routing,
        held: Sequence[Held],
        first: Maybe,
        second: Maybe,  # not `*stacks`: Dynamo counts parameters to tell whether one is `ctx`
    ) -> Tensor:
        stacks = (first, second)[: len(held)]
        matrices: list[Maybe] = [None if it is None else as_matrix(it, False) for it in stacks]
        tensors, present = [scores, *routing], [True, *plan.saves]
        for layer, matrix, own in zip(plan.layers, matrices, held, strict=True):
            tensors += matrix, *own
            present += operators.packed_fields(layer, own[0])
        results = torch.ops.lightning_sp24.experts_forward(_as_text(plan), x, tensors)
        y, *results = spread(results, present)
        saved = results[:INNER]
        for i, (mask, _, packed) in enumerate(held):
            rows, columns, chosen, scale = results[INNER + 4 * i : INNER + 4 * i + 4]
            parts = rows if packed is None else packed, columns, chosen if mask is None else mask
            saved += function.kept_for_backward(plan.layers[i], matrices[i], *parts, scale)
        _save(ctx, plan, None, x, scores, *routing, *saved)
        return y


def _save(
    ctx: Any, plan: ExpertsPlan, owners: Sequence[Owner] | None, x: Tensor, *others: Maybe
) -> None:
    ctx.plan, ctx.owners = plan, owners
    ctx.save_for_backward(None if plan.layers[0].weight_grad is None else x, *others)


def _as_text(plan: ExpertsPlan) -> str:
    own = f"{None if plan.activation is None else plan.activation.value} {plan.scores_grad}"
    return ", ".join([own, *[operators.plan_as_text(it) for it in plan.layers]])


@functools.cache
def _from_text(text: str) -> ExpertsPlan:
    own, *layers = text.split(", ")
    activation, scores_grad = map(operators.from_word, own.split())
    activation = None if activation is None else Activation(activation)
    return ExpertsPlan(tuple(map(operators.plan_from_text, layers)), activation, scores_grad)


def _gradient_dtypes(plan: ExpertsPlan) -> list[torch.dtype | None]:
    first = plan.layers[0]
    of_scores = torch.promote_types(first.dtype, torch.float32) if plan.scores_grad else None
    return [first.input_grad, of_scores, *[it.weight_grad for it in plan.layers]]


def _fake_forward(text: str, x: Tensor, tensors: list[Maybe]) -> list[Tensor]:
    plan, rows = _from_text(text), tensors[2].shape[0]
    first, down = plan.layers[0], plan.layers[-1]
    y = x.new_empty((x.shape[0], down.out_features))
    inner = (
        x.new_empty((rows, first.out_features), dtype=first.dtype),
        x.new_empty((), dtype=torch.float32),
        x.new_empty((rows, down.out_features), dtype=down.dtype),
    )
    results = [y, *itertools.compress(inner, plan.saves)]
    for layer, mask in zip(plan.layers, tensors[5::4], strict=True):
        results += operators.fake_packed(layer, y, mask)
    return results


@operator("experts_forward(str plan, Tensor x, Tensor?[] tensors) -> Tensor[]", _fake_forward)
def _forward(text: str, x: Tensor, tensors: list[Maybe]) -> list[Tensor]:
    """`tensors` are the scores and the routing, then each layer's matrix and `Held`."""
    plan, held = _from_text(text), []
    for i, layer in enumerate(plan.layers, 1):
        matrix, mask, token, rows = tensors[4 * i : 4 * i + 4]
        usage = Usage.of(token)
        held.append((matrix, operators.current_mask(layer, usage, matrix, mask), None, rows, None))
        operators.record_call(layer, usage, matrix, None)
    return as_results(experts.forward(plan, x, tensors[0], Routing(*tensors[1:4]), held))


def _fake_backward(text: str, grad: Tensor, saved: list[Maybe]) -> list[Tensor]:
    plan, places = _from_text(text), saved[4]
    shapes = [(grad.shape[0], plan.layers[0].in_features), places.shape]
    shapes += [it.matrix_shape[:: -1 if it.transposed else 1] for it in plan.layers]
    wanted = zip(shapes, _gradient_dtypes(plan), strict=True)
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]


@operator("experts_backward(str plan, Tensor grad, Tensor?[] saved) -> Tensor[]", _fake_backward)
def _backward(text: str, grad: Tensor, saved: list[Maybe]) -> list[Tensor]:
    return as_results(experts.backward(_from_text(text), grad, list(saved)))
