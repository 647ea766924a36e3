"""The grouped GEMMs of stacked experts, as an autograd function over two registered operators.

The plan is that of one expert. The reference backend runs a layer's own passes for each, and the
dense backend one grouped GEMM on the masked stack. Backward masks again, and so saves no weight.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import backends, masks, ops
from lightning_sp24.autograd import passes
from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.autograd.function import NO_SECOND_DERIVATIVE
from lightning_sp24.autograd.operators import plan_as_text, plan_from_text
from lightning_sp24.autograd.passes import Maybe
from lightning_sp24.autograd.plan import Plan, make_plan
from lightning_sp24.backends.base import FP8_FORWARD
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.ops.registry import operator, spread
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import Rule
from lightning_sp24.weights.stack import as_matrix, by_expert

_GROUPED_MM_ALIGNMENT = 16
"""In bytes, of a row."""


def plan_for(config: LayerConfig, rows: Tensor, stack: Tensor) -> Plan:
    plan = make_plan(
        config._replace(backend="reference", repacks=True),
        (rows.shape, rows.dtype, rows.device, rows.requires_grad),
        (stack.shape[1:], stack.dtype, stack.device, stack.requires_grad),
        None,
        autocast_on(stack.device),
        torch.is_grad_enabled(),
        caches=False,
        training=False,
    )
    size = plan.dtype.itemsize
    is_aligned = not any(side * size % _GROUPED_MM_ALIGNMENT for side in stack.shape[1:])
    backend = backends.for_experts(config.backend, stack.device, is_aligned and size <= 4)
    return plan._replace(backend=backend, input_grad=plan.dtype if plan.input_grad else None)


def linear(
    plan: Plan, rows: Tensor, stack: Tensor, ends: Tensor, mask: Maybe, token: Maybe
) -> Tensor:
    """Each expert's rows times its matrix. Without a `mask`, a plan that prunes chooses one."""
    return _GroupedLinear.apply(rows.to(plan.dtype), stack, ends, plan, (mask, token))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, stack: Tensor, ends: Tensor, plan: Plan, held: Any
    ) -> Tensor:
        results = torch.ops.lightning_sp24.grouped_forward(
            plan_as_text(plan), rows, stack, ends, *held
        )
        y, mask = spread(results, [True, plan.prunes])
        ctx.plan = plan
        ctx.save_for_backward(rows if plan.weight_grad else None, stack, ends, mask)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        plan = ctx.plan
        results = torch.ops.lightning_sp24.grouped_backward(
            plan_as_text(plan), grad, *ctx.saved_tensors
        )
        wanted = [plan.input_grad is not None, plan.weight_grad is not None]
        return *spread(results, wanted), None, None, None


def _empty_outputs(text: str, rows: Tensor, stack: Tensor, *_: Maybe) -> list[Tensor]:
    plan = plan_from_text(text)
    y = rows.new_empty((rows.shape[0], plan.out_features))
    if not plan.prunes:
        return [y]
    shape = masks.compact_shape(*as_matrix(stack, plan.transposed).shape)
    return [y, rows.new_empty(shape, dtype=torch.int16)]


def _empty_gradients(text: str, grad: Tensor, _: Maybe, stack: Tensor, *__: Maybe) -> list[Tensor]:
    plan = plan_from_text(text)
    wanted = ((grad.shape[0], plan.in_features), plan.input_grad), (stack.shape, plan.weight_grad)
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in wanted if dtype is not None]


@operator(
    "grouped_forward(str plan, Tensor rows, Tensor stack, Tensor ends, Tensor? mask, "
    "Tensor? token) -> Tensor[]",
    _empty_outputs,
)
def _forward(
    text: str, rows: Tensor, stack: Tensor, ends: Tensor, mask: Maybe, token: Maybe
) -> list[Tensor]:
    """The output, and the mask that backward is to use."""
    plan, usage = plan_from_text(text), Usage.of(token)
    if plan.prunes and (mask is None or (usage and usage.is_concealed)):
        matrix = as_matrix(stack, plan.transposed)
        mask = ops.select_mask(matrix, Rule(plan.rule), plan.backend).contiguous()
    else:
        mask = mask.clone() if plan.prunes else None
    if usage and (plan.prunes or plan.sparse_backward):
        usage.record(plan.backend, rows, mask)

    if plan.backend == "dense":
        y = F.grouped_mm(rows.contiguous(), _masked(plan, stack, mask).mT, offs=ends)
    else:
        y = rows.new_zeros((len(rows), plan.out_features))
        for span, weight, kept, _ in _experts_with_rows(plan, stack, ends, mask):
            y[span] = passes.forward(plan, rows[span], weight, None, kept)[0]
    return [y, mask] if plan.prunes else [y]


@operator(
    "grouped_backward(str plan, Tensor grad, Tensor? rows, Tensor stack, Tensor ends, "
    "Tensor? mask) -> Tensor[]",
    _empty_gradients,
)
def _backward(
    text: str, grad: Tensor, rows: Maybe, stack: Tensor, ends: Tensor, mask: Maybe
) -> list[Tensor]:
    plan = plan_from_text(text)
    if plan.backend == "dense":
        return _dense_backward(plan, grad.contiguous(), rows, stack, ends, mask)
    results = [it.zero_() for it in _empty_gradients(text, grad, rows, stack)]
    for span, weight, kept, index in _experts_with_rows(plan, stack, ends, mask):
        _, x, x_scale = (None,) * 3 if rows is None else passes.cast_dense(plan, rows[span])
        scale = ops.fp8_scale(weight, FP8_FORWARD, 1, plan.backend) if plan.fp8 else None
        dgrad, wgrad, _ = passes.backward(plan, grad[span], None, x, x_scale, weight, scale, kept)
        if dgrad is not None:
            results[0][span] = dgrad
        if wgrad is not None:
            results[-1][index] = wgrad
    return results


def _dense_backward(
    plan: Plan, grad: Tensor, rows: Maybe, stack: Tensor, ends: Tensor, mask: Maybe
) -> list[Tensor]:
    results = []
    if plan.input_grad is not None:
        results.append(F.grouped_mm(grad, _masked(plan, stack, mask), offs=ends))
    if plan.weight_grad is not None:
        left, right = (rows.contiguous(), grad) if plan.transposed else (grad, rows.contiguous())
        results.append(F.grouped_mm(left.t(), right, offs=ends).to(plan.weight_grad))
        if plan.masks_gradient:
            ops.apply_mask_(as_matrix(results[-1], plan.transposed), mask, plan.backend)
    return results


def _masked(plan: Plan, stack: Tensor, mask: Maybe) -> Tensor:
    """[experts, out, in], in the dtype of the GEMM."""
    cast = stack.to(plan.dtype, copy=mask is not None)
    if mask is not None:
        ops.apply_mask_(as_matrix(cast, plan.transposed), mask, plan.backend)
    return cast.mT if plan.transposed else cast


def _experts_with_rows(
    plan: Plan, stack: Tensor, ends: Tensor, mask: Maybe
) -> Iterator[tuple[slice, Tensor, Maybe, int]]:
    """Each one's rows, weight as it is stored, mask and index."""
    kept = [None] * len(stack) if mask is None else by_expert(mask, len(stack), plan.transposed)
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if end > start:
            yield slice(start, end), stack[index], kept[index], index
