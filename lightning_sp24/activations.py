"""The activations that a fused MLP can compute."""

from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


class Activation(IntEnum):
    """An activation that the kernels have. The values are those of `Sp24Activation`."""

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

    @property
    def makes_zeros(self) -> bool:
        return self in (Activation.RELU, Activation.SQUARED_RELU)

    @property
    def _approximation(self) -> str:
        return "tanh" if self is Activation.GELU_TANH else "none"
