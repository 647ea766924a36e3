"""Measuring how much of an operand's squared norm 2:4 keeps, on a sample of a call's tokens.

It runs only in the calls that a run asks it for, and changes no result.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Forms
from lightning_sp24.core.operands import required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import ForBackward
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import Rule

_SAMPLED_TILES = 128  # of four tokens each, which a transposable rule prunes together
_PLAIN = Forms(plain=True)

Watcher = Callable[[Tensor], None]


def of_input(plan: Plan, usage: Usage, x: Tensor, saved: ForBackward) -> None:
    """Measure the last layer's input, if it is pruned, or if a ReLU may have left it sparse."""
    forward = plan.layers[-1].gemms.forward
    rule = forward.method if forward.sparse == "input" else None
    if plan.activation is None:
        if isinstance(rule, Rule):
            usage.energy = _by_token(plan, _sample(torch.atleast_2d(x).flatten(0, -2), saved), rule)
    elif saved.inner and (rule or plan.activation.makes_zeros):
        (hidden,) = _activate(plan, saved, None)
        usage.energy = _by_token(plan, hidden, Rule.ROWWISE_ABS)


def of_gradients(
    plan: Plan, usages: Sequence[Usage | None], grads: Sequence[Tensor], saved: ForBackward
) -> Watcher | None:
    """Measure the first layers' output gradients. In an MLP they do not exist yet, so this gives
    a function that has to be shown the gradient of the hidden values.
    """

    def record(gradients: Sequence[Tensor]) -> None:
        for usage, gradient in zip(usages, gradients, strict=False):
            required(usage).energy = _by_token(plan, gradient, Rule.ROWWISE_ABS)

    if plan.activation is not None:
        return lambda grad_hidden: record(_activate(plan, saved, _sample(grad_hidden, saved))[1:])
    record([_sample(torch.atleast_2d(grad).flatten(0, -2), saved) for grad in grads])
    return None


def _activate(plan: Plan, saved: ForBackward, grad: Tensor | None) -> list[Tensor]:
    source, *factor = (_sample(matrix, saved) for matrix in saved.inner)
    how = plan.activating._replace(is_fp8=False)
    results = BACKENDS["reference"].activate(
        how, source, factor[0] if factor else None, _PLAIN, grad, _PLAIN
    )
    return [required(result.plain) for result in results]


def _sample(matrix: Tensor, saved: ForBackward) -> Tensor:
    """Rows from all over the batch. Those that no expert has hold anything, and become zero."""
    rows = torch.arange(len(matrix), device=matrix.device)
    if (tiles := len(matrix) // 4) > _SAMPLED_TILES:
        # An odd stride, so that it does not meet the same position in every sequence.
        rows = rows[: 4 * tiles].view(-1, 4)[:: -(-tiles // _SAMPLED_TILES) | 1].flatten()
    if saved.routing is None:
        return matrix[rows]
    return matrix[rows].where(saved.routing.choices[rows].unsqueeze(1) >= 0, 0)


def _by_token(plan: Plan, matrix: Tensor, rule: Rule) -> Tensor:
    """For each row, the squared norm of what the rule keeps, and of the whole."""
    mask = ops.select_mask(matrix, rule, plan.layers[0].backend)
    squares = matrix.float().square()
    return torch.stack(((squares * masks.expand(mask, *matrix.shape)).sum(1), squares.sum(1)), 1)
