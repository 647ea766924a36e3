"""The forward and backward pass of a block: a layer, an MLP or experts, composed of `linear.py`.

A block has three stages. The entry turns the input into the first layers' operand, the layers run
with the activation between them, and the exit turns the last one's output into the result. Backward
goes through them in reverse. So a norm belongs in the entry, a loss in the exit, and whatever runs
beside a layer in `project` and `_parameter_gradients`.

This one definition serves every setting and backend. On our kernels it is recorded, and replayed.
"""

import math

from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_BACKWARD, Forms, Prepared, WithAmax
from lightning_sp24.backends.grouped import GROUPED, Routing
from lightning_sp24.core import linear, operands
from lightning_sp24.core.linear import Layer
from lightning_sp24.core.operands import Cast, Formats, Gradient, Saved, required
from lightning_sp24.core.plan import Plan
from lightning_sp24.core.records import ForBackward, Gradients, Inputs, Outputs, Parameters


def forward(plan: Plan, inputs: Inputs) -> Outputs:
    first, last, routing = plan.layers[0], plan.layers[-1], inputs.routing
    tokens = math.prod(inputs.x.shape[:-1]) if routing is None else len(routing.choices)
    weights: list[Saved] = []
    kept: list[Cast] = []

    def project(index: int, rows: Cast, finds_amax: bool = False) -> WithAmax:
        layer, (weight, bias) = plan.layers[index], inputs.parameters[index]
        cast = _cast_weight(layer, weight, inputs.weight_casts[index])
        weights.append(saved_weight(layer, cast))
        kept.extend([cast] * layer.keeps_weight)
        return linear.forward(layer, rows, cast, bias, tokens, routing and routing.ends, finds_amax)

    if plan.routes:
        x = _gather_input(first.input._replace(columns=None), inputs.x, required(routing))
        saved_x = Saved(None if first.weight_grad is None else inputs.x)  # to be gathered again
    else:
        x = cast_input(first, inputs.x) if inputs.x_cast.rows is None else inputs.x_cast
        saved_x = Saved(x.data, x.scale, x.mask)
        kept.extend([x] * plan.keeps_input)

    finds_amax = plan.activation is not None and first.gemms.forward.fp8
    inner = [project(index, x, finds_amax) for index in range(len(plan.first_layers))]
    del x
    y = inner[0].values
    if plan.activation is not None:
        (hidden,) = _activate(plan, inner, last.input._replace(columns=None).wanted)
        y = project(-1, operands.as_cast(hidden)).values
        del hidden

    outputs = y if plan.scores_grad else None
    if plan.routes:
        y = GROUPED[last.backend].combine(y, required(routing), inputs.scores, inputs.x.dtype)
    inner = inner if plan.saves_inner else []
    saved = ForBackward(saved_x, weights, inner, routing, inputs.scores, outputs)
    return Outputs(y.view(*inputs.x.shape[:-1], last.out_features), saved, kept)


def backward(plan: Plan, grad: Tensor, scale: Tensor | None, saved: ForBackward) -> Gradients:
    """The block's gradients. `scale` is that of `grad` in FP8, if a compiled graph found it."""
    first, last, routing = plan.layers[0], plan.layers[-1], saved.routing
    ends, grad_scores = routing and routing.ends, None
    if plan.routes:
        grad, grouped = grad.to(last.dtype), GROUPED[last.backend]
        if plan.scores_grad:
            grad_scores = grouped.score_gradients(required(saved.outputs), required(routing), grad)
            saved.outputs = None
        grads = [_gather_gradient(last, grad, required(routing), saved.scores)]
    else:
        grads = [operands.prepare_gradient(last.gradient, grad, scale)]

    parameters = [Parameters(None, None)] * len(plan.layers)
    if plan.activation is not None:
        parameters[-1], grads = _through_activation(plan, grads.pop(), saved)

    grad_x = None
    if plan.input_grad is not None:
        terms = [
            linear.dgrad(first, grad_y, saved.weights[index], saved.x.mask, ends).values
            for index, grad_y in enumerate(grads)
        ]
        if plan.routes:
            grouped = GROUPED[first.backend]
            grad_x = grouped.combine(terms.pop(), required(routing), None, plan.input_grad)
        elif len(terms) == 2:
            grad_x = BACKENDS[first.backend].add(terms[0], terms[1], plan.input_grad)
        else:
            grad_x = terms[0].to(plan.input_grad)
        grad_x = grad_x.view(*grad.shape[:-1], first.in_features)

    masks = [weight.mask for weight in saved.weights]
    saved.weights = []
    if plan.routes and first.weight_grad is not None:
        for_wgrad = first.input._replace(rows=None)
        again = _gather_input(for_wgrad, required(saved.x.data), required(routing))
        saved.x = Saved(again.data, again.scale)
    for index, grad_y in enumerate(grads):
        parameters[index] = _parameter_gradients(first, grad_y, saved.x, masks[index], ends)
    return Gradients(grad_x, grad_scores, parameters)


def cast_input(layer: Layer, x: Tensor) -> Cast:
    """Cast a layer's input. One that is pruned is ranked before it is rounded."""
    is_pruned = layer.gemms.forward.sparse == "input"
    return operands.cast(layer.input, x if is_pruned else x.to(layer.dtype))


def saved_weight(layer: Layer, cast: Cast) -> Saved:
    """What is saved depends on the gradients alone, as activation checkpointing requires."""
    masks = layer.weight_grad is not None and layer.gemms.masks_gradient_of("weight")
    data, scale = (None, None) if layer.input_grad is None else (cast.data, cast.scale)
    return Saved(data, scale, cast.mask if masks else None)


def _cast_weight(layer: Layer, weight: Tensor | None, given: Cast) -> Cast:
    if given.rows is not None:
        return given
    cast = operands.cast(layer.weight, required(weight))
    return cast if given.mask is None else cast._replace(mask=given.mask)


def _through_activation(
    plan: Plan, grad: Gradient, saved: ForBackward
) -> tuple[Parameters, list[Gradient]]:
    """The last layer's gradients, and those of the first layers' outputs."""
    first, last = plan.layers[0], plan.layers[-1]
    ends, (data, scale, mask) = saved.routing and saved.routing.ends, saved.weights.pop()
    hidden, results, grad_hidden = Cast(), list[Prepared](), None
    if last.input_grad is not None:
        weight, finds_amax = Saved(data, scale), first.gemms.forward.fp8
        grad_hidden = linear.dgrad(last, grad, weight, None, ends, finds_amax)
        del data, weight
    if plan.saves_inner:
        wanted = last.input._replace(rows=None).wanted, grad_hidden, first.gradient.wanted
        again, *results = _activate(plan, saved.inner, *wanted)
        hidden, saved.inner = operands.as_cast(again), []
        del wanted, grad_hidden
    parameters = _parameter_gradients(last, grad, Saved(hidden.data, hidden.scale), mask, ends)
    shape = grad.tokens, first.out_features
    return parameters, [operands.as_gradient(first.gradient, forms, *shape) for forms in results]


def _parameter_gradients(
    layer: Layer, grad: Gradient, x: Saved, mask: Tensor | None, ends: Tensor | None
) -> Parameters:
    weight = None if layer.weight_grad is None else linear.wgrad(layer, grad, x, mask, ends)
    bias = None if layer.bias_grad is None else required(grad.column_sums).to(layer.bias_grad)
    return Parameters(weight, bias)


def _activate(
    plan: Plan,
    inner: list[WithAmax],
    hidden: Forms,
    grad: WithAmax | None = None,
    gradients: Forms | None = None,
) -> list[Prepared]:
    first, last = plan.layers[0], plan.layers[-1]
    factor, is_joined = inner[1] if inner[1:] else None, first.out_features != last.in_features
    return BACKENDS[first.backend].activate(
        required(plan.activation), inner[0], factor, hidden, grad, gradients, is_joined
    )


def _gather_input(formats: Formats, x: Tensor, routing: Routing) -> Cast:
    tokens = _with_amax(formats, x.to(formats.dtype).contiguous())
    return operands.as_cast(GROUPED[formats.backend].gather(tokens, routing, None, formats.wanted))


def _gather_gradient(
    layer: Layer, grad: Tensor, routing: Routing, scores: Tensor | None
) -> Gradient:
    formats = layer.gradient
    factors = None if scores is None else _with_amax(formats, scores)
    result = GROUPED[layer.backend].gather(
        _with_amax(formats, grad), routing, factors, formats.wanted, FP8_BACKWARD
    )
    return operands.as_gradient(formats, result, len(routing.choices), layer.out_features)


def _with_amax(formats: Formats, matrix: Tensor) -> WithAmax:
    is_fp8 = formats.narrowest.itemsize == 1
    return WithAmax(matrix, BACKENDS[formats.backend].amax(matrix) if is_fp8 else None)
