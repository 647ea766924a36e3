"""What becomes of a mask and its hidden values when other code writes to the masked weight.

The model computes with what was written. Matrices are [out, in].
"""

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.core.config import LayerConfig

_LARGEST_UPDATE = 0.1
"""Of a row's or a column's norm. A larger change replaces it, hidden values included."""


def mask_for(written: Tensor, mask: Tensor, config: LayerConfig) -> Tensor:
    """A tile keeps its mask unless that would drop something that was written."""
    dropped = masks.compress(written != 0) & ~mask
    return mask.where(dropped == 0, ops.select_mask(written, config.rule, config.backend))


def merge(
    shown: Tensor, whole: Tensor | None, mask: Tensor, config: LayerConfig
) -> tuple[Tensor, Tensor]:
    """The unmasked weight and its mask, given that `shown` was `whole` under `mask`."""
    before = ops.apply_mask(shown if whole is None else whole, mask, config.backend)
    if before.equal(shown):
        return shown if whole is None else whole, mask
    new_mask = mask_for(shown, mask, config)
    if whole is None:
        return shown, new_mask
    hidden = whole.where(~masks.expand(mask | new_mask, *shown.shape), 0)
    return shown + _after_write(hidden, before.float(), shown.float()), new_mask


def _after_write(hidden: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Decay, a norm constraint and clipping would have reached the hidden values too."""

    def norm(matrix: Tensor, dim: int = 1) -> Tensor:
        return torch.linalg.vector_norm(matrix, 2, dim, True)

    change = after - before
    factor = (after * before).sum(1, keepdim=True) / norm(before).square()
    is_scaled = norm(after - factor * before) < _LARGEST_UPDATE * norm(change)
    is_small = norm(change) < _LARGEST_UPDATE * norm(before)
    is_small = is_small & (norm(change, 0) < _LARGEST_UPDATE * norm(before, 0))
    result = hidden * factor.where(is_scaled, is_small.float())
    # A bound counts only where the write has lowered it.
    for bound, old, sign in ((after.max(), before.max(), 1), (after.min(), before.min(), -1)):
        result = result.where((sign * bound >= sign * old) | (sign * result <= sign * bound), bound)
    return result.where(hidden != 0, 0).to(hidden.dtype)


class Mirror:
    """Stands in a state dict for a written weight that is not 2:4, which masking would change."""

    def __init__(self, masked: Tensor) -> None:
        self.entry, self._seen = masked, masked.clone()

    def show(self, masked: Tensor) -> None:
        self.entry.copy_(masked)
        self._seen = masked

    def pass_on(self, weight: Tensor) -> None:
        """Whatever has been written to the entry."""
        if not self.entry.equal(self._seen):
            weight.copy_(self.entry)
            self._seen = self.entry.clone()
