"""A head's cross-entropy, from its logits as they are. With T tokens and V classes:

    forward   loss = log(sum(exp(logits))) - the label's logit      [T, V] gives [T]
    backward  g = softmax(logits) - the label's indicator           [T, V]

Most of g lies in a few classes, so its unbiased 2:4 estimates lose next to nothing. One kernel
writes them for the head's dgrad and wgrad, and g itself is never stored. The logits keep their own
place in the autograd graph, for whatever else reads them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import CrossEntropy, Forms
from lightning_sp24.core import linear, operands
from lightning_sp24.core.function import NO_SECOND_DERIVATIVE
from lightning_sp24.core.gemms import MVUE, Gemm, Gemms
from lightning_sp24.core.linear import Layer, weight_grad_dtype
from lightning_sp24.core.operands import Operands, Saved
from lightning_sp24.core.records import Flat
from lightning_sp24.internals import pytorch

_ESTIMATE = Gemm("gradient", MVUE)
_GEMMS = Gemms(Gemm(), _ESTIMATE, _ESTIMATE, training_only=True)


class Head(NamedTuple):
    """The call of a linear layer that gave the logits. `CrossEntropy` explains the numbers."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    slope: float = 1.0
    curvature: float = 0.0


def cross_entropy(
    logits: Tensor, labels: Tensor, counted: Tensor, backend: str, head: Head | None
) -> Tensor:
    """Each token's loss, or 0 unless it is `counted`. Without a `head`, the gradient is exact."""
    return _CrossEntropy.apply(backend, labels.where(counted, 0), counted, logits, *head or ())


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, labels: Tensor, counted: Tensor, logits: Tensor, *head: Any
    ) -> Tensor:
        matrix = logits.view(len(labels), -1)
        log_sums = BACKENDS[backend].log_sum_exp(matrix, counted)
        ctx.backend, ctx.derivative = backend, head[3:]
        ctx.save_for_backward(logits, log_sums, labels, counted, *head[:3])
        return (log_sums - matrix.gather(1, labels.unsqueeze(1)).squeeze(1)).where(counted, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Flat:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        logits, log_sums, labels, counted, *head = ctx.saved_tensors
        loss = CrossEntropy(logits.view(len(labels), -1), log_sums, labels, grad.where(counted, 0))
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        # A hook on the logits, or `torch.autograd.grad`, may want the gradient to pass by there.
        if head and pytorch.is_whole_backward() and not pytorch.is_gradient_watched(logits):
            loss = CrossEntropy(*loss[:4], *ctx.derivative)
            needed = ctx.needs_input_grad[4:7]
            layer = _as_layer(ctx.backend, logits.dtype, head[1], needed)
            forms = Forms(top=needed[0], estimate=needed[1], column_sums=needed[2])
            written = BACKENDS[ctx.backend].loss_gradient(loss, forms)
            grad_y = operands.as_operands(layer.gradient, written, *loss.logits.shape)
            del logits, loss  # the step's peak memory comes next
            ctx.maybe_clear_saved_tensors()
            gradients[4:7] = _through_head(layer, grad_y, *head[:2])
        else:
            exact = BACKENDS[ctx.backend].loss_gradient(loss, Forms(plain=True)).plain
            gradients[3] = operands.required(exact).view(logits.shape)
        return tuple(gradients)


def _as_layer(backend: str, dtype: torch.dtype, weight: Tensor, needed: Sequence[bool]) -> Layer:
    wide, (classes, features) = weight_grad_dtype(weight.dtype, dtype), weight.shape
    return Layer(
        _GEMMS,
        backend,
        dtype,
        classes,
        features,
        experts=0,
        transposed=False,
        repacks=True,
        keeps_weight=False,
        counts_as_sparse=True,
        input_grad=dtype if needed[0] else None,
        weight_grad=wide if needed[1] else None,
        bias_grad=wide if needed[2] else None,
    )


def _through_head(layer: Layer, grad: Operands, x: Tensor, weight: Tensor) -> Flat:
    """The gradients of the head's input, weight and bias."""
    grad_x = grad_weight = None
    if layer.input_grad is not None:
        grad_x = linear.dgrad(layer, grad, Saved(weight)).view(x.shape)
    if layer.weight_grad is not None:
        columns = operands.columns_of(layer.input, Saved(x), (grad.tokens, layer.in_features))
        grad_weight = linear.wgrad(layer, grad, columns, None)
    return grad_x, grad_weight, grad.column_sums
