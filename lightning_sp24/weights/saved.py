"""What a checkpoint holds of one weight. It is part of the format that is promised for good."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_sp24 import masks


@dataclass(frozen=True)
class SavedLayer:
    target: str
    out_features: int
    in_features: int
    transposable: bool
    enabled: bool
    used: bool
    """Whether the layer has been called. One that has not is saved unmasked."""
    fixed: bool
    """Whether the mask was read from the weight's zeros, never to change."""
    mask: Tensor | None = None
    previous_mask: Tensor | None = None
    pruned: Tensor | None = None
    """The values that the mask hides, or None if they are all zero."""
    pruned_average: Tensor | None = None
    """The same, of the weights that a weight-averaging callback keeps."""
    input_norms: Tensor | None = None
    """What calibration found, by which every later mask weighs the columns. Where the
    matrix has experts one below the other, it has a row for each."""
    kept: Tensor | None = None
    """The values that the mask keeps, if calibration changed a weight that is not being saved."""
    trained: bool | None = None
    """Whether the run has taken the layer as its own to prune. None in older formats."""

    def fault(self) -> str | None:
        if self.target not in ("weight", "activation"):
            return f"has the target {self.target!r}"
        shape = masks.compact_shape(self.out_features, self.in_features)
        for mask in (self.mask, self.previous_mask):
            if mask is not None and (mask.dtype != torch.int16 or mask.shape != shape):
                return f"has a {mask.dtype} mask of shape {tuple(mask.shape)}"
        hidden = 0
        if self.mask is not None:
            pattern = masks.pattern_of(self.mask)
            if pattern is None or (self.transposable and pattern != "transposable"):
                return "has a mask that is not 2:4"
            hidden = self.out_features * self.in_features - int(masks.count(self.mask))
        for values in (self.pruned, self.pruned_average):
            if values is not None and not (
                values.is_floating_point() and values.shape == (hidden,)
            ):
                return f"has {values.numel()} {values.dtype} values for {hidden} pruned weights"
        kept = self.out_features * self.in_features - hidden
        if self.kept is not None and (self.mask is None or self.kept.shape != (kept,)):
            return f"has {self.kept.numel()} values for {kept} kept weights"
        if self.input_norms is not None and not self._fits(torch.atleast_2d(self.input_norms)):
            return "has no positive norm for each input"
        return None

    def _fits(self, norms: Tensor) -> bool:
        has_shape = norms.shape[1:] == (self.in_features,) and len(norms) > 0
        return has_shape and self.out_features % len(norms) == 0 and bool((norms > 0).all())
