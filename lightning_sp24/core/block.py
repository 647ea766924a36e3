"""The forward and backward pass of a block: layers, an MLP or experts, composed of `linear.py`.

A block has three stages. The entry turns the input into the first layers' operand, the layers run
with the activation between them, and the exit turns the last one's output into the result. Backward
goes through them in reverse. Beside each layer run its adapters (`adapters.py`), which take the
plain values of its input and its gradient.

This one definition serves every setting and backend. On our kernels it is recorded, and replayed.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Forms, LowRank, Operand, Prepared, WithAmax
from lightning_sp24.backends.grouped import GROUPED, Routing
from lightning_sp24.core import linear, operands
from lightning_sp24.core.adapters import Adapters
from lightning_sp24.core.energy import Watcher
from lightning_sp24.core.linear import Layer
from lightning_sp24.core.operands import Cast, Formats, Operands, Saved, required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import ForBackward, Gradients, Inputs, Outputs, Parameters


def forward(plan: Plan, inputs: Inputs) -> Outputs:
    first, last, routing, scores = plan.layers[0], plan.layers[-1], inputs.routing, inputs.scores
    tokens = math.prod(inputs.x.shape[:-1]) if routing is None else len(routing.choices)
    weights: list[Saved] = []
    kept: list[Cast] = []
    adapters = Adapters(plan, inputs.adapters)
    source = inputs.x.to(first.dtype) if plan.adapted else inputs.x

    def project(index: int, rows: Operand, plain: Tensor | None) -> Tensor:
        layer, (weight, bias) = plan.layers[index], inputs.parameters[index]
        cast = _cast_weight(layer, weight, inputs.weight_casts[index], adapters.update(index))
        weights.append(saved_weight(layer, cast))
        kept.extend([Cast(scale=cast.scale) if layer.is_frozen else cast] * layer.keeps_weight)
        y = linear.forward(layer, rows, cast, bias, routing and routing.ends)
        adapters.forward(index, plain, y)
        return y

    if plan.routes:
        x = required(_gather(first.input._replace(columns=None), inputs.x, required(routing)).rows)
        saved_x = Saved(None if first.weight_grad is None else inputs.x)  # to be gathered again
    else:
        cast = cast_input(first, source) if inputs.x_cast.rows is None else inputs.x_cast
        x, saved_x = operands.rows_of(first.input, cast, tokens), Saved(*cast[1:])
        del cast

    inner = [project(index, x, source) for index in range(len(plan.first_layers))]
    del x
    y = inner[-1]
    if plan.skips_output:
        weight, given = inputs.parameters[-1].weight, inputs.weight_casts[-1]
        is_ready = last.is_frozen and (given.scale is not None or not last.gemms.forward.fp8)
        update = adapters.update(len(inner))
        down = (
            given._replace(data=weight) if is_ready else _cast_weight(last, weight, given, update)
        )
        weights.append(saved_weight(last, down))
        y = y.new_empty((tokens, last.out_features))
    elif plan.activation is not None:
        runs_beside = len(inner) in plan.adapted and len(inner) not in plan.merged
        formats = last.input._replace(columns=None, plain=runs_beside)
        (hidden,) = _activate(plan, inner, routing, formats.wanted)
        rows = operands.as_operands(formats, hidden, tokens, last.in_features).rows
        y = project(len(inner), required(rows), hidden.plain)
        del hidden, rows

    outputs = y if plan.scores_grad else None
    if plan.routes:
        y = GROUPED[last.backend].combine(y, required(routing), scores, inputs.x.dtype)
    results = [*inner[:-1], y] if plan.activation is None else [y]
    inner = inner if plan.saves_inner else []
    saved = ForBackward(saved_x, weights, inner, routing, scores, outputs, inputs.adapters, source)
    return Outputs([y.view(*inputs.x.shape[:-1], y.shape[1]) for y in results], saved, kept)


def backward(
    plan: Plan,
    upstream: Sequence[Tensor],
    scale: Tensor | None,
    saved: ForBackward,
    watch: Watcher | None = None,
) -> Gradients:
    """The block's gradients, from those of its outputs. `scale` is that of the last one in FP8, if
    a compiled graph found it, and `watch` is shown the gradient of the hidden values.
    """
    first, last, routing, grad = plan.layers[0], plan.layers[-1], saved.routing, upstream[-1]
    ends, grad_scores = routing and routing.ends, None
    if plan.routes:
        grad, grouped = grad.to(last.dtype), GROUPED[last.backend]
        if plan.scores_grad:
            grad_scores = grouped.score_gradients(required(saved.outputs), required(routing), grad)
            saved.outputs = None
        grads = [_gather(last.gradient, grad, required(routing), saved.scores)]
    else:
        grads = [operands.prepare_gradient(last.gradient, grad, scale)]
    for index in reversed(range(len(upstream) - 1)):  # as autograd would draw their estimates
        grads.insert(0, operands.prepare_gradient(plan.layers[index].gradient, upstream[index]))

    parameters = [Parameters(None, None)] * len(plan.layers)
    adapters = Adapters(plan, saved.adapters)
    if plan.activation is not None:
        parameters[-1], grads = _through_activation(plan, grads.pop(), saved, adapters, watch)

    grad_x, terms = None, list[Any]([None] * len(grads))
    mask = saved.x.mask if first.gemms.masks_gradient_of("input") else None
    for index, grad_y in enumerate(grads):
        if plan.input_grad is not None:
            weight, update = saved.weights[index], adapters.update(index)
            terms[index] = linear.dgrad(plan.layers[index], grad_y, weight, mask, ends, update)
        terms[index] = adapters.dgrad(index, grad_y.plain, terms[index])
        adapters.wgrad(index, grad_y.plain, saved.plain_x)
    if plan.input_grad is not None:
        if plan.routes:
            grouped = GROUPED[first.backend]
            grad_x = grouped.combine(terms.pop(), required(routing), None, plan.input_grad)
        else:
            grad_x = terms.pop()
            while terms:
                dtype = first.dtype if terms[1:] else plan.input_grad
                grad_x = BACKENDS[first.backend].add(grad_x, terms.pop(), dtype)
            grad_x = grad_x.to(plan.input_grad)
        grad_x = grad_x.view(*grad.shape[:-1], first.in_features)

    masks = [weight.mask for weight in saved.weights]
    saved.weights, x = [], None
    if plan.routes and first.weight_grad is not None:
        for_wgrad = first.input._replace(rows=None)
        x = _gather(for_wgrad, required(saved.x.data), required(routing)).columns
    elif first.weight_grad is not None:
        x = operands.columns_of(first.input, saved.x, (grads[0].tokens, first.in_features))
    for index, grad_y in enumerate(grads):
        parameters[index] = _parameter_gradients(plan.layers[index], grad_y, x, masks[index], ends)
    return Gradients(grad_x, grad_scores, adapters.gradients, parameters)


def cast_input(layer: Layer, x: Tensor) -> Cast:
    """Cast a layer's input. One that is pruned is ranked before it is rounded."""
    is_pruned = layer.gemms.forward.sparse == "input"
    return operands.cast(layer.input, x if is_pruned else x.to(layer.dtype))


def saved_weight(layer: Layer, cast: Cast) -> Saved:
    """What is saved depends on the gradients alone, as activation checkpointing requires."""
    masks = layer.weight_grad is not None and layer.gemms.masks_gradient_of("weight")
    data, scale = (None, None) if layer.input_grad is None else (cast.data, cast.scale)
    return Saved(data, scale, cast.mask if masks else None)


def _cast_weight(layer: Layer, weight: Tensor | None, given: Cast, update: LowRank | None) -> Cast:
    if given.rows is not None:
        return given
    cast = operands.cast(layer.weight, required(weight), given.scale, update)
    return cast if given.mask is None else cast._replace(mask=given.mask)


def _through_activation(
    plan: Plan, grad: Operands, saved: ForBackward, adapters: Adapters, watch: Watcher | None
) -> tuple[Parameters, list[Operands]]:
    """The last layer's gradients, and those of the first layers' outputs."""
    first, last, tokens, index = plan.layers[0], plan.layers[-1], grad.tokens, len(plan.layers) - 1
    ends, (data, scale, mask) = saved.routing and saved.routing.ends, saved.weights.pop()
    hidden, results, grad_hidden = None, list[Prepared](), None
    if last.input_grad is not None:
        grad_hidden = linear.dgrad(
            last, grad, Saved(data, scale), None, ends, adapters.update(index)
        )
        grad_hidden = required(adapters.dgrad(index, grad.plain, grad_hidden))
        del data
        if watch is not None:
            watch(grad_hidden)
    if plan.saves_inner:
        formats = last.input._replace(rows=None, plain=index in plan.adapted)
        forms, slopes = formats.wanted, first.gradient._replace(plain=bool(plan.adapted)).wanted
        again, *results = _activate(plan, saved.inner, saved.routing, forms, grad_hidden, slopes)
        adapters.wgrad(index, grad.plain, again.plain)
        hidden = operands.as_operands(formats, again, tokens, last.in_features).columns
        saved.inner = []
        del grad_hidden
    parameters = _parameter_gradients(last, grad, hidden, mask, ends)
    shape = tokens, first.out_features
    return parameters, [operands.as_operands(first.gradient, forms, *shape) for forms in results]


def _parameter_gradients(
    layer: Layer, grad: Operands, x: Operand | None, mask: Tensor | None, ends: Tensor | None
) -> Parameters:
    weight = None if x is None else linear.wgrad(layer, grad, x, mask, ends)
    bias = None if layer.bias_grad is None else required(grad.column_sums).to(layer.bias_grad)
    return Parameters(weight, bias)


def _activate(
    plan: Plan,
    inner: list[Tensor],
    routing: Routing | None,
    hidden: Forms,
    grad: Tensor | None = None,
    gradients: Forms | None = None,
) -> list[Prepared]:
    factor, used_rows = inner[1] if inner[1:] else None, routing and routing.ends[-1]
    return BACKENDS[plan.layers[0].backend].activate(
        plan.activating, inner[0], factor, hidden, grad, gradients, used_rows
    )


def _gather(
    formats: Formats, matrix: Tensor, routing: Routing, scores: Tensor | None = None
) -> Operands:
    """Each expert's rows of the input, or of the gradient times the scores."""
    tokens = _with_amax(formats, matrix.to(formats.dtype).contiguous())
    factors = None if scores is None else _with_amax(formats, scores)
    result = GROUPED[formats.backend].gather(
        tokens, routing, factors, formats.wanted, formats.narrowest
    )
    return operands.as_operands(formats, result, len(routing.choices), matrix.shape[1])


def _with_amax(formats: Formats, matrix: Tensor) -> WithAmax:
    is_fp8 = formats.narrowest.itemsize == 1
    return WithAmax(matrix, BACKENDS[formats.backend].amax(matrix) if is_fp8 else None)
