"""The divergence from the teacher, computed so that no logits are ever held whole in fp32."""

import torch
from torch import Tensor

from lightning_sp24 import backends
from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import Loss, Term
from lightning_sp24.backends.kernels import SOURCE_DTYPES
from lightning_sp24.conversion.head import estimating_head
from lightning_sp24.core import head

# As in Adaptive Sparse Training (arXiv:2407.20584).
TEACHERS_WEIGHT, TEMPERATURE = 2 / 3, 2.0
OVER_USERS = TEACHERS_WEIGHT / (1 - TEACHERS_WEIGHT)


def weigh(labelled: Tensor, real: Tensor | None, is_mean: bool) -> tuple[Tensor, Tensor]:
    """The rows that count, and a factor from all labelled rows' weight to one row's gradient."""
    counted = labelled if real is None else labelled & real
    rows = (counted if is_mean else labelled).sum().clamp(min=1)
    return counted, TEMPERATURE * OVER_USERS / rows


@torch.compiler.disable
def divergence(student: Tensor, teacher: Tensor, counted: Tensor, requested: str) -> Tensor:
    """The student's Kullback-Leibler divergence from the teacher, summed over `counted` rows."""
    targets, backend = _targets(student, teacher), _backend(student, teacher, requested)
    source = estimating_head(student, backend, requested)
    return head.token_losses(student, targets, counted.flatten(), backend, source).sum()


@torch.no_grad()
def term(
    student: Tensor, teacher: Tensor, counted: Tensor, weights: Tensor, requested: str
) -> tuple[Tensor, Term]:
    """The `divergence` at the temperature, and the term that gives its gradient these `weights`.

    It is scaled by the squared temperature, so that its gradient is as large as a cross-entropy's.
    """
    targets, backend = _targets(student, teacher), BACKENDS[_backend(student, teacher, requested)]
    rows = head.as_rows(student), targets, counted.flatten()
    by_row, log_sums = backend.divergence(*rows, TEMPERATURE)
    weights = weights.to(by_row.dtype).where(counted, 0).flatten()
    return by_row.sum() * TEMPERATURE**2, Term(targets, log_sums, weights, TEMPERATURE)


@torch.no_grad()
def gradient(student: Tensor, taught: Term, requested: str) -> Tensor:
    """What a `term` adds to the gradient of the student's logits."""
    backend = _backend(student, taught.targets, requested)
    loss = Loss(head.as_rows(student), None, taught)
    return head.exact_gradient(loss, backend).view(student.shape)


def _targets(student: Tensor, teacher: Tensor) -> Tensor:
    """The teacher's logits as rows, in a dtype that the kernels read."""
    if student.shape[-1] != teacher.shape[-1]:
        raise ValueError(
            f"The student has {student.shape[-1]} classes, and the teacher {teacher.shape[-1]}. "
            "Use a teacher with the same vocabulary."
        )
    dtype = teacher.dtype if teacher.dtype in SOURCE_DTYPES else student.dtype
    return teacher.to(student.device, dtype).reshape(student.shape[:-1].numel(), student.shape[-1])


def _backend(student: Tensor, teacher: Tensor, requested: str) -> str:
    is_plain = student.numel() > 0 and type(student) is type(teacher) is Tensor
    return backends.for_masks(requested if is_plain else "reference", student.device, student.dtype)
