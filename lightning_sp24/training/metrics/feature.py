"""The feature that measures a run: its pace, its statistics, and the loss at each switch."""

from collections.abc import Mapping, Sequence

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.features import Calibrator
from lightning_sp24.training.metrics import statistics
from lightning_sp24.training.metrics.flip_watch import FlipWatch
from lightning_sp24.training.metrics.pace import Kind, Pace
from lightning_sp24.training.metrics.summary import Summary
from lightning_sp24.training.metrics.switches import WINDOW, Switches
from lightning_sp24.training.schedule import Position, Timeline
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
        self._weights, self._timeline, self._calibrator = weights, timeline, calibrator
        self._has_baseline = has_baseline
        self._pace = Pace(next(iter(weights.values())).store.device)
        self._flips, self.switches = FlipWatch(), Switches()

    def begin_batch(self, batch: Batch) -> None:
        if batch.begins_step:
            index, calibrates = batch.position.index, self._calibrator.is_collecting
            kind: Kind = "dense" if self._has_baseline and not calibrates else "other"
            self._pace.begin(index, "sparse" if batch.position.phase.enabled else kind)
            is_near = any(0 < start - batch.step <= WINDOW for start in self._timeline.starts)
            self.switches.begin_step(batch.step, index, is_near or calibrates)

    def end_batch(self, ends_step: bool) -> None:
        if ends_step:
            self._pace.end()

    def measure(
        self, position: Position, groups: Sequence[WeightGroup], parameters: int, ranks: Ranks
    ) -> statistics.Statistics:
        """A collective. `parameters` counts the whole model's."""
        overall, by_layer = statistics.measure(self._weights, groups, parameters, ranks)
        if position.mask_step is not None:
            interval = position.phase.mask_interval
            self._flips.see(position.mask_step, interval, overall["sp24/flip_rate"])
        held = (weight for weight in self._weights.values() if not weight.is_released)
        is_enabled = any(weight.phase_gemms.is_sparse for weight in held)
        where = {"sp24/enabled": float(is_enabled), "sp24/phase": float(position.index)}
        return statistics.Statistics(where | overall, by_layer)

    def summary(self, is_sparse: bool) -> Summary:
        seconds, phases = self._pace.step_seconds(), enumerate(self._timeline.phases)
        sparse = frozenset(index for index, phase in phases if phase.enabled)
        return Summary(seconds, self._pace.speedup(), is_sparse, sparse, self.switches.read())
