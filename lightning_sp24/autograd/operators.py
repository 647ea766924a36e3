"""The passes as registered operators, for compiled graphs and other tracers.

A graph holds its plan as text. The casts and scales of activations and gradients stay outside the
operators, where a compiler can fuse them, and share them between layers that have one input.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.autograd import passes
from lightning_sp24.autograd.passes import Maybe
from lightning_sp24.autograd.plan import Plan
from lightning_sp24.backends import BACKENDS
from lightning_sp24.ops.registry import as_results, operator, spread
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import Rule


def multiply(
    plan: Plan, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Maybe]:
    """`passes.multiply`."""
    tensors = dense, scale, sparse, bias, mask, token
    results = torch.ops.lightning_sp24.linear_forward(_as_text(plan), *tensors)
    gives_mask = plan.gives_mask and mask is None
    return spread(results, [True, plan.gives_rows, plan.gives_columns, gives_mask, plan.fp8])


def backward(plan: Plan, grad: Tensor, *saved: Maybe) -> list[Maybe]:
    """`passes.backward`."""
    matrix, scale, grad_bias = grad.reshape(-1, plan.out_features), None, None
    if plan.fp8:
        scale = ops.fp8_scale(matrix, passes.FP8_BACKWARD, passes.GRADIENT_HEADROOM)
    if plan.bias_grad is not None and not (plan.fp8 or plan.estimates):
        grad_bias = matrix.sum(0, dtype=plan.bias_grad)
        plan = plan._replace(bias_grad=None)
    results = torch.ops.lightning_sp24.linear_backward(_as_text(plan), grad, scale, *saved)
    wanted = [it is not None for it in (plan.input_grad, plan.weight_grad, plan.bias_grad)]
    grad_x, grad_weight, sums = spread(results, wanted)
    return [grad_x, grad_weight, sums if grad_bias is None else grad_bias]


def _as_text(plan: Plan) -> str:
    return " ".join([f"{field}" for field in plan])


@functools.cache
def _from_text(text: str) -> Plan:
    backend, *words = text.split()
    fields = (getattr(torch, it[6:]) if "torch." in it else ast.literal_eval(it) for it in words)
    return Plan(backend, *fields)


def _fake_forward(
    text: str, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Tensor]:
    plan = _from_text(text)
    tokens = (sparse if plan.sparse_input else dense).shape[0]
    rows, cols = tokens if plan.sparse_input else plan.out_features, plan.in_features
    shapes = [(rows, cols)] * plan.gives_rows + [(cols, rows)] * plan.gives_columns
    storage, dtype = BACKENDS[plan.backend].empty_storage, passes.packed_dtype(plan)
    if not plan.prunes:
        storage = BACKENDS["reference"].empty_storage
    results = [dense.new_empty((tokens, plan.out_features), dtype=plan.dtype)]
    results += [storage(dense, *shape, dtype) for shape in shapes]
    if plan.gives_mask and mask is None:
        results.append(dense.new_empty(masks.compact_shape(rows, cols), dtype=torch.int16))
    return results + [dense.new_empty((), dtype=torch.float32)] * plan.fp8


@operator(
    "linear_forward(str plan, Tensor dense, Tensor? scale, Tensor sparse, Tensor? bias, "
    "Tensor? mask, Tensor token) -> Tensor[]",
    _fake_forward,
)
def _forward(
    text: str, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Tensor]:
    plan = _from_text(text)
    if (usage := Usage.of(token)) and usage.is_concealed and mask is not None:
        matrix = sparse.t() if plan.transposed else sparse
        mask = ops.select_mask(matrix, Rule(plan.rule), "auto" if plan.replays else "reference")
    results = passes.run(passes.multiply, plan, dense, scale, sparse, bias, mask)
    if usage and not plan.prunes:
        usage.ran_dense_fp8 = True
    elif usage:
        usage.record(plan.backend, sparse, results[3])
    return _results(plan, results)


def _fake_backward(text: str, grad: Tensor, *_: Maybe) -> list[Tensor]:
    plan = _from_text(text)
    weight_shape = (plan.out_features, plan.in_features)[:: -1 if plan.transposed else 1]
    gradients = (
        ((*grad.shape[:-1], plan.in_features), plan.input_grad),
        (weight_shape, plan.weight_grad),
        ((plan.out_features,), plan.bias_grad),
    )
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in gradients if dtype is not None]


@operator(
    "linear_backward(str plan, Tensor grad, Tensor? grad_scale, Tensor? dense, "
    "Tensor? dense_scale, Tensor? sparse, Tensor? sparse_scale, Tensor? mask) -> Tensor[]",
    _fake_backward,
)
def _backward(text: str, grad: Tensor, *others: Maybe) -> list[Tensor]:
    plan = _from_text(text)
    return _results(plan, passes.run(passes.backward, plan, grad, *others))


def _results(plan: Plan, parts: Any) -> list[Tensor]:
    """A replay's results are new and contiguous, so they need no looking at."""
    return [it for it in parts if it is not None] if plan.replays else as_results(parts)
