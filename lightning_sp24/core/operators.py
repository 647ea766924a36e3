"""The passes as registered operators, for compiled graphs and other tracers.

A graph holds its plan as text. The casts and scales of activations and gradients stay outside the
operators, where a compiler can fuse them, and share them between layers that have one input.
"""

import ast
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_BACKWARD, GRADIENT_HEADROOM
from lightning_sp24.core import mlp, passes
from lightning_sp24.core.passes import Maybe
from lightning_sp24.core.plan import Plan
from lightning_sp24.ops.registry import as_results, operator, spread
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import Rule

_Gradient = tuple[Sequence[int], torch.dtype | None]
"""A shape, and a dtype if the gradient is needed."""


def multiply(
    plan: Plan, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Maybe]:
    """`passes.multiply`."""
    tensors = dense, scale, sparse, bias, mask, token
    results = torch.ops.lightning_sp24.linear_forward(plan_as_text(plan), *tensors)
    return spread(results, [True, *packed_fields(plan, mask)])


def backward(plan: Plan, grad: Tensor, *saved: Maybe) -> list[Maybe]:
    """`passes.backward`."""
    plan, scale, grad_bias = _reduce_in_graph(plan, grad)
    results = torch.ops.lightning_sp24.linear_backward(plan_as_text(plan), grad, scale, *saved)
    wanted = [it is not None for it in (plan.input_grad, plan.weight_grad, plan.bias_grad)]
    grad_x, grad_weight, sums = spread(results, wanted)
    return [grad_x, grad_weight, sums if grad_bias is None else grad_bias]


def mlp_multiply(
    plan: mlp.MlpPlan, x: Tensor, scale: Maybe, parameters: Sequence[Maybe], held: Sequence[Any]
) -> list[Maybe]:
    """`mlp.multiply`, from the weights and the biases, and from each layer's mask and token."""
    tensors = [*parameters, *[it[0] for it in held], *[it[1] for it in held]]
    results = torch.ops.lightning_sp24.mlp_forward(_mlp_as_text(plan), x, scale, tensors)
    present = [True, *_saves(plan)]
    for layer, (mask, _) in zip(plan.layers, held, strict=True):
        present += packed_fields(layer, mask)
    return spread(results, present)


def mlp_backward(plan: mlp.MlpPlan, grad: Tensor, saved: Sequence[Maybe]) -> list[Maybe]:
    """`mlp.backward`, with nothing to add the gradients to."""
    down, scale, grad_bias = _reduce_in_graph(plan.layers[-1], grad)
    plan = plan._replace(layers=(*plan.layers[:-1], down))
    results = torch.ops.lightning_sp24.mlp_backward(_mlp_as_text(plan), grad, scale, list(saved))
    gradients = spread(results, [dtype is not None for _, dtype in _mlp_gradients(plan, grad)])
    return gradients if grad_bias is None else [*gradients[:-1], grad_bias]


def _reduce_in_graph(plan: Plan, grad: Tensor) -> tuple[Plan, Maybe, Maybe]:
    """What is left to do, the gradient's scale, and the bias's gradient if it needs a pass."""
    matrix = grad.reshape(-1, plan.out_features)
    if plan.fp8:
        return plan, ops.fp8_scale(matrix, FP8_BACKWARD, GRADIENT_HEADROOM), None
    if plan.bias_grad is None or plan.estimates:
        return plan, None, None
    return plan._replace(bias_grad=None), None, matrix.sum(0, dtype=plan.bias_grad)


def packed_fields(plan: Plan, mask: Maybe) -> list[bool]:
    """Which fields of a `Packed` a forward pass gives."""
    return [plan.gives_rows, plan.gives_columns, plan.gives_mask and mask is None, plan.fp8]


def _saves(plan: mlp.MlpPlan) -> list[bool]:
    """Which of the `INNER` tensors it gives."""
    source, fp8 = mlp.saves_inner(plan), plan.layers[0].fp8
    factor = source and len(plan.layers) == 3
    return [source, source and fp8, factor, factor and fp8]


def _mlp_as_text(plan: mlp.MlpPlan) -> str:
    own = f"{plan.activation.value} {plan.input_grad} {plan.replays}"
    return ", ".join([own, *[plan_as_text(it) for it in plan.layers]])


@functools.cache
def _mlp_from_text(text: str) -> mlp.MlpPlan:
    own, *layers = text.split(", ")
    activation, input_grad, replays = map(from_word, own.split())
    return mlp.MlpPlan(
        tuple(map(plan_from_text, layers)), Activation(activation), input_grad, replays
    )


def plan_as_text(plan: Plan) -> str:
    return " ".join([f"{field}" for field in plan])


@functools.cache
def plan_from_text(text: str) -> Plan:
    backend, *words = text.split()
    return Plan(backend, *map(from_word, words))


def from_word(word: str) -> Any:
    return getattr(torch, word[6:]) if "torch." in word else ast.literal_eval(word)


def _fake_forward(
    text: str, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Tensor]:
    plan = plan_from_text(text)
    tokens = (sparse if plan.sparse_input else dense).shape[0]
    y = dense.new_empty((tokens, plan.out_features), dtype=plan.dtype)
    return [y, *fake_packed(plan, y, mask)]


def fake_packed(plan: Plan, y: Tensor, mask: Maybe) -> list[Tensor]:
    rows, cols = (y.shape[0], plan.in_features) if plan.sparse_input else plan.matrix_shape
    storage = BACKENDS[plan.backend if plan.prunes else "reference"].empty_storage
    every_field = (
        storage(y, rows, cols, passes.packed_dtype(plan)),
        storage(y, cols, rows, passes.packed_dtype(plan)),
        y.new_empty(masks.compact_shape(rows, cols), dtype=torch.int16),
        y.new_empty((), dtype=torch.float32),
    )
    return list(itertools.compress(every_field, packed_fields(plan, mask)))


@operator(
    "linear_forward(str plan, Tensor dense, Tensor? scale, Tensor sparse, Tensor? bias, "
    "Tensor? mask, Tensor token) -> Tensor[]",
    _fake_forward,
)
def _forward(
    text: str, dense: Tensor, scale: Maybe, sparse: Tensor, bias: Maybe, mask: Maybe, token: Tensor
) -> list[Tensor]:
    plan = plan_from_text(text)
    usage = Usage.of(token)
    mask = current_mask(plan, usage, sparse, mask)
    results = passes.run(passes.multiply, plan, dense, scale, sparse, bias, mask)
    record_call(plan, usage, sparse, results[3])
    return _results(plan, results)


def current_mask(plan: Plan, usage: Usage | None, weight: Tensor, mask: Maybe) -> Maybe:
    if usage is None or not usage.is_concealed or mask is None:
        return mask
    matrix = weight.t() if plan.transposed else weight
    return ops.select_mask(matrix, Rule(plan.rule), "auto" if plan.replays else "reference")


def record_call(plan: Plan, usage: Usage | None, sparse: Tensor, chosen: Maybe) -> None:
    if usage and (plan.prunes or plan.sparse_backward):
        usage.record(plan.backend, sparse, chosen)
    elif usage:
        usage.ran_dense_fp8 = True


def _gradients(plan: Plan, grad: Tensor) -> list[_Gradient]:
    """Those of the input, the weight and the bias."""
    weight_shape = (plan.out_features, plan.in_features)[:: -1 if plan.transposed else 1]
    return [
        ((*grad.shape[:-1], plan.in_features), plan.input_grad),
        (weight_shape, plan.weight_grad),
        ((plan.out_features,), plan.bias_grad),
    ]


def _mlp_gradients(plan: mlp.MlpPlan, grad: Tensor) -> list[_Gradient]:
    by_layer = [_gradients(it, grad) for it in plan.layers]
    of_input = by_layer[0][0][0], plan.input_grad
    return [of_input, *[it[1] for it in by_layer], *[it[2] for it in by_layer]]


def _fake_gradients(grad: Tensor, gradients: list[_Gradient]) -> list[Tensor]:
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in gradients if dtype is not None]


@operator(
    "linear_backward(str plan, Tensor grad, Tensor? grad_scale, Tensor? dense, "
    "Tensor? dense_scale, Tensor? sparse, Tensor? sparse_scale, Tensor? mask) -> Tensor[]",
    lambda text, grad, *_: _fake_gradients(grad, _gradients(plan_from_text(text), grad)),
)
def _backward(text: str, grad: Tensor, *others: Maybe) -> list[Tensor]:
    plan = plan_from_text(text)
    return _results(plan, passes.run(passes.backward, plan, grad, *others))


def _fake_mlp_forward(text: str, x: Tensor, scale: Maybe, layers: list[Maybe]) -> list[Tensor]:
    plan = _mlp_from_text(text)
    down, count = plan.layers[-1], len(plan.layers)
    y = x.new_empty((x.shape[0], down.out_features), dtype=down.dtype)
    inner = [((x.shape[0], down.in_features), down.dtype), ((), torch.float32)] * 2
    results = [y, *(x.new_empty(s, dtype=d) for s, d in itertools.compress(inner, _saves(plan)))]
    for layer, mask in zip(plan.layers, layers[2 * count :], strict=False):
        results += fake_packed(layer, y, mask)
    return results


@operator(
    "mlp_forward(str plan, Tensor x, Tensor? scale, Tensor?[] layers) -> Tensor[]",
    _fake_mlp_forward,
)
def _mlp_forward(text: str, x: Tensor, scale: Maybe, layers: list[Maybe]) -> list[Tensor]:
    plan, held = _mlp_from_text(text), list[Maybe]()
    for i, layer in enumerate(plan.layers):
        weight, bias, mask, token = layers[i :: len(plan.layers)]
        usage = Usage.of(token)
        held += weight, bias, current_mask(layer, usage, weight, mask), None, None, None
        record_call(layer, usage, weight, None)
    return _results(plan, passes.run(mlp.multiply, plan, x, scale, *held))


@operator(
    "mlp_backward(str plan, Tensor grad, Tensor? grad_scale, Tensor?[] saved) -> Tensor[]",
    lambda text, grad, *_: _fake_gradients(grad, _mlp_gradients(_mlp_from_text(text), grad)),
)
def _mlp_backward(text: str, grad: Tensor, scale: Maybe, saved: list[Maybe]) -> list[Tensor]:
    plan, held = _mlp_from_text(text), saved[: mlp.SAVED]
    for i in range(mlp.SAVED, len(saved), 3):
        held += *saved[i : i + 3], None
    return _results(plan, passes.run(mlp.backward, plan, grad, scale, *held))


def _results(plan: Plan | mlp.MlpPlan, parts: Any) -> list[Tensor]:
    """A replay's results are new and contiguous, so they need no looking at."""
    return [it for it in parts if it is not None] if plan.replays else as_results(parts)
