"""Sums over tokens, a few at a time, so that no logits are ever held whole in fp32."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import backends
from lightning_sp24.backends import kernels

CHUNK_ENTRIES = 1 << 24


@torch.compiler.disable
def divergence(
    student: Tensor, teacher: Tensor, counted: Tensor, temperature: float, backend: str
) -> Tensor:
    """Of the student from the teacher (Kullback-Leibler), over the `counted` rows.

    It is scaled by the squared temperature, so that its gradient is as large as a cross-entropy's.
    """
    rows = student.flatten(0, -2), teacher.flatten(0, -2), counted.flatten()
    return _Divergence.apply(*(it.to(student.device) for it in rows), temperature, backend)


@torch.no_grad()
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    chunks = _chunks(logits.flatten(0, -2), labels.flatten())
    return torch.stack([F.cross_entropy(x.float(), y, reduction="sum") for x, y in chunks]).sum()


class _Divergence(torch.autograd.Function):
    """Forward has both distributions at hand, so it keeps the gradient in place of them."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        teacher: Tensor,
        counted: Tensor,
        temperature: float,
        backend: str,
    ) -> Tensor:
        compute = kernels.divergence if _suits_kernel(student, teacher, backend) else _in_chunks
        by_row, gradient = compute(student, teacher, counted, temperature)
        ctx.save_for_backward(gradient)
        ctx.temperature = temperature
        return by_row.sum() * temperature**2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.saved_tensors[0] * (upstream * ctx.temperature), None, None, None, None


def _suits_kernel(student: Tensor, teacher: Tensor, backend: str) -> bool:
    return student.numel() > 0 and all(
        type(it) is Tensor and backends.for_masks(backend, it.device, it.dtype) == "native"
        for it in (student, teacher)
    )


def _in_chunks(
    student: Tensor, teacher: Tensor, counted: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """What `kernels.divergence` computes."""
    sums, gradient = [], torch.empty_like(student)
    for own, theirs, counts, out in _chunks(student, teacher, counted[:, None], gradient):
        # In place, as passes over the vocabulary are much of a small model's step.
        log_own, log_theirs = (
            F.log_softmax(x if temperature == 1 else x / temperature, 1, dtype=torch.float32)
            for x in (own, theirs)
        )
        target = log_theirs.exp()
        # A banned class gives NaN. One that the logits had is in all of its row's gradient.
        by_row = log_theirs.sub_(log_own).mul_(target).nansum(1, keepdim=True)
        torch.sub(log_own.exp_(), target, out=out)
        # Selected and not multiplied: padding can hold NaN.
        sums.append(torch.where(counts, by_row + 0 * out[:, :1], 0))
        out.masked_fill_(~counts, 0)
    return torch.cat(sums).flatten(), gradient


def _chunks(matrix: Tensor, *by_row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(CHUNK_ENTRIES // matrix.shape[1], 1)
    return zip(*(it.split(rows) for it in (matrix, *by_row)), strict=True)
