"""A whole MLP's plan and passes, composed of its layers'.

They are (up, down) in `down(act(up(x)))`, or (gate, up, down) in `down(act(gate(x)) * up(x))`.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Forms, Wanted, WithAmax
from lightning_sp24.core import passes
from lightning_sp24.core import plan as layer_plan
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.passes import Maybe
from lightning_sp24.core.plan import Facts, Plan

INNER = 4
"""The activation's input and its largest magnitude, then the same of its factor. Backward computes
the hidden values from them again."""
SAVED = 2 + INNER
"""The input and its scale come first."""


class MlpPlan(NamedTuple):
    layers: tuple[Plan, ...]
    activation: Activation
    input_grad: torch.dtype | None
    replays: bool


def make_plan(
    activation: Activation,
    x: Facts,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    training: bool,
    *layers: tuple[LayerConfig, Facts, Facts | None, bool],
) -> MlpPlan | None:
    """None if the layers have to run one by one. The last of each one's entries is `caches`."""
    if math.prod(x[0]) == 0 or not all(_takes_part(it) for it, *_ in layers):
        return None

    def plan(config: LayerConfig, weight: Facts, bias: Any, caches: bool, input: Facts) -> Plan:
        call = input, weight, bias, autocast, grad_enabled, caches, training
        return layer_plan.make_plan(config._replace(shares_input=False), *call)

    *firsts, last = layers
    first, *others = (plan(*layer, x) for layer in firsts)
    hidden_learns = (first.input_grad, first.weight_grad, first.bias_grad) != (None, None, None)
    hidden = torch.Size((*x[0][:-1], first.out_features)), first.dtype, x[2], hidden_learns
    down = plan(*last, hidden)
    is_whole_vectors = all(it > 0 and it % 8 == 0 for it in (first.in_features, down.in_features))
    if any(it != first for it in others) or not is_whole_vectors or first.backend == "cusparselt":
        return None
    if (first.backend, first.fp8) != (down.backend, down.fp8):
        return None
    if not all(it.fp8 or it.prunes or it.sparse_backward for it in (first, down)):
        return None
    plans = *[first] * len(firsts), down
    return MlpPlan(plans, activation, first.input_grad, first.replays and down.replays)


plan_for = functools.lru_cache(maxsize=8192)(make_plan)


def _takes_part(config: LayerConfig) -> bool:
    return config.target == "weight" if config.has_sparse_gemm else config.dense_fp8


def forward(plan: MlpPlan, x: Tensor, *held: Maybe) -> tuple[Maybe, ...]:
    """The output, the `SAVED` tensors, and what `multiply` packed."""
    operand, saved, scale = passes.cast_dense(plan.layers[0], x)
    y, *others = multiply(plan, operand, scale, *held)
    return y.view(*x.shape[:-1], y.shape[-1]), saved, scale, *others


def multiply(plan: MlpPlan, x: Tensor, scale: Maybe, *held: Maybe) -> tuple[Maybe, ...]:
    """`held` has the last six arguments of `passes.multiply_bounded` for each layer.

    Gives the output as a matrix, the `INNER` tensors, and the fields of a `Packed` for each layer.
    """
    *firsts, down = plan.layers
    inner: list[Maybe] = [None, None]
    packed: list[Maybe] = []
    for i, layer in enumerate(firsts):
        inner[i], *parts = passes.multiply_bounded(
            layer, layer.fp8, x, scale, *held[6 * i : 6 * i + 6]
        )
        packed += parts
    wanted = Wanted(not down.fp8, Forms(cast=down.fp8))
    (hidden,) = BACKENDS[down.backend].activate(plan.activation, inner[0], inner[1], wanted)
    operand = hidden.prepared.cast if down.fp8 else hidden.plain
    y, *parts = passes.multiply(down, operand, hidden.scale, *held[-6:])
    saved = [part for it in inner for part in (saves_inner(plan) and it) or (None, None)]
    return y, *saved, *packed, *parts


def saves_inner(plan: MlpPlan) -> bool:
    down = plan.layers[-1]
    return down.input_grad is not None or down.weight_grad is not None


def backward(plan: MlpPlan, grad: Tensor, grad_scale: Maybe, *saved: Maybe) -> tuple[Maybe, ...]:
    """`saved` has the `SAVED` tensors, then the last four arguments of `passes.backward` for each
    layer. Gives the gradients of the input, of each weight, and of each bias.
    """
    x, x_scale, source, source_amax, factor, factor_amax, *flat = saved
    held = [flat[i : i + 4] for i in range(0, len(flat), 4)]
    first, down = plan.layers[0], plan.layers[-1]
    backend, outer = (
        BACKENDS[down.backend],
        passes.prepare_gradient(down, passes.as_matrix(grad), grad_scale),
    )

    hidden, hidden_scale, inner = None, None, []
    if saves_inner(plan):
        for_hidden = None
        if down.input_grad is not None:
            sparse, scale, mask, _ = held[-1]
            for_hidden = passes.dgrad(down, outer, None, sparse, scale, mask, down.fp8)
        for_weight = down.weight_grad is not None
        again, *inner = backend.activate(
            plan.activation,
            WithAmax(source.contiguous(), source_amax),
            None if factor is None else WithAmax(factor.contiguous(), factor_amax),
            Wanted(for_weight and not down.fp8, Forms(cast_t=for_weight and down.fp8)),
            for_hidden,
            passes.gradient_forms(first),
        )
        hidden, hidden_scale = again.prepared.cast_t if down.fp8 else again.plain, again.scale

    by_layer: list[Any] = [(None, None)] * len(held)
    by_layer[-1] = passes.parameter_gradients(
        down, outer, hidden, hidden_scale, None, *held[-1][2:]
    )
    inputs = []
    for i, it in enumerate(inner):
        by_layer[i] = passes.parameter_gradients(first, it, x, x_scale, None, *held[i][2:])
        if plan.input_grad is not None:
            inputs.append(passes.dgrad(first, it, None, *held[i][:3]).values)
    weights, biases = zip(*by_layer, strict=True)
    if plan.input_grad is None:
        return None, *weights, *biases
    grad_x = (
        backend.add(inputs[0], inputs[1], plan.input_grad)
        if inputs[1:]
        else inputs[0].to(plan.input_grad)
    )
    return grad_x.view(*grad.shape[:-1], first.in_features), *weights, *biases
