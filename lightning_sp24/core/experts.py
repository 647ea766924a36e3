"""The plan and the passes of stacked experts, composed of a layer's.

A whole block gathers each expert's tokens, runs both projections with the activation between them,
and sums each token's results by its scores. A plan of one projection takes and gives sorted rows.

Backward gathers and activates again, so less is saved than a dense block saves. The passes are not
replayed: a replay holds all its temporaries to the end, and here each is as large as the batch.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_BACKWARD, Forms, Result, Wanted, WithAmax
from lightning_sp24.backends.grouped import GROUPED, Routing
from lightning_sp24.core import passes
from lightning_sp24.core import plan as layer_plan
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.passes import Maybe
from lightning_sp24.core.plan import Facts, Plan

INNER = 3
"""The activation's input, its largest magnitude, and the experts' outputs."""


class ExpertsPlan(NamedTuple):
    layers: tuple[Plan, ...]
    activation: Activation | None = None
    scores_grad: bool = False

    @property
    def saves(self) -> list[bool]:
        """Which of the `INNER` tensors forward gives."""
        down = self.layers[-1]
        inner = self.activation is not None and (down.input_grad, down.weight_grad) != (None, None)
        return [inner, inner and down.fp8, self.scores_grad]

    @property
    def is_gated(self) -> bool:
        return self.layers[0].out_features != self.layers[1].in_features


def make_plan(
    activation: Activation | None,
    x: Facts,
    scores_learn: bool,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    training: bool,
    *layers: tuple[LayerConfig, Facts, bool],
) -> ExpertsPlan | None:
    """None if two projections have to run one by one. Each one's last entry is `caches`."""

    def plan(config: LayerConfig, stack: Facts, caches: bool, input: Facts) -> Plan:
        call = input, stack, None, autocast, grad_enabled, caches, training
        return layer_plan.make_plan(config._replace(shares_input=False), *call)

    first = plan(*layers[0], x)
    if len(layers) == 1:
        return ExpertsPlan((first,))
    config, stack, _ = layers[1]
    width = stack[0][1 if config.transposed else 2]
    hidden_learns = (first.input_grad, first.weight_grad) != (None, None)
    down = plan(*layers[1], (torch.Size((x[0][0], width)), first.dtype, x[2], hidden_learns))
    if (first.backend, first.fp8) != (down.backend, down.fp8) or first.backend == "dense":
        return None
    if x[0][0] == 0 or first.in_features != down.out_features:
        return None
    return ExpertsPlan((first, down), activation, grad_enabled and scores_learn)


plan_for = functools.lru_cache(maxsize=8192)(make_plan)


def forward(
    plan: ExpertsPlan, x: Tensor, scores: Maybe, routing: Routing, held: Sequence[Sequence[Maybe]]
) -> list[Maybe]:
    """The output, the `INNER` tensors, and the fields of a `Packed` for each layer.

    `held` has the stack's matrix, a mask, a new mask, packed rows and their scale for each layer.
    """

    def project(index: int, rows: Result, finds_amax: bool = False) -> tuple[Maybe, ...]:
        layer, (matrix, *parts) = plan.layers[index], held[index]
        operand: Maybe = rows.prepared.cast if layer.fp8 else rows.plain
        arguments: list[Maybe] = [operand, rows.scale, matrix, None, *parts, routing.ends]
        return passes.multiply_bounded(layer, finds_amax, *arguments)

    first, down = plan.layers[0], plan.layers[-1]
    if plan.activation is None:
        y, *packed = project(0, _in_forms(first, x, None, _for_forward(first)))
        return [y.values, *[None] * INNER, *packed]
    inner, *packed = project(0, _in_forms(first, x, routing, _for_forward(first)), first.fp8)
    (outputs, _), *parts = project(1, _activate(plan, inner, _for_forward(down))[0])
    y = GROUPED[down.backend].combine(outputs, routing, scores, x.dtype)
    kept = zip((*inner, outputs), plan.saves, strict=True)
    return [y, *[it if is_saved else None for it, is_saved in kept], *packed, *parts]


def backward(plan: ExpertsPlan, grad: Tensor, saved: list[Maybe]) -> list[Maybe]:
    """The gradients of the input, the scores, and each stack's matrix.

    `saved` has the input, the scores, the routing and the `INNER` tensors, then each layer's sparse
    operand, scale and mask. It is emptied, so that each can be freed once it has served.
    """
    x, scores, ends, choices, places, inner, amax, outputs, *held = saved
    saved.clear()
    first, down, routing = plan.layers[0], plan.layers[-1], Routing(ends, choices, places)
    grouped, grad = GROUPED[down.backend], grad.to(down.dtype).contiguous()
    if plan.activation is None:
        prepared = passes.prepare_gradient(first, grad, None)
        result = _dgrad(first, prepared, held, ends)
        return [result and result.values, None, _wgrad_of(first, prepared, x, None, held[2], ends)]

    grad_scores = grouped.score_gradients(outputs, routing, grad) if plan.scores_grad else None
    del outputs
    if inner is None:
        return [None, grad_scores, None, None]
    bounded, weights = (None if it is None else _bounded(down, it) for it in (grad, scores))
    assert bounded is not None
    outer = grouped.gather(bounded, routing, weights, passes.gradient_forms(down), FP8_BACKWARD)
    grad_hidden = _dgrad(down, outer, held[3:], ends, down.fp8)
    held[3] = None
    hidden, *inner = _activate(
        plan, WithAmax(inner, amax), _for_wgrad(down), grad_hidden, passes.gradient_forms(first)
    )
    del grad_hidden
    grad_down = _wgrad(down, outer, hidden, held[5], ends)
    del outer, hidden
    grad_x = None
    if first.input_grad is not None:
        rows: Maybe = _dgrad(first, inner[0], held[:3], ends)
        grad_x = grouped.combine(rows.values, routing, None, first.input_grad)
        held[0] = rows = None
    grad_first = _wgrad_of(first, inner[0], x, routing, held[2], ends) if inner else None
    return [grad_x, grad_scores, grad_first, grad_down]


def _for_forward(layer: Plan) -> Wanted:
    return Wanted(not layer.fp8, Forms(cast=layer.fp8))


def _for_wgrad(layer: Plan) -> Wanted:
    is_needed = layer.weight_grad is not None
    return Wanted(is_needed and not layer.fp8, Forms(cast_t=is_needed and layer.fp8))


def _bounded(layer: Plan, matrix: Tensor) -> WithAmax:
    return WithAmax(matrix, BACKENDS[layer.backend].amax(matrix) if layer.fp8 else None)


def _in_forms(layer: Plan, x: Tensor, routing: Routing | None, wanted: Wanted) -> Result:
    """Without a `routing`, the rows are sorted already."""
    x = x.to(layer.dtype).contiguous()
    if routing is not None:
        return GROUPED[layer.backend].gather(_bounded(layer, x), routing, None, wanted)
    return passes.prepare_input(layer, x, wanted.forms)


def _activate(plan: ExpertsPlan, inner: WithAmax, hidden: Wanted, *backward: Maybe) -> list[Result]:
    assert plan.activation is not None
    grad, gradients = backward or (None, None)
    return BACKENDS[plan.layers[0].backend].activate(
        plan.activation, inner, None, hidden, grad, gradients, plan.is_gated
    )


def _dgrad(
    layer: Plan, grad: Result, held: Sequence[Maybe], ends: Tensor, finds_amax: bool = False
) -> WithAmax | None:
    if layer.input_grad is None:
        return None
    sparse, scale, mask = held
    return passes.dgrad(layer, grad, None, sparse, scale, mask, finds_amax, ends)


def _wgrad_of(
    layer: Plan, grad: Result, x: Maybe, routing: Routing | None, mask: Maybe, ends: Tensor
) -> Maybe:
    if layer.weight_grad is None:
        return None
    return _wgrad(layer, grad, _in_forms(layer, x, routing, _for_wgrad(layer)), mask, ends)


def _wgrad(layer: Plan, grad: Result, rows: Result, mask: Maybe, ends: Tensor) -> Maybe:
    operand = rows.prepared.cast_t if layer.fp8 else rows.plain
    return passes.parameter_gradients(layer, grad, operand, rows.scale, None, mask, None, ends)[0]
