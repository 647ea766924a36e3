"""Running attention's query, key and value as one block, ahead of the code that asks for them.

That is right only if nothing writes to their input in between, which a write to `.data` would do
unseen. So it happens only inside a known `forward`, and only while the layers have no hooks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import blocks
from lightning_sp24.conversion.lora import base_of
from lightning_sp24.conversion.override import Override
from lightning_sp24.nn.guards import Guards
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.mlp import FusedLayers


class _JointProjections(Override):
    def __init__(self, attention: nn.Module, layers: list[Any], argument: str) -> None:
        super().__init__(attention, "forward")
        self._argument, self._guards = argument, guards_of(attention, layers)
        self._states = [base_of(layer).sp24 for layer in layers]
        self._block = FusedLayers([Override.of(layer) or layer for layer in layers], None, None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a compiler finds the common cast by itself
            return self.call_own(*args, **kwargs)
        x = args[0] if args else kwargs.get(self._argument)
        if type(x) is Tensor and self._guards.hold():
            self._compute(x)
        try:
            return self.call_own(*args, **kwargs)
        finally:
            for state in self._states:
                state.ready = None

    def _compute(self, x: Tensor) -> None:
        for state, output in zip(self._states, self._block.as_one(x) or (), strict=False):
            state.ready = x, output


def guards_of(attention: nn.Module, layers: Sequence[nn.Module]) -> Guards:
    """While these hold, nothing but a known attention's own code runs between its layers' calls."""
    guards = Guards()
    guards.pin_attribute(type(attention), "forward")
    guards.expect_item(vars(attention), "_modules", dict(attention._modules))
    for layer in layers:
        guards.expect_plain_call(layer)
    return guards


def join_projections(model: nn.Module) -> list[Override]:
    overrides: list[Override] = []
    for attention in filter(blocks.is_known_attention, model.modules()):
        argument, names = blocks.readers_of_argument(attention)
        layers = [getattr(attention, name) for name in names]
        if layers[1:] and all(
            type(base_of(part)).forward is SparseLayer.forward for part in layers
        ):
            overrides.append(_JointProjections(attention, layers, argument))
    return overrides
