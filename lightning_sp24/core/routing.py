"""Sorting a batch's tokens by expert, and the way back, for experts that do not run fused.

Nothing here waits for the GPU, and no sum depends on the order in which threads finish.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.base import WithAmax
from lightning_sp24.backends.grouped import GROUPED, ReferenceGrouped, Routing


def sort_choices(chosen: Tensor, experts: int, multiple: int) -> Routing:
    """Sort `chosen`, [tokens, active], by expert. An index that no expert has stands for none.

    Each expert's rows are padded to a `multiple`. There is room for the worst case, so that no
    shape depends on the indices.
    """
    count, flat = chosen.numel(), chosen.flatten().int()
    most_padding = min(experts, count) * (multiple - 1)
    rows = max((count + most_padding + multiple - 1) // multiple, 1) * multiple
    expert_of, order = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
    all_experts = torch.arange(experts + 1, dtype=flat.dtype, device=flat.device)
    starts = torch.searchsorted(expert_of, all_experts, out_int32=True)
    padded = (starts.diff() + (multiple - 1)) // multiple * multiple
    ends = padded.cumsum(0, dtype=torch.int32)
    padding_before = (F.pad(ends, (1, 0)) - starts)[expert_of]
    places = torch.arange(count, dtype=flat.dtype, device=flat.device) + padding_before
    is_real = expert_of < experts
    choices = flat.new_full((rows,), -1).scatter_(0, places.long(), order.int().where(is_real, -1))
    places = torch.empty_like(flat).scatter_(0, order, places.where(is_real, -1))
    return Routing(ends, choices, places.view(chosen.shape))


class Gather(torch.autograd.Function):
    """From the tokens to the sorted rows."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routing: Routing, backend: str) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(*routing)
        rows: Any = _grouped(backend, tokens).gather(WithAmax(tokens.contiguous(), None), routing)
        return _afresh(rows.plain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grouped, routing = _grouped(ctx.backend, grad), Routing(*ctx.saved_tensors)
        return grouped.combine(grad.contiguous(), routing, None, grad.dtype), None, None


class Combine(torch.autograd.Function):
    """From the sorted rows to each token's sum of them. The scores are fp32 at least."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        scores: Tensor | None,
        routing: Routing,
        backend: str,
        dtype: torch.dtype,
    ) -> Tensor:
        rows = rows.contiguous()
        ctx.backend, ctx.dtype = backend, rows.dtype
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, scores, *routing)
        return _afresh(_grouped(backend, rows).combine(rows, routing, scores, dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, scores, *indices = ctx.saved_tensors
        grad, routing = grad.to(ctx.dtype).contiguous(), Routing(*indices)
        grouped = _grouped(ctx.backend, grad)
        weights = None if scores is None else WithAmax(scores, None)
        grad_rows = grouped.gather(WithAmax(grad, None), routing, weights).plain
        grad_scores = None if rows is None else grouped.score_gradients(rows, routing, grad)
        return grad_rows, grad_scores, None, None, None


def _grouped(backend: str, matrix: Tensor) -> ReferenceGrouped:
    """The backend for an eager matrix that fits it, or the reference, which a compiler fuses."""
    fits_kernels = matrix.itemsize == 2 and matrix.shape[1] % 8 == 0 and ops.is_eager(matrix)
    return GROUPED[backend if fits_kernels else "reference"]


def _afresh(result: Tensor) -> Tensor:
    """A new tensor: compiled by torch 2.11, a result that a no-op returned gets no gradient."""
    return result.detach()
