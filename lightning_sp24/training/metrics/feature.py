"""The feature that measures a run: its step times, its losses and its statistics."""

from collections.abc import Mapping, Sequence

from lightning_sp24.core.gemms import Gemms
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.features import Calibrator
from lightning_sp24.training.metrics import statistics
from lightning_sp24.training.metrics.flip_watch import FlipWatch
from lightning_sp24.training.metrics.pace import Kind, Pace
from lightning_sp24.training.metrics.summary import Summary, summarise
from lightning_sp24.training.schedule import Phase, Position, Timeline
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.state import WeightState


class Metrics(Feature):
    def __init__(
        self,
        weights: Mapping[str, WeightState],
        timeline: Timeline,
        calibrator: Calibrator,
        has_baseline: bool,
    ) -> None:
        """Without a baseline, the run's dense steps do other work than its sparse ones."""
        self._weights, self._calibrator, self._has_baseline = weights, calibrator, has_baseline
        self._gemms = list(zip(*(weight.schedule for weight in weights.values()), strict=True))
        self.phase_names = _phase_names(timeline.phases, self._gemms)
        self._device = next(iter(weights.values())).store.device
        self.pace, self._flips = Pace(self._device), FlipWatch()

    def begin_batch(self, batch: Batch) -> None:
        if batch.begins_step:
            index, pending = batch.position.index, self._calibrator.pending
            calibrates = pending is not None and pending.is_collecting
            kind: Kind = "dense" if self._has_baseline and not calibrates else "other"
            if any(layer.is_sparse for layer in self._gemms[index]):
                kind = "sparse"
            name = self.phase_names[index] + (", calibrating" if calibrates else "")
            self.pace.begin(batch.step, index, name, kind)

    def end_batch(self, ends_step: bool) -> None:
        if ends_step:
            self.pace.end()

    def load(self, saved: SavedRun) -> None:
        self.pace = Pace(self._device)  # a learning-rate finder has undone its steps

    def measure(
        self, position: Position, groups: Sequence[WeightGroup], parameters: int, ranks: Ranks
    ) -> statistics.Statistics:
        """The statistics of a model with so many `parameters` in all. A collective."""
        overall, by_layer = statistics.measure(self._weights, groups, parameters, ranks)
        if position.mask_step is not None:
            interval = position.phase.mask_interval
            self._flips.see(position.mask_step, interval, overall["sp24/flip_rate"])
        held = (weight for weight in self._weights.values() if not weight.is_released)
        is_enabled = any(weight.phase_gemms.is_sparse for weight in held)
        where = {"sp24/enabled": float(is_enabled), "sp24/phase": float(position.index)}
        return where | overall, by_layer

    def summary(self, is_sparse: bool, phase: int) -> Summary:
        has_arrived = phase == len(self._gemms) - 2
        is_dense = has_arrived and not any(layer.masks_weight for layer in self._gemms[phase])
        uses_sparsity = any(layer.is_sparse for layers in self._gemms for layer in layers)
        return summarise(self.pace, is_sparse, is_dense, uses_sparsity)


def _phase_names(phases: Sequence[Phase], gemms: Sequence[Sequence[Gemms]]) -> list[str]:
    """What the plan, the summary and the plot call each phase, and last the steps before them."""
    *names, first = map(_computation, gemms)
    for index, phase in enumerate(phases):
        if phase.mask_interval is None and names[index].startswith("2:4 weights"):
            names[index] += " under fixed masks"
    numbered = (
        f"{name} (phase {index})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    )
    return [*numbered, f"{first} warm-up" if first.startswith("dense") else f"warm-up with {first}"]


def _computation(layers: Sequence[Gemms]) -> str:
    pruned = [layer.forward.sparse for layer in layers if layer.forward.sparse]
    if not pruned:
        dense = "dense FP8" if any(layer.forward.fp8 for layer in layers) else "dense"
        is_sparse = any(layer.is_sparse for layer in layers)
        if any(layer.training_only and layer.is_sparse for layer in layers):
            return f"{dense} weights with 2:4 gradients and activations"
        return f"{dense} forward with 2:4 backward" if is_sparse else dense
    operands = {"weight": "weights", "input": "activations"}
    name = "2:4 " + " and ".join(word for role, word in operands.items() if role in pruned)
    name += f" in {len(pruned)} of {len(layers)} layers" * (len(pruned) < len(layers))
    has_others = any(layer.is_sparse and not layer.forward.sparse for layer in layers)
    return name + " and 2:4 backward in others" * has_others
