"""Casting the input of attention's query, key and value once, for all three.

That is right only if nothing writes to the input between their calls, which a write to `.data`
would do unseen. So they share it only inside a known `forward`, and only while they have no hooks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_sp24.conversion.blocks import is_known_attention
from lightning_sp24.conversion.lora import base_of
from lightning_sp24.conversion.override import Override
from lightning_sp24.nn.guards import Guards
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights.layer_state import KeptCast


class _SharingForward(Override):
    def __init__(self, attention: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__(attention, "forward")
        self._cast, self._guards = KeptCast(), guards_of(attention, layers)
        for layer in layers:
            base_of(layer).sp24.shared_input = self._cast

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiler finds the common cast by itself
            return self.call_own(*args, **kwargs)
        self._cast.is_open = self._guards.hold()
        try:
            return self.call_own(*args, **kwargs)
        finally:
            self._cast.is_open = False
            self._cast.clear()


def guards_of(attention: nn.Module, layers: Sequence[nn.Module]) -> Guards:
    """While these hold, nothing but a known attention's own code runs between its layers' calls."""
    guards = Guards()
    guards.pin_attribute(type(attention), "forward")
    guards.expect_item(vars(attention), "_modules", dict(attention._modules))
    for layer in layers:
        guards.expect_plain_call(layer)
    return guards


def share_inputs(model: nn.Module) -> list[Override]:
    overrides: list[Override] = []
    for attention in filter(is_known_attention, model.modules()):
        layers = [part for part in attention.children() if isinstance(base_of(part), SparseLayer)]
        if len(layers) > 2:
            overrides.append(_SharingForward(attention, layers))
    return overrides
