"""The modules of stacked experts that are known to compute what our grouped GEMMs do."""

import dis
import inspect
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

from lightning_sp24.activations import Activation
from lightning_sp24.nn.guards import Guards, full_name, is_unpatched, unmixed_class
from lightning_sp24.nn.known_activations import identify
from lightning_sp24.weights.stack import gets_sorted_tokens

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"  # act_fn(left half) * right
_ACTIVATIONS = ("torch.nn.modules.activation.", "transformers.")
_METHODS = ("_apply_gate", "_apply_post_expert_norm")
_LAYOUT = ("has_bias", "has_gate", "has_post_expert_norm", "is_transposed", "num_experts")
_STACKS = [f"{name}_proj{part}" for name in ("down", "gate_up", "up") for part in ("", "_bias")]
_REPRODUCED = {*_METHODS, *_LAYOUT, *_STACKS, "_is_expert_parallel", "act_fn", "hidden_size"}


class KnownExperts(NamedTuple):
    """What is known of one module. A copy of the module has to be recognised anew."""

    guards: Guards
    """While these hold, our GEMMs can run with the module's own gate between them."""
    activation: Activation | None
    activation_guards: Guards
    """While these hold too, and there is an `activation`, the whole block can run as one."""


def recognise(parent: nn.Module) -> KnownExperts | str:
    """What is known of a plain, converted or packed module of experts, or why it is unknown."""
    guards, activation_guards = Guards(), Guards()
    cls, act_fn = guards.pin(unmixed_class, parent), guards.pin_attribute(parent, "act_fn")
    if doubt := _doubt_of_code(parent, cls, guards) or _doubt_of_activation(act_fn, guards):
        return f"{cls.__name__} may compute more than its layout says: {doubt}"
    layout = {name: guards.pin_attribute(parent, name) for name in _LAYOUT}
    has_own_gate = hasattr(cls, "_apply_gate") and full_name(cls._apply_gate) != _DEFAULT_GATE
    has_more = has_own_gate or layout["has_bias"] or layout["has_post_expert_norm"]
    activation = None if has_more else identify(act_fn, activation_guards)
    return KnownExperts(guards, activation, activation_guards)


def _doubt_of_code(parent: nn.Module, cls: type[nn.Module], guards: Guards) -> str:
    if not cls.__module__.startswith("transformers.models."):
        return "it is not one of transformers' own classes"
    if not is_unpatched(cls):
        return "its `forward` has been replaced"
    for name in _METHODS:
        method = guards.pin_method(parent, name)
        is_own = method is None or full_name(method) == _DEFAULT_GATE or is_unpatched(cls, name)
        if name in vars(parent) or not is_own:
            return f"its `{name}` has been replaced"
    code = guards.pin_attribute(cls, "forward")
    if not gets_sorted_tokens(parent):
        registry = inspect.getclosurevars(code).nonlocals.get("experts_interface", {})
        known = [run for run in registry.values() if full_name(run).startswith("transformers.")]
        code = registry.get("grouped_mm")
        if code not in known or not guards.pin(_runs_one_of, parent, registry, (None, *known)):
            return "its implementation is not one of transformers' own"
    steps = pairwise(dis.get_instructions(code))
    reads = {after.argval for step, after in steps if step.argrepr.endswith("self")}
    return "" if reads <= _REPRODUCED else f"transformers reads {reads - _REPRODUCED}"


def _runs_one_of(parent: Any, registry: Mapping[str, object], known: tuple[object, ...]) -> bool:
    """Whether it runs a `known` implementation, which `generate` changes. None is its own loop."""
    return registry.get(parent.config._experts_implementation) in known


def _doubt_of_activation(act_fn: object, guards: Guards) -> str:
    """Why `act_fn` might mix tokens, which it gets for all experts at once, with padding."""
    if isinstance(act_fn, nn.Module):
        guards.pin_method(act_fn, "forward")
        is_own = full_name(type(act_fn)).startswith(_ACTIVATIONS) and is_unpatched(type(act_fn))
        is_known = is_own and vars(act_fn).keys().isdisjoint(("forward", "dim"))  # as Softmax has
    else:
        is_known = act_fn is None or identify(act_fn, guards) is not None
    return "" if is_known else "its `act_fn` is not known to treat each token alone"
