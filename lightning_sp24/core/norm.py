"""RMSNorm and LayerNorm along the last axis, as one kernel each way, in fp32 throughout:

    y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias

Backward needs only x and the weight, as it finds the mean and the variance again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends import BACKENDS, program
from lightning_sp24.backends.base import Norm
from lightning_sp24.core.function import in_memory
from lightning_sp24.core.records import Flat


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, how: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> Any:
        ctx.backend, ctx.how = backend, how
        ctx.save_for_backward(x, weight)
        return _run(_forward, (backend, how), x, weight, bias)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Flat:
        # Plain torch operations have a second derivative, and take any kind of gradient.
        is_plain = not torch.is_grad_enabled() and ops.all_eager(grad)
        backend, grad = (ctx.backend, in_memory(grad)) if is_plain else ("reference", grad)
        static = backend, ctx.how, ctx.needs_input_grad[3:]
        return None, None, *_run(_backward, static, grad, *ctx.saved_tensors)


normalize = super(torch.autograd.Function, _Normalize).apply  # type: ignore[misc]
"""Takes the backend, a `Norm`, a contiguous x, the weight and the bias. It is for eager calls."""


def _forward(static: tuple[str, Norm], x: Tensor, *parameters: Tensor | None) -> Flat:
    return BACKENDS[static[0]].normalize(static[1], x, *parameters), None


def _backward(
    static: tuple[str, Norm, tuple[bool, bool]], grad: Tensor, x: Tensor, weight: Tensor | None
) -> Flat:
    backend, how, needed = static
    return BACKENDS[backend].norm_gradients(how, x.contiguous(), weight, grad, needed)


def _run(function: Callable[..., Flat], static: tuple[Any, ...], *tensors: Tensor | None) -> Flat:
    if static[0] == "native":
        return program.replay(function, static, *tensors)
    return function(static, *tensors)
