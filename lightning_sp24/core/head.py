"""A head's loss, from its logits as they are. With T tokens and V classes:

    forward   loss = log(sum(exp(logits))) - the label's logit      [T, V] gives [T]
    backward  g = softmax(logits) - the label's indicator           [T, V]

For the divergence from a teacher, its softmax takes the place of the indicator.

Most of g lies in a few classes, so its unbiased 2:4 estimates lose next to nothing. One kernel
writes them for the head's dgrad and wgrad, and g itself is never stored. The logits keep their own
place in the autograd graph, for whatever else reads them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Forms, Loss, Term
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
    """The call of a linear layer that gave the logits. `Loss` explains the numbers."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    slope: float = 1.0
    curvature: float = 0.0


def token_losses(
    logits: Tensor, targets: Tensor, counted: Tensor, backend: str, head: Head | None
) -> Tensor:
    """Each token's loss, or 0 unless it is `counted`. Without a `head`, the gradient is exact.

    Labels, [T], give the cross-entropy, and a teacher's logits, [T, V], the divergence.
    """
    return _Loss.apply(backend, targets, counted, logits, *head or ())


def is_cross_entropy(node: Any) -> bool:
    """Whether it is the autograd node of `token_losses` with labels. Such a node has `counted`,
    and adds to its gradient the `Term` that any `teach(logits, weights)` gives.
    """
    return node.name() == "_LossBackward" and node.has_labels


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, targets: Tensor, counted: Tensor, logits: Tensor, *head: Any
    ) -> Tensor:
        ctx.backend, ctx.derivative, ctx.counted, ctx.teach = backend, head[3:], counted, None
        matrix, ctx.has_labels = as_rows(logits), targets.dim() == 1
        if ctx.has_labels:
            targets = targets.where(counted, 0)
            log_sums = BACKENDS[backend].log_sum_exp(matrix, counted)
            losses = (log_sums - matrix.gather(1, targets[:, None])[:, 0]).where(counted, 0)
        else:
            losses, log_sums = BACKENDS[backend].divergence(matrix, targets, counted, 1)
        ctx.save_for_backward(logits, targets, log_sums, *head[:3])
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Flat:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        logits, targets, log_sums, *head = ctx.saved_tensors
        term = Term(targets, log_sums, grad.where(ctx.counted, 0))
        loss = Loss(as_rows(logits), *((term, None) if ctx.has_labels else (None, term)))
        if ctx.teach is not None:
            loss = loss._replace(divergence=ctx.teach(loss.logits, term.weights.abs()))
            # It holds the teacher's logits, which must not live as long as the user's loss.
            ctx.teach = ctx.teach if pytorch.keeps_graph() else None
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if head and _may_skip(logits, head[1]):
            loss = Loss(*loss[:3], *ctx.derivative)
            needed = ctx.needs_input_grad[4:7]
            layer = _as_layer(ctx.backend, logits.dtype, head[1], needed)
            forms = Forms(top=needed[0], estimate=needed[1], column_sums=needed[2])
            written = BACKENDS[ctx.backend].loss_gradient(loss, forms)
            grad_y = operands.as_operands(layer.gradient, written, *loss.logits.shape)
            del logits, targets, term, loss  # the step's peak memory comes next
            ctx.maybe_clear_saved_tensors()
            gradients[4:7] = _through_head(layer, grad_y, *head[:2])
        else:
            gradients[3] = exact_gradient(loss, ctx.backend).view(logits.shape)
        return tuple(gradients)


def as_rows(logits: Tensor) -> Tensor:
    return torch.atleast_2d(logits).flatten(0, -2)


def exact_gradient(loss: Loss, backend: str) -> Tensor:
    return operands.required(BACKENDS[backend].loss_gradient(loss, Forms(plain=True)).plain)


def _may_skip(logits: Tensor, weight: Tensor) -> bool:
    """A hook on the logits, or `torch.autograd.grad`, may want the gradient to pass by there. FSDP2
    may have freed the weight until it does.
    """
    is_wanted = pytorch.is_gradient_watched(logits) or not pytorch.is_whole_backward()
    return not is_wanted and weight.untyped_storage().size() > 0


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
