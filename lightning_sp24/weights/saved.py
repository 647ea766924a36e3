"""What a checkpoint holds of one weight. It is part of the format that is promised for good."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.state import WeightState


@dataclass(frozen=True)
class SavedLayer:
    target: str
    out_features: int
    in_features: int
    transposable: bool
    enabled: bool
    used: bool
    """Whether the layer has been called."""
    fixed: bool
    """Whether the mask was read from the weight's zeros, never to change."""
    trained: bool
    """Whether the run has taken the layer as its own to prune."""
    mask: Tensor | None = None
    """The compact mask, outside which the saved weight is zero."""
    previous_mask: Tensor | None = None
    pruned: Tensor | None = None
    """The values that the mask prunes, or None if they are all zero."""
    pruned_average: Tensor | None = None
    """The values that the mask prunes from a weight-averaging callback's average."""
    input_norms: Tensor | None = None
    """What calibration found, by which every later mask weighs the columns. Where the
    matrix has experts one below the other, it has a row for each."""
    kept: Tensor | None = None
    """The values that the mask keeps, if calibration changed a weight that is not being saved."""

    def fault(self) -> str | None:
        if self.target not in ("weight", "activation"):
            return f"has the target {self.target!r}"
        shape = masks.compact_shape(self.out_features, self.in_features)
        for mask in (self.mask, self.previous_mask):
            if mask is not None and (mask.dtype != torch.int16 or mask.shape != shape):
                return f"has a {mask.dtype} mask of shape {tuple(mask.shape)}"
        pruned = 0
        if self.mask is not None:
            pattern = masks.pattern_of(self.mask)
            if pattern is None or (self.transposable and pattern != "transposable"):
                return "has a mask that is not 2:4"
            pruned = self.out_features * self.in_features - int(masks.count(self.mask))
        for values in (self.pruned, self.pruned_average):
            if values is not None and (values.shape != (pruned,) or not values.is_floating_point()):
                return f"has {values.numel()} {values.dtype} values for {pruned} pruned weights"
        kept = self.out_features * self.in_features - pruned
        if self.kept is not None and (self.mask is None or self.kept.shape != (kept,)):
            return f"has {self.kept.numel()} values for {kept} kept weights"
        if self.input_norms is not None and not self._fits(torch.atleast_2d(self.input_norms)):
            return "has no positive norm for each input"
        return None

    def _fits(self, norms: Tensor) -> bool:
        has_shape = norms.shape[1:] == (self.in_features,) and len(norms) > 0
        return has_shape and self.out_features % len(norms) == 0 and bool((norms > 0).all())


class Snapshot(NamedTuple):
    """What this rank has of a weight's state. It outlives the run, and the weight."""

    layer: SavedLayer
    """The layer's entry, with the masks that this rank holds and no values."""
    pruned: Tensor | None
    """This rank's part of the weight, with the pruned values and zeros for the kept ones."""

    @classmethod
    def of(cls, weight: WeightState) -> Self:
        layer = SavedLayer(
            "weight" if weight.prunes_weight else "activation",
            *weight.store.shape,
            transposable=weight.config.rule.transposable,
            enabled=weight.phase_gemms.forward.sparse is not None,
            used=weight.is_used,
            fixed=weight.is_fixed,
            trained=weight.is_trained,
            mask=_on_cpu(weight.mask),
            previous_mask=_on_cpu(weight.previous_mask),
            input_norms=_on_cpu(weight.input_norms),
        )
        return cls(layer, weight.pruned_matrix() if weight.pruned else None)

    def on_cpu(self) -> "Snapshot":
        return Snapshot(self.layer, None if self.pruned is None else self.pruned.cpu())

    def as_saved(self, weight: WeightState, with_weight: bool) -> SavedLayer:
        """Gathers the entry, for a checkpoint that has the weight itself or not. A collective."""
        store, layer = weight.store, self.layer
        if layer.mask is None or not (with_weight or layer.input_norms is not None):
            return replace(layer, mask=None, previous_mask=None)
        mask = store.whole_mask(layer.mask)
        previous = None if layer.previous_mask is None else store.whole_mask(layer.previous_mask)
        layer = replace(layer, mask=mask, previous_mask=previous)
        if not with_weight:
            return replace(layer, kept=masks.pruned_values(store.read(), ~mask))
        if self.pruned is None:
            return layer
        return replace(layer, pruned=masks.pruned_values(store.gather(self.pruned), mask))


def load_layer(weight: WeightState, group: WeightGroup, saved: SavedLayer) -> bool:
    """Restores a weight's state. Gives False if it is not the saved weight. A collective."""
    store, norms = weight.store, saved.input_norms
    weight.forget_if_replaced()
    group.unmask([weight] * (weight.mask is not None))
    weight.is_trained = saved.used or (saved.trained and weight.is_trained)
    weight.known_used = saved.used
    weight.is_presumed_used = not saved.enabled or saved.mask is not None
    weight.input_norms = None if norms is None else norms.to(store.device, copy=True)
    if saved.enabled != (weight.phase_gemms.forward.sparse is not None):  # a changed schedule
        weight.phase_gemms = weight.config.gemms(saved.enabled)
    if saved.mask is None:
        return True

    mask = saved.mask.to(store.mask_device, copy=True)
    if saved.kept is not None:
        zeros = store.local().new_zeros(store.shape)
        store.write(masks.with_pruned_values(zeros, ~mask, saved.kept))
    if (store.nonzeros() & ~mask).any():
        found = masks.pruned_values(store.read(), mask)
        if found is None or saved.pruned is None or not found.equal(saved.pruned.to(found)):
            return False
    elif saved.pruned is not None:
        store.write(masks.with_pruned_values(store.read(), mask, saved.pruned))
    group.mask([weight], [store.held_mask(mask)])
    if saved.previous_mask is not None:
        weight.previous_mask = store.held_mask(saved.previous_mask.to(mask, copy=True))
    return True


def _on_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to("cpu", copy=True)
