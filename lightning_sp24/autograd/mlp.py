"""A whole MLP's plan and passes, composed of its layers'.

They are (up, down) in `down(act(up(x)))`, or (gate, up, down) in `down(act(gate(x)) * up(x))`.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.activations import Activation
from lightning_sp24.autograd import passes
from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.autograd.passes import Maybe
from lightning_sp24.autograd.plan import Facts, Plan, make_plan
from lightning_sp24.backends import BACKENDS

SAVED = 6
"""The input and its scale, the activation's input and factor, then its output and that's scale."""


class MlpPlan(NamedTuple):
    layers: tuple[Plan, ...]
    activation: Activation
    input_grad: torch.dtype | None
    replays: bool


@functools.lru_cache(maxsize=8192)
def plan_for(
    activation: Activation,
    x: Facts,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    training: bool,
    *layers: tuple[LayerConfig, Facts, Facts | None, bool],
) -> MlpPlan | None:
    """None if the layers have to run one by one. The last of each one's entries is `caches`."""
    if not math.prod(x[0]) or not all(_takes_part(it) for it, *_ in layers):
        return None

    def plan(config: LayerConfig, weight: Facts, bias: Any, caches: bool, input: Facts) -> Plan:
        return make_plan(config, input, weight, bias, autocast, grad_enabled, caches, training)

    *firsts, last = layers
    first, *others = (plan(*layer, x) for layer in firsts)
    hidden_learns = any((first.input_grad, first.weight_grad, first.bias_grad))
    hidden = torch.Size((*x[0][:-1], first.out_features)), first.dtype, x[2], hidden_learns
    down = plan(*last, hidden)
    is_whole_vectors = all(it > 0 and it % 8 == 0 for it in (first.in_features, down.in_features))
    if others not in ([], [first]) or not is_whole_vectors or first.backend == "cusparselt":
        return None
    if (first.backend, first.fp8) != (down.backend, down.fp8):
        return None
    if not (first.fp8 or (first.prunes and down.prunes)):
        return None
    input_grad = first.input_grad
    if others and input_grad:  # the two parts are cast as they are added
        first = first._replace(input_grad=first.dtype)
    plans = *[first] * len(firsts), down
    return MlpPlan(plans, activation, input_grad, first.replays and down.replays)


def _takes_part(config: LayerConfig) -> bool:
    return config.target == "weight" if config.enabled else config.dense_fp8


def forward(plan: MlpPlan, x: Tensor, *held: Maybe) -> tuple[Maybe, ...]:
    """`held` has the last six arguments of `passes.forward` for each layer.

    Gives the output, the `SAVED` tensors, and the fields of a `Packed` for each layer.
    """
    first, down = plan.layers[0], plan.layers[-1]
    operand, saved_x, scale = passes.cast_dense(first, x)
    inner: list[Maybe] = [None, None]
    packed: list[Maybe] = []
    for i in range(len(plan.layers) - 1):
        result, *parts = passes.multiply(first, operand, scale, *held[6 * i : 6 * i + 6])
        inner[i] = result.view(*x.shape[:-1], first.out_features)
        packed += parts
    hidden = BACKENDS[first.backend].activate(plan.activation, *inner)
    y, saved_hidden, hidden_scale, *parts = passes.forward(down, hidden, *held[-6:])
    if down.input_grad is None:
        inner = [None, None]
    return y, saved_x, scale, *inner, saved_hidden, hidden_scale, *packed, *parts


def backward(plan: MlpPlan, grad: Tensor, *saved: Maybe) -> tuple[Maybe, ...]:
    """`saved` has the `SAVED` tensors, then the last four arguments of `passes.backward` for each
    layer. Gives the gradients of the input, of each weight, and of each bias.
    """
    x, scale, source, factor, hidden, hidden_scale, *held = saved
    first, down, count = plan.layers[0], plan.layers[-1], len(plan.layers)
    backend = BACKENDS[first.backend]
    by_layer: list[Any] = [(None, None, None)] * count
    by_layer[-1] = passes.backward(down, grad, None, hidden, hidden_scale, *held[-4:])
    if down.input_grad is not None:
        inner: Any = backend.activation_gradients(plan.activation, by_layer[-1][0], source, factor)
        for i in reversed(range(count - 1)):
            by_layer[i] = passes.backward(first, inner[i], None, x, scale, *held[4 * i : 4 * i + 4])
    inputs, weights, biases = zip(*by_layer, strict=True)
    if count == 3 and plan.input_grad is not None:
        return backend.add(inputs[0], inputs[1], plan.input_grad), *weights, *biases
    return inputs[0], *weights, *biases
