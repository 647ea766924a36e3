"""Calling converted layers: one alone, siblings, those of an MLP, or those of experts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends.grouped import Routing
from lightning_sp24.core import function
from lightning_sp24.core.operands import Cast
from lightning_sp24.core.plan import Facts, Plan, cached_plan, make_plan
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.weights.layer_state import LayerState

_NO_CAST = Cast()
Lora = tuple[int, Tensor, Tensor, float, float]
"""An adapter: the index of its layer in the block, A, B, its scaling, and its rate of dropout."""


def call(
    states: Sequence[LayerState],
    x: Tensor,
    parameters: Sequence[Any],
    is_eager: bool,
    activation: Activation | None = None,
    routing: Routing | None = None,
    scores: Tensor | None = None,
    adapters: Sequence[Lora] = (),
    is_joined: bool = False,
) -> Any:
    """Run a block, unless `make_plan` gives None. `parameters` are each layer's weight and bias.

    Siblings give a tuple of their outputs, and take eager calls only.

    A CPU-bound step pays for every line here, so this builds plain tuples.
    """
    requests, usages, casts, reuses = [], [], [], False
    for state, weight, bias in zip(states, parameters[::2], parameters[1::2], strict=True):
        gemms, keeps = state.gemms, False
        if is_eager and state.packed is not None and state.packed.is_open:
            reuses, keeps = True, state.is_recomputed and not ops.is_in_backward()
        how = gemms, state.config.backend, state.transposed, state.repacks, keeps
        requests.append((*how, facts(weight), None if bias is None else facts(bias)))
        usages.append(state.usage)
        has_mask = state.mask is not None and gemms.masks_gradient_of("weight")
        casts.append(Cast(mask=state.mask) if has_mask else _NO_CAST)
    plan = plan_for(x, requests, is_eager, activation, routing, scores, adapters, is_joined)
    if plan is None:
        return None
    tensors = [*_flat(adapters, plan, x, is_eager), *parameters] if adapters else parameters
    if not is_eager:
        constants: function.Call = usages, [_NO_CAST, *casts], routing, []
        return function.traced(plan, constants, x, scores, *tensors)

    if reuses:
        _reuse_packed(plan, states, parameters[::2], adapters, casts)
    kept: list[Cast] = []
    arguments = (usages, [_NO_CAST, *casts], routing, kept), x, scores, *tensors
    if activation is not None and routing is None and ops.is_in_backward():
        # Checkpointing ends a recomputation by an exception, once it has the last saved tensor.
        skips, states[-1].ended_recomputation = states[-1].ended_recomputation, True
        y = function.eager(plan._replace(skips_output=skips), *arguments)
        states[-1].ended_recomputation = False
        if skips:  # this time it goes on, and needs the output after all
            y.data.copy_(torch.no_grad()(function.eager)(plan, *arguments))
        return y
    y = function.eager(plan, *arguments)
    if kept:
        _keep(plan, states, parameters[::2], adapters, kept)
    return y


def plan_for(
    x: Tensor,
    requests: Sequence[tuple[Any, ...]],
    is_eager: bool,
    activation: Activation | None,
    routing: Routing | None,
    scores: Tensor | None,
    adapters: Sequence[Lora] = (),
    is_joined: bool = False,
) -> Plan | None:
    """The plan of a call, cached if it is eager. Each request has the fields of a `Request`."""
    routes = routing is not None and activation is not None
    scores_learn = (scores is not None and scores.requires_grad) if routes else None
    input = x.shape, x.dtype, (device := x.device), x.requires_grad
    modes = autocast_on(device), torch.is_grad_enabled()
    make = cached_plan if is_eager else make_plan
    beside = [(index, facts(a), facts(b), rate > 0) for index, a, b, _, rate in adapters]
    return make(input, *modes, activation, is_joined, scores_learn, tuple(beside), *requests)


def facts(tensor: Tensor) -> Facts:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _flat(adapters: Sequence[Lora], plan: Plan, x: Tensor, is_eager: bool) -> list[Tensor | None]:
    """The fields of each `Adapter`. Dropout takes the draws from torch's stream that PEFT would."""
    tensors: list[Tensor | None] = []
    for index, a, b, scaling, rate in adapters:
        layer, kept = plan.layers[index], None
        if rate > 0:
            blank = a.new_empty((math.prod(x.shape[:-1]), layer.in_features))
            kept = torch.native_dropout(blank, rate, True)[1].to(layer.dtype)
        tensors += a, b, (_cached if is_eager else _scalar)(scaling / (1 - rate), x.device), kept
    return tensors


def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


_cached = functools.lru_cache(maxsize=1024)(torch.inference_mode(False)(_scalar))


def _reuse_packed(
    plan: Plan,
    states: Sequence[LayerState],
    weights: Sequence[Tensor],
    adapters: Sequence[Lora],
    casts: list[Cast],
) -> None:
    """Give a call that backward repeats the packed weights of its first run, and drop them."""
    is_repeat = ops.is_in_backward()
    for index, state in enumerate(states):
        if state.packed is not None:
            if is_repeat:
                packed = state.packed.get(weights[index], _terms(plan, index, adapters))
                casts[index], state.is_recomputed = packed or casts[index], True
            state.packed.clear()


def _keep(
    plan: Plan,
    states: Sequence[LayerState],
    weights: Sequence[Tensor],
    adapters: Sequence[Lora],
    kept: list[Cast],
) -> None:
    for index, state in enumerate(states):
        if plan.layers[index].keeps_weight and state.packed is not None:
            state.packed.set(weights[index], _terms(plan, index, adapters), kept.pop(0))


def _terms(plan: Plan, index: int, adapters: Sequence[Lora]) -> object:
    """What a weight's cast depends on besides the weight. DPO switches adapters in between."""
    if index not in plan.merged:
        return plan.layers[index][:3]
    _, a, b, scaling, _ = adapters[plan.adapted.index(index)]
    return plan.layers[index][:3], id(a), id(b), scaling
