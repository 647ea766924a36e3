"""A block's passes on flat lists of tensors: called, replayed, or as registered operators.

A graph holds its plan as text. An operator gives only the tensors that are new, as it may return
neither None nor one of its arguments.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS, program
from lightning_sp24.core import block, energy
from lightning_sp24.core.gemms import Gemm, Gemms
from lightning_sp24.core.linear import Layer
from lightning_sp24.core.operands import Cast, Formats, Saved, required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import Flat, ForBackward, Gradients, Inputs, Outputs, Parameters
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.ops.registry import as_results, operator
from lightning_sp24.ops.usage import Usage
from lightning_sp24.rules import Rule

_TYPES = Plan, Layer, Gemms, Gemm, Activation, GradientMode, Rule
_NAMES: dict[str, Any] = {"torch": torch} | {kind.__name__: kind for kind in _TYPES}


def run_forward(plan: Plan, usages: Sequence[Usage | None], inputs: Flat) -> Flat:
    results = _run(_forward, plan, inputs, count := len(plan.last_layers))
    rows = Inputs.rows(plan, inputs)
    for layer, usage in zip(plan.layers, usages, strict=True):
        if usage is None:
            continue
        if layer.input_grad or layer.weight_grad or usage.last_call is None:
            usage.last_call = layer, rows
        if layer.counts_as_sparse:
            usage.calls += 1
            usage.backend = layer.backend if layer.gemms.is_sparse else "dense"
        else:
            usage.ran_dense_fp8 |= layer.gemms.forward.fp8
    if usage is not None and usage.watched == "input":
        saved = ForBackward.unflatten(plan, Outputs.take_kept(plan, results)[0][count:])
        energy.of_input(plan, usage, required(inputs[0]), saved)
    return results


def run_backward(
    plan: Plan,
    usages: Sequence[Usage | None],
    grads: Sequence[Tensor],
    scale: Tensor | None,
    saved: Flat,
) -> Flat:
    if plan.replays and not _watches_gradient(usages):
        return _run(_backward, plan, (*grads, scale, *saved))
    return call_backward(plan, usages, grads, scale, ForBackward.unflatten(plan, saved))


def call_backward(
    plan: Plan,
    usages: Sequence[Usage | None],
    grads: Sequence[Tensor],
    scale: Tensor | None,
    saved: ForBackward,
) -> Flat:
    """The backward pass without a replay. It frees what is `saved` on its way."""
    watch = energy.of_gradients(plan, usages, grads, saved) if _watches_gradient(usages) else None
    return _detached(block.backward(plan, grads, scale, saved, watch).flatten())


def _watches_gradient(usages: Sequence[Usage | None]) -> bool:
    return usages[0] is not None and usages[0].watched == "gradient"


def traced_forward(plan: Plan, tokens: Sequence[Tensor | None], inputs: Flat) -> Flat:
    """The forward pass as one operator, in which `tokens` stand for the layers' usages."""
    new = _block_forward(_as_text(plan), list(tokens), list(inputs))
    return _filled_in(_expected_outputs(plan, inputs), inputs, new)


def traced_backward(
    plan: Plan, tokens: Flat, grads: Sequence[Tensor], scale: Tensor | None, saved: Flat
) -> Flat:
    new = _block_backward(_as_text(plan), list(tokens), list(grads), scale, list(saved))
    return _filled_in(_expected_gradients(plan, grads[0], saved), (), new)


def _forward(plan: Plan, *inputs: Tensor | None) -> Flat:
    return block.forward(plan, Inputs.unflatten(plan, inputs)).flatten()


def _backward(plan: Plan, *tensors: Any) -> Flat:
    count = len(plan.last_layers)
    saved = ForBackward.unflatten(plan, tensors[count + 1 :])
    return block.backward(plan, tensors[:count], tensors[count], saved).flatten()


def _run(function: Callable[..., Flat], plan: Plan, tensors: Sequence[Any], views: int = 1) -> Flat:
    """Replay a pass if the plan can, or else call it. The first tensor holds the tokens."""
    if plan.replays and tensors[0].numel():
        return program.replay(function, plan, *tensors)
    return _detached(function(plan, *tensors), views)


def _detached(results: Flat, views: int = 1) -> Flat:
    """The first results may be `views`, which autograd would let nothing write to."""
    return *[view if view is None else view.detach() for view in results[:views]], *results[views:]


# ---- The operators ----


def _fake_forward(text: str, tokens: Flat, inputs: Flat) -> list[Tensor]:
    return _only_new(_expected_outputs(_from_text(text), inputs), inputs)


@operator(_fake_forward)
def _block_forward(text: str, tokens: Flat, inputs: Flat) -> list[Tensor]:
    plan = _from_text(text)
    return _results(plan, run_forward(plan, list(map(Usage.of, tokens)), inputs), inputs)


def _fake_backward(
    text: str, tokens: Flat, grads: Sequence[Tensor], scale: Tensor | None, saved: Flat
) -> list[Tensor]:
    return _only_new(_expected_gradients(_from_text(text), grads[0], saved), ())


@operator(_fake_backward)
def _block_backward(
    text: str, tokens: Flat, grads: Sequence[Tensor], scale: Tensor | None, saved: Flat
) -> list[Tensor]:
    plan, usages = _from_text(text), list(map(Usage.of, tokens))
    grads = [grad.contiguous() for grad in grads]
    return _results(plan, run_backward(plan, usages, grads, scale, saved), ())


def _results(plan: Plan, results: Flat, arguments: Flat) -> list[Tensor]:
    """The new tensors, for an operator to return. A replay's are contiguous and apart already."""
    given = set(map(id, arguments))
    new = [result for result in results if result is not None and id(result) not in given]
    return new if plan.replays else as_results(new)


def _only_new(results: Flat, arguments: Flat) -> list[Tensor]:
    return [required(result) for result in results if _is_new(result, arguments)]


def _filled_in(expected: Flat, arguments: Flat, new: Sequence[Tensor]) -> Flat:
    rest = iter(new)
    return [next(rest) if _is_new(result, arguments) else result for result in expected]


def _is_new(result: Tensor | None, arguments: Flat) -> bool:
    return result is not None and not any(result is argument for argument in arguments)


# ---- What the passes give, as empty tensors ----


def _expected_outputs(plan: Plan, flat: Flat) -> Flat:
    inputs, first, last = Inputs.unflatten(plan, flat), plan.layers[0], plan.layers[-1]
    x, routing, scores = inputs.x, inputs.routing, inputs.scores
    rows = x.shape[0] if routing is None else routing.choices.shape[0]

    def output_of(layer: Layer) -> Tensor:
        return x.new_empty((rows, layer.out_features), dtype=layer.dtype)

    if plan.routes:
        y = x.new_empty((x.shape[0], last.out_features))
        saved_x = Saved(None if first.weight_grad is None else x)
    else:
        y = output_of(last)
        saved_x = Saved(*_expected_cast(first.input, x, (rows, x.shape[1]), inputs.x_cast)[1:])
    weights = []
    for index, layer in enumerate(plan.layers):
        weight, given = inputs.parameters[index].weight, inputs.weight_casts[index]
        cast = _expected_cast(layer.weight, weight, layer.weight_shape, given)
        weights.append(block.saved_weight(layer, cast))
    inner = [output_of(layer) for layer in (plan.first_layers if plan.saves_inner else ())]
    outputs = output_of(last) if plan.scores_grad else None
    saved = ForBackward(saved_x, weights, inner, routing, scores, outputs, inputs.adapters, x)
    return Outputs([y], saved, ()).flatten()


def _expected_cast(
    formats: Formats, source: Tensor | None, shape: tuple[int, int], given: Cast
) -> Cast:
    """What `operands.cast` gives, without the rows, which stay inside the operator."""
    if given.rows is not None or source is None:
        return given
    (dtype, method), saves = required(formats.rows), formats.saves
    data = source if saves == "source" else None
    if saves == "rows" and method is None and dtype.itemsize > 1:
        data = source.new_empty(source.shape, dtype=dtype)
    elif saves in ("rows", "columns"):
        backend = BACKENDS["reference" if method is None else formats.backend]
        data = backend.empty_storage(source, *(shape if saves == "rows" else shape[::-1]), dtype)
    mask = given.mask
    if mask is None and method is not None:
        mask = source.new_empty(masks.compact_shape(*shape), dtype=torch.int16)
    scale = source.new_empty((), dtype=torch.float32) if dtype.itemsize == 1 else None
    return Cast(None, data, scale, mask)


def _expected_gradients(plan: Plan, grad: Tensor, saved: Flat) -> Flat:
    def gradient(dtype: torch.dtype | None, *shape: int) -> Tensor | None:
        return None if dtype is None else grad.new_empty(shape, dtype=dtype)

    def of_parameters(layer: Layer) -> Parameters:
        sides = (layer.out_features, layer.in_features)[:: -1 if layer.transposed else 1]
        weight = gradient(layer.weight_grad, *[layer.experts] * bool(layer.experts), *sides)
        return Parameters(weight, gradient(layer.bias_grad, layer.out_features))

    x, scores = gradient(plan.input_grad, *grad.shape[:-1], plan.layers[0].in_features), None
    adapters: list[Tensor | None] = []
    for a, b, _, _ in (record := ForBackward.unflatten(plan, saved)).adapters:
        adapters += *[gradient(plan.adapter_grad, *matrix.shape) for matrix in (a, b)], None, None
    if plan.scores_grad:
        like = required(record.scores)
        scores = gradient(torch.promote_types(plan.layers[0].dtype, torch.float32), *like.shape)
    return Gradients(x, scores, adapters, list(map(of_parameters, plan.layers))).flatten()


# ---- A plan as text ----


def _as_text(value: object) -> str:
    """A Python expression, made in a way that Dynamo can trace."""
    if isinstance(value, Activation | GradientMode | Rule):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple):
        name = "" if type(value) is tuple else type(value).__name__
        return name + "(" + "".join([_as_text(field) + "," for field in value]) + ")"
    return f"'{value}'" if isinstance(value, str) else f"{value}"


@functools.cache
def _from_text(text: str) -> Plan:
    def read(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id=name), args=fields):
                return _NAMES[name](*map(read, fields))
            case ast.Attribute(value=ast.Name(id=name), attr=member):
                return getattr(_NAMES[name], member)
            case ast.Tuple(elts=items):
                return tuple(map(read, items))
        return ast.literal_eval(node)

    return read(ast.parse(text, mode="eval").body)
