"""The feature that gives each layer its phase's GEMMs, and keeps its weight masked."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from lightning_sp24 import distributed, masks
from lightning_sp24.core.gemms import DENSE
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
    """Moves the phase and the masks on, but only when a training batch begins. So evaluation always
    sees the model that the last step trained, and never changes the run.
    """

    def __init__(
        self,
        setup: Setup,
        weights: Mapping[str, WeightState],
        timeline: Timeline,
        trained: TrainedLayers,
    ) -> None:
        self.setup, self._weights, self._timeline = setup, weights, timeline
        self.groups = WeightGroup.partition(weights.values())
        self._is_sharded = any(weight.store.is_sharded for weight in weights.values())
        self._trained, self._position = trained, timeline.position(-1)
        is_plain = any(weight.schedule[0].training_only for weight in weights.values())
        self._fp8_only = [layer.sp24 for layer in setup.fp8_only()] if is_plain else []
        """The layers converted for FP8 alone, if the model is to be plain between batches."""
        for state in self._fp8_only:
            state.gemms = DENSE
        self._batches = 0
        self._decayed: tuple[object, set[int]] = None, set()
        self._snapshots: dict[str, Snapshot] = {}
        self._resumed: dict[str, SavedLayer] = {}
        """The saved layers until the first update, as a loop may load the model after them."""
        self._replaced: set[str] = set()
        self._former: tuple[Position, list[Tensor | None]] | None = None
        """The position and the masks of the last update, from when the next step begins."""

    def begin_batch(self, batch: Batch) -> None:
        expires = batch.position.mask_step != self._position.mask_step
        if self._is_sharded and (expires or batch.position != self._position):
            distributed.reshard(self.setup.wrapper)
        self._batches += 1
        self.take_writes()
        if batch.begins_step:
            self._former = self._position, [weight.mask for weight in self._weights.values()]
        self._enter(batch.position)
        for group in self.groups:
            masked = group.masked()
            if self.setup.recipe.forgets_pruned and not group.weights[0].phase_gemms.masks_weight:
                for weight in masked:
                    if weight.store.parameter.requires_grad:  # a frozen one could not grow back
                        weight.set_mask(None)
            group.update_masking()
            if expires:
                group.refresh(masked)
        self._set_training(True)

    def step_back(self) -> Position | None:
        """Undoes what `begin_batch` has done since the last update, and gives that position."""
        if self._former is None:
            return None
        (position, former), self._former = self._former, None
        masks_of = dict(zip(self._weights.values(), former, strict=True))
        was_refreshed = position.mask_step != self._position.mask_step
        distributed.reshard(self.setup.wrapper)
        self.take_writes()
        self._enter(position)
        for group in self.groups:
            for weight in group.weights:
                is_in_place = weight.mask is masks_of[weight]
                refreshed = weight.previous_mask if was_refreshed else None
                if (mask := refreshed if is_in_place else masks_of[weight]) is not None:
                    group.merge([weight] * (weight.mask is not None))
                    weight.previous_mask = weight.mask
                    group.mask([weight], [mask])
            group.update_masking()
        self._set_training(False)
        return position

    def before_update(self, stepped: Set[int]) -> None:
        """An optimizer is about to update the parameters whose ids are `stepped`."""
        if any(weight.sums_before_load is not None for weight in self._weights.values()):
            self.take_writes()
        if self._replaced:
            warn(
                f"These weights have been replaced since their masks were saved, so they get new "
                f"ones: {listing(sorted(self._replaced))}."
            )
        self._resumed, self._replaced, self._former = {}, set(), None
        try:
            self._trained.see_update(stepped)
        finally:  # a run that is refused gives back the weights that it has presumed to mask
            for group in self.groups:
                group.update_masking()
        self.merge(stepped)

    def add_masked_decay(self, optimizer: Optimizer, stepped: Set[int], scale: float = 1) -> None:
        """Adds the phase's decay, once, to gradients that are still `scale` times too large."""
        if not (decay := self._position.phase.masked_decay):
            return
        # Nested optimizers report one step twice. Only a new pass makes a new gradient.
        passes = self._batches, sum([weight.usage.calls for weight in self._weights.values()])
        done = self._decayed[1] if self._decayed[0] == passes else set()
        self._decayed, due = (passes, done | set(stepped)), stepped - done
        for group in self.groups:
            group.add_masked_decay(due, scale * decay, pytorch.grad_scale(optimizer))

    def merge(self, stepped: Set[int] | None = None) -> None:
        """Gives the trained parameters their pruned values, or those of them that are `stepped`."""
        for group in self.groups:
            trained = [weight for weight in group.masked() if weight.store.parameter.requires_grad]
            if stepped is not None:
                trained = [weight for weight in trained if id(weight.store.parameter) in stepped]
            group.merge(trained)

    def split(self) -> None:
        for group in self.groups:
            group.split(group.weights)

    def end_batch(self, ends_step: bool) -> None:
        self._set_training(False)

    def take_writes(self, is_last: bool = False) -> None:
        """Masks again what other code has written, and warns if that loses values for good."""
        resumed = ((name, self._weights[name]) for name in self._resumed)
        if loaded := [name for name, weight in resumed if weight.sums_before_load is not None]:
            self._load_layers(loaded)
        cut = {weight for group in self.groups for weight in group.take_writes(is_last)}
        cut = {weight for weight in cut if is_last or not weight.pruned}  # the others lose nothing
        if lost := [name for name, weight in self._weights.items() if weight in cut]:
            warn(
                f"Other code has written weights that are not 2:4, and the run has cut them by "
                f"magnitude: {listing(lost)}. That is right for an average of the run's weights. "
                "To keep others whole, write them after the run."
            )

    def saved_layers(self, keep: bool, with_frozen: bool) -> dict[str, SavedLayer]:
        """Each layer's checkpoint entry. A rank that does not `keep` them only helps to gather."""
        saved = {}
        for name, weight in self._weights.items():
            if keep or weight.store.is_sharded:
                with_weight = with_frozen or weight.store.parameter.requires_grad
                snapshot = self._snapshots.get(name) or Snapshot.of(weight)
                layer = snapshot.as_saved(weight, with_weight)
                saved[name] = layer if keep else replace(layer, pruned=None, kept=None)
        return saved

    def resume(self, saved: SavedRun, position: Position) -> None:
        """Takes up the masks of `saved`. The model holds the masked weights saved with it."""
        distributed.reshard(self.setup.wrapper)
        self._enter(position)
        self._resumed = saved.layers
        self._load_layers(self._weights)
        self._set_training(False)

    def _load_layers(self, names: Collection[str]) -> None:
        group_of = {weight: group for group in self.groups for weight in group.weights}
        self._replaced -= set(names)
        for name in names:
            weight = self._weights[name]
            if not load_layer(weight, group_of[weight], self._resumed[name]):
                self._replaced.add(name)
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
        distributed.reshard(self.setup.wrapper)
        self.forget_replaced()
        weights = self._weights.values()
        due = [weight for weight in weights if weight.schedule[position.index].masks_weight]
        is_24 = position.mask_step is not None and all(
            masks.pattern_of(weight.store.nonzeros())
            for weight in due
            if weight.is_used and weight.store.parameter.requires_grad
        )
        for weight in weights:
            weight.phase_gemms = weight.schedule[position.index if is_24 else -1]
            weight.follow_phase()
        for group in self.groups:
            group.update_masking()
        return is_24

    def hand_back(self, prune: bool, remember: bool, optimizers: Sequence[Optimizer]) -> bool:
        """Ends the run, and gives whether the model is 2:4. Without `prune`, it is unmasked."""
        weights = {name: weight for name, weight in self._weights.items() if not weight.is_released}
        try:
            distributed.reshard(self.setup.wrapper)
            if prune:
                self.take_writes(is_last=True)
                for group in self.groups:  # each rank by itself, as a failure may have stopped it
                    group.unmask([weight for weight in group.masked() if not weight.is_used])
            is_24 = prune and outcome.conclude(weights, optimizers)
            for name, weight in self._weights.items() if remember else ():
                self._snapshots[name] = Snapshot.of(weight).on_cpu()
        finally:
            for weight in weights.values():
                self.setup.hand_back(weight, masked=prune)
        return is_24

    def _enter(self, position: Position) -> None:
        self._position, phases = position, self._timeline.phases
        for group in self.groups:
            gemms = group.weights[0].schedule
            ahead = range(max(position.index, 0), len(phases))
            group.values_can_return = any(
                phases[index].mask_interval or not gemms[index].masks_weight for index in ahead
            )
            for weight in group.weights:
                weight.phase_gemms = gemms[position.index]

    def _set_training(self, in_batch: bool) -> None:
        for weight in self._weights.values():
            weight.is_in_batch = in_batch
            weight.follow_phase()
            if weight.packed is not None:
                weight.packed.is_open = in_batch
                weight.packed.clear()
        self._trained.run_others_dense(in_batch)
        for state in self._fp8_only:
            state.gemms = state.config.gemms(named="none") if in_batch else DENSE
