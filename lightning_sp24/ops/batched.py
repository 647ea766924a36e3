"""Operations on a whole model's weights at once. On a GPU each is one launch for 128 weights.

Matrices are [out, in], and masks are contiguous. Eager only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.backends import kernels, selection
from lightning_sp24.backends.kernels import Operation
from lightning_sp24.ops.masking import check_mask
from lightning_sp24.rules import Rule

Tensors = Sequence[Tensor]


@torch.no_grad()
def select_masks_(weights: Tensors, out: Tensors, rule: Rule, backend: str) -> None:
    if run_on_kernels(backend, [weights], [out]):
        kernels.over_weights(Operation.SELECT_MASKS, weights, out, rule=rule)
        return
    for weight, mask in zip(weights, out, strict=True):
        mask.copy_(selection.select(weight, rule))


@torch.no_grad()
def add_masked_decay_(
    grads: Tensors,
    weights: Tensors,
    kept: Tensors,
    decay: float,
    backend: str,
    grad_scale: Tensor | None = None,
) -> None:
    """`grad += decay * grad_scale * (1 - M) * weight`."""
    if grad_scale is not None and grads:
        grad_scale = grad_scale.to(grads[0].device, torch.float32)
    if run_on_kernels(backend, [weights, grads], [kept]):
        kernels.over_weights(
            Operation.DECAY, weights, kept, grads=grads, decay=decay, grad_scale=grad_scale
        )
        torch.autograd.graph.increment_version(grads)
        return
    for grad, weight, mask in zip(grads, weights, kept, strict=True):
        wide = weight.to(torch.promote_types(grad.dtype, torch.float32))
        term = (wide if grad_scale is None else wide * grad_scale) * decay
        grad.copy_(grad + term.masked_fill(masks.expand(mask, *grad.shape), 0))


@torch.no_grad()
def tally(weights: Tensors, kept: Tensors, previous: Tensors, backend: str) -> Tensor:
    """A row for each weight: its kept entries, its flipped entries, and the squared norms of the
    kept values and of all values.
    """
    if run_on_kernels(backend, [weights], [kept, previous]):
        return kernels.tally(weights, kept, previous)
    rows = []
    for weight, mask, before in zip(weights, kept, previous, strict=True):
        squares = weight.to(torch.promote_types(weight.dtype, torch.float32)).square()
        parts = squares * masks.expand(mask, *weight.shape), squares
        # Row by row, because one long fp32 sum loses digits on the CPU.
        energies = (part.sum(1).cpu().double().sum() for part in parts)
        rows.append([*map(float, (masks.count(mask), masks.count(mask ^ before), *energies))])
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def run_on_kernels(backend: str, matrices: list[Tensors], compact: list[Tensors]) -> bool:
    """Whether one launch can take these tensors. Raises if a mask does not fit its matrix."""
    for parts in compact:
        for mask, matrix in zip(parts, matrices[0], strict=True):
            check_mask(mask, matrix)
    shapes = [matrix.shape for matrix in matrices[0]]
    kinds = {(matrix.device, matrix.dtype) for parts in matrices for matrix in parts}
    have_shapes = all([part.shape for part in parts] == shapes for parts in matrices[1:])
    return len(kinds) == 1 and have_shapes and backends.for_masks(backend, *kinds.pop()) == "native"
