"""The divergence from the teacher, computed so that no logits are ever held whole in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import backends
from lightning_sp24.backends import kernels

# As in Adaptive Sparse Training (arXiv:2407.20584).
TEACHERS_WEIGHT, TEMPERATURE = 2 / 3, 2.0
OVER_USERS = TEACHERS_WEIGHT / (1 - TEACHERS_WEIGHT)
CHUNK_ENTRIES = 1 << 24


def weigh(labelled: Tensor, real: Tensor | None, is_mean: bool) -> tuple[Tensor, Tensor]:
    """The rows that count, and a factor from all labelled rows' weight to one row's gradient."""
    counted = labelled if real is None else labelled & real
    rows = (counted if is_mean else labelled).sum().clamp(min=1)
    return counted, TEMPERATURE * OVER_USERS / rows


@torch.compiler.disable
def divergence(
    student: Tensor, teacher: Tensor, counted: Tensor, temperature: float, backend: str
) -> Tensor:
    """The student's Kullback-Leibler divergence from the teacher, summed over `counted` rows.

    It is scaled by the squared temperature, so that its gradient is as large as a cross-entropy's.
    """
    total, gradient = with_gradient(student, teacher, counted, temperature, backend)
    return _Precomputed.apply(student, total, gradient, temperature)


@torch.no_grad()
def with_gradient(
    student: Tensor, teacher: Tensor, counted: Tensor, temperature: float, backend: str
) -> tuple[Tensor, Tensor]:
    """The `divergence`, and its gradient over the temperature, in the student's shape."""
    if student.shape != teacher.shape:
        raise ValueError(
            f"The student has {student.shape[-1]} classes, and the teacher {teacher.shape[-1]}. "
            "Use a teacher with the same vocabulary."
        )
    compute = kernels.divergence if _suits_kernel(student, teacher, backend) else _in_chunks
    rows = student.flatten(0, -2), teacher.to(student.device).flatten(0, -2), counted.flatten()
    by_row, gradient = compute(*rows, temperature)
    return by_row.sum() * temperature**2, gradient.reshape_as(student)


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, total: Tensor, gradient: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.factor = factor
        return total.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * (upstream * ctx.factor), None, None, None


def _suits_kernel(student: Tensor, teacher: Tensor, backend: str) -> bool:
    return student.numel() > 0 and all(
        type(side) is Tensor and backends.for_masks(backend, student.device, side.dtype) == "native"
        for side in (student, teacher)
    )


def _in_chunks(
    student: Tensor, teacher: Tensor, counted: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each row's divergence and the gradient, as `kernels.divergence` gives them."""
    sums, gradient = [], torch.empty_like(student)
    rows = max(CHUNK_ENTRIES // student.shape[1], 1)
    chunks = (whole.split(rows) for whole in (student, teacher, counted[:, None], gradient))
    for ours, theirs, counts, out in zip(*chunks, strict=True):
        # In place, as passes over the vocabulary are much of a small model's step.
        log_ours, log_theirs = (
            F.log_softmax(x if temperature == 1 else x / temperature, 1, dtype=torch.float32)
            for x in (ours, theirs)
        )
        target = log_theirs.exp()
        # A banned class gives NaN. One that the logits had is in all of its row's gradient.
        by_row = log_theirs.sub_(log_ours).mul_(target).nansum(1, keepdim=True)
        torch.sub(log_ours.exp_(), target, out=out)
        # Selected and not multiplied: padding can hold NaN.
        sums.append(torch.where(counts, by_row + 0 * out[:, :1], 0))
        out.masked_fill_(~counts, 0)
    return torch.cat(sums).flatten(), gradient
