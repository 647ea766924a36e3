"""The feature that gives each layer its phase's GEMMs, and keeps its weight masked."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace

from torch.optim import Optimizer

from lightning_sp24 import distributed, masks
from lightning_sp24.core.gemms import Gemms
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals import pytorch
from lightning_sp24.training import outcome
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.schedule import Position, Timeline
from lightning_sp24.training.setup import Setup
from lightning_sp24.training.trained_layers import TrainedLayers
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.saved import SavedLayer, Snapshot, load_layer
from lightning_sp24.weights.state import WeightState


class Masking(Feature):
    """The phase and the masks change only when a training batch begins. So evaluation always sees
    the model that the last step trained, and never changes the run.
    """

    def __init__(
        self,
        setup: Setup,
        weights: Mapping[str, WeightState],
        gemms: Mapping[str, Sequence[Gemms]],
        timeline: Timeline,
        trained: TrainedLayers,
    ) -> None:
        """`gemms` has each layer's in each phase, and last, at index -1, before the first."""
        self._setup, self._weights, self._timeline = setup, weights, timeline
        self._gemms = {weight: tuple(gemms[name]) for name, weight in weights.items()}
        self.groups = WeightGroup.partition(weights.values(), self._gemms.__getitem__)
        self._is_sharded = any(weight.store.is_sharded for weight in weights.values())
        self._trained, self._position = trained, timeline.position(-1)
        self._batches = 0
        self._decayed: tuple[object, set[int]] = None, set()
        self._snapshots: dict[str, Snapshot] = {}
        self._resumed: dict[str, SavedLayer] = {}
        """Until the first update, as a loop may load the model after the run's state."""
        self._strangers: set[str] = set()

    def begin_batch(self, batch: Batch) -> None:
        expires = batch.position.mask_step != self._position.mask_step
        if self._is_sharded and (expires or batch.position != self._position):
            distributed.reshard(self._setup.wrapper)
        self._batches += 1
        self.take_writes()
        self._enter(batch.position)
        for group in self.groups:
            masked = group.masked()
            if self._setup.recipe.forgets_pruned and not group.weights[0].phase_gemms.masks_weight:
                for weight in masked:
                    if weight.store.parameter.requires_grad:  # a frozen one could not grow back
                        weight.set_mask(None)
            group.update_masking()
            if expires:
                group.refresh(masked)
            if not group.weights[0].prunes_weight:
                for weight in group.weights:
                    weight.usage.measures_energy = batch.is_measured and batch.ends_step
        self._set_training(True)

    def before_update(self, owned: Set[int]) -> None:
        """The gradients of the `owned` parameters are final, or will be at `add_masked_decay`."""
        if any(weight.sums_before_load is not None for weight in self._weights.values()):
            self.take_writes()
        if self._strangers:
            warn(
                f"These weights have been replaced since their masks were saved, so they get new "
                f"ones: {listing(sorted(self._strangers))}."
            )
        self._resumed, self._strangers = {}, set()
        try:
            self._trained.see_update(owned)
        finally:  # a run that is refused gives back the weights that it has presumed to mask
            for group in self.groups:
                group.update_masking()
        self.merge(owned)

    def add_masked_decay(self, optimizer: Optimizer, owned: Set[int], scale: float = 1) -> None:
        """The gradients are still `scale` times too large."""
        if not (decay := self._position.phase.masked_decay):
            return
        # Nested optimizers report one step twice. Only a new pass makes a new gradient.
        passes = self._batches, sum([weight.usage.calls for weight in self._weights.values()])
        done = self._decayed[1] if self._decayed[0] == passes else set()
        self._decayed, due = (passes, done | set(owned)), owned - done
        for group in self.groups:
            group.add_masked_decay(due, scale * decay, pytorch.grad_scale(optimizer))

    def merge(self, owned: Set[int] | None = None) -> None:
        """Gives the trained parameters their pruned values, or those of them that are `owned`."""
        for group in self.groups:
            parameters = {weight: weight.store.parameter for weight in group.masked()}
            group.merge(
                [
                    weight
                    for weight, parameter in parameters.items()
                    if parameter.requires_grad and (owned is None or id(parameter) in owned)
                ]
            )

    def split(self) -> None:
        for group in self.groups:
            group.split(group.weights)

    def end_batch(self, ends_step: bool) -> None:
        self._set_training(False)

    def take_writes(self, is_last: bool = False) -> None:
        if loaded := [
            name for name in self._resumed if self._weights[name].sums_before_load is not None
        ]:
            self._load_layers(loaded)
        cut = {weight for group in self.groups for weight in group.take_writes(is_last)}
        lost = [
            name
            for name, own in self._weights.items()
            if own in cut and (is_last or not own.pruned)
        ]
        if lost:
            warn(
                f"Other code has written weights that are not 2:4, and the run has cut them by "
                f"magnitude: {listing(lost)}. To keep them whole, write them after the run."
            )

    def saved_layers(self, keep: bool, with_frozen: bool) -> dict[str, SavedLayer]:
        """A rank that does not `keep` the result only helps to gather it."""
        saved = {}
        for name, weight in self._weights.items():
            if keep or weight.store.is_sharded:
                with_weight = with_frozen or weight.store.parameter.requires_grad
                snapshot = self._snapshots.get(name) or Snapshot.of(weight)
                layer = snapshot.as_saved(weight, with_weight)
                saved[name] = layer if keep else replace(layer, pruned=None, kept=None)
        return saved

    def resume(self, saved: SavedRun, position: Position) -> None:
        """The model holds the masked weights that were saved with it."""
        distributed.reshard(self._setup.wrapper)
        self._enter(position)
        self._resumed = saved.layers
        self._load_layers(self._weights)
        self._set_training(False)

    def _load_layers(self, names: Collection[str]) -> None:
        group_of = {weight: group for group in self.groups for weight in group.weights}
        self._strangers -= set(names)
        for name in names:
            weight = self._weights[name]
            if not load_layer(weight, group_of[weight], self._resumed[name]):
                self._strangers.add(name)
        self._trained.loaded()
        for group in self.groups:
            group.update_masking()

    def forget_replaced(self) -> None:
        for weight in self._weights.values():
            weight.forget_if_replaced()

    def rewind(self, position: Position) -> bool:
        """The model has been loaded from the checkpoint of that position. Gives whether it is 2:4.

        The weights have the last word, as the checkpoint may be older than this schedule.
        """
        distributed.reshard(self._setup.wrapper)
        self.forget_replaced()
        due = [own for own, each in self._gemms.items() if each[position.index].masks_weight]
        is_24 = position.mask_step is not None and all(
            masks.pattern_of(weight.store.nonzeros())
            for weight in due
            if weight.is_used and weight.store.parameter.requires_grad
        )
        for weight, each in self._gemms.items():
            weight.gemms = weight.phase_gemms = each[position.index if is_24 else -1]
        for group in self.groups:
            group.update_masking()
        return is_24

    def hand_back(self, prune: bool, remember: bool, optimizers: Sequence[Optimizer]) -> bool:
        """Gives whether the model is 2:4. Without `prune`, the pruned values return to it."""
        weights = {name: own for name, own in self._weights.items() if not own.is_released}
        try:
            distributed.reshard(self._setup.wrapper)
            is_24 = prune and self._settle_for_good(weights, optimizers)
            if remember:
                self._snapshots = {
                    name: Snapshot.of(own).on_cpu() for name, own in self._weights.items()
                }
        finally:
            for weight in weights.values():
                self._setup.hand_back(weight, masked=prune)
        return is_24

    def _settle_for_good(
        self, weights: Mapping[str, WeightState], optimizers: Sequence[Optimizer]
    ) -> bool:
        self.take_writes(is_last=True)
        for group in self.groups:  # each rank decides for itself, as a failure may have stopped it
            group.unmask([weight for weight in group.masked() if not weight.is_used])
        masked = {name: weight for name, weight in weights.items() if weight.mask is not None}
        outcome.mask_optimizer_copies(masked.values(), optimizers)
        faulty = [name for name, weight in masked.items() if not outcome.is_intact(weight)]
        outcome.warn_of_surprises(weights, masked, faulty)
        return not faulty and outcome.is_sparse(weights)

    def _enter(self, position: Position) -> None:
        self._position, phases = position, self._timeline.phases
        for group in self.groups:
            each = self._gemms[group.weights[0]]
            ahead = range(max(position.index, 0), len(phases))
            group.values_can_return = any(
                phases[index].mask_interval or not each[index].masks_weight for index in ahead
            )
            for weight in group.weights:
                weight.gemms = weight.phase_gemms = each[position.index]

    def _set_training(self, in_batch: bool) -> None:
        self._trained.run_others_dense(in_batch)
        for weight in self._weights.values():
            if weight.packed is not None:
                weight.packed.is_open = in_batch
                weight.packed.clear()
