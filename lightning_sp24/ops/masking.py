"""Applying a compact mask to a dense matrix."""

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.ops.registry import operator


@operator(lambda source, *_: torch.empty_like(source))
def apply_mask(
    source: Tensor, mask: Tensor, backend: str, kept: float = 1.0, pruned: float = 0.0
) -> Tensor:
    """`source * (kept if M else pruned)`. A pruned infinity or NaN gives NaN."""
    _write_masked(out := torch.empty_like(source), source, mask, backend, kept, pruned)
    return out


@torch.no_grad()
def apply_mask_(target: Tensor, mask: Tensor, backend: str) -> None:
    """Zero the pruned entries in place. Eager only."""
    _write_masked(target, target, mask, backend, 1.0, 0.0)
    torch.autograd.graph.increment_version(target)


def check_mask(mask: Tensor, matrix: Tensor) -> None:
    if mask.device != matrix.device or mask.shape != masks.compact_shape(*matrix.shape):
        raise ValueError(
            f"A mask of {tuple(mask.shape)} 4x4 tiles on {mask.device} does not fit a "
            f"{tuple(matrix.shape)} matrix on {matrix.device}."
        )


def _write_masked(
    out: Tensor, source: Tensor, mask: Tensor, backend: str, kept: float, pruned: float
) -> None:
    check_mask(mask, source)
    backend = backends.for_masks(backend, source.device, source.dtype)
    backends.BACKENDS[backend].apply_mask(source, mask, kept, pruned, out)
