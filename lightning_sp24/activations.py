"""The activations that a fused MLP can compute."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_aten = torch.ops.aten

# Their modules keep no state, and use no source of chance but torch's generator.
_TRUSTED_MODULES = ("torch.nn.modules.activation", "transformers.activations")


class Activation(IntEnum):
    """The values are those of `Sp24Activation`."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    SQUARED_RELU = 4

    def of(self, x: Tensor) -> Tensor:
        if self is Activation.SILU:
            return F.silu(x)
        if self in (Activation.GELU, Activation.GELU_TANH):
            return F.gelu(x, approximate=self._approximation)
        return x.relu() if self is Activation.RELU else x.relu() * x.relu()

    def backward(self, grad: Tensor, x: Tensor) -> Tensor:
        if self is Activation.SILU:
            return _aten.silu_backward(grad, x)
        if self in (Activation.GELU, Activation.GELU_TANH):
            return _aten.gelu_backward(grad, x, approximate=self._approximation)
        return _aten.threshold_backward(grad if self is Activation.RELU else grad * 2 * x, x, 0)

    def bounds(self, amax: Tensor) -> tuple[Tensor, Tensor | float]:
        """On the magnitudes of the value and of the slope, for inputs up to `amax`."""
        if self is Activation.SQUARED_RELU:
            return amax * amax, 2 * amax
        return amax, 1.13

    @property
    def _approximation(self) -> str:
        return "tanh" if self is Activation.GELU_TANH else "none"


def identify(function: Callable[..., Any]) -> Activation | None:
    """By its values, from far below a clipped variant's limits to far above them."""
    if isinstance(function, nn.Module):
        if type(function).__module__ not in _TRUSTED_MODULES or function.state_dict():
            return None
        function = function.forward  # without its hooks
    magnitudes = torch.logspace(-3, 4, 64, dtype=torch.float64, device="cpu")
    x = torch.cat((-magnitudes, magnitudes)).unsqueeze(0)
    with torch.random.fork_rng(devices=[]):
        try:
            y = function(x.clone())
        except (IndexError, RuntimeError, TypeError):  # it is not element-wise
            return None
    matches = (it for it in Activation if y.shape == x.shape and y.allclose(it.of(x), 1e-8, 1e-8))
    return next(matches, None)
