"""The small features of a run: calibration's place in it, fusion, and the estimate's noise."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_sp24 import distributed
from lightning_sp24.backends import noise
from lightning_sp24.conversion import fusion
from lightning_sp24.conversion.override import Override
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.distributed import tensor_parallel
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning.in_run.calibration import Calibration
from lightning_sp24.pruning.in_run.saved import SavedCalibration
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.setup import Setup
from lightning_sp24.weights.state import WeightState


class Calibrator(Feature):
    """Under "prune", it holds sparsity back until calibration has seen enough, and then prunes."""

    def __init__(
        self,
        setup: Setup,
        weights: Mapping[str, WeightState],
        ranks: Ranks,
        first_sparse_step: int,
        total_steps: int | None,
    ) -> None:
        self._setup, self._options = setup, (ranks, first_sparse_step, total_steps)
        self._weights = {
            name: weight
            for name, weight in weights.items()
            if setup.recipe.calibrates and weight.prunes_weight and not weight.is_fixed
        }
        self._calibration: Calibration | None = None
        self._remembered: SavedCalibration | None = None
        self.pruning_step = first_sparse_step

    @property
    def is_pending(self) -> bool:
        return self._calibration is not None

    @property
    def is_collecting(self) -> bool:
        observers = (weight.observer for weight in self._weights.values())
        return getattr(next(observers, None), "is_wanted", False)

    def start(self) -> None:
        if self._weights:
            self._calibration = Calibration(self._setup.model, self._weights, *self._options)

    def expected_end(self, step: int) -> int | None:
        """The step that will prune, as seen from the start of `step`."""
        return None if self._calibration is None else self._calibration.expected_end(step)

    def begin_batch(self, batch: Batch) -> None:
        if self._calibration and batch.ends_calibration:
            distributed.reshard(self._setup.wrapper)
            self._calibration.prune()
            self._calibration, self.pruning_step = None, batch.step
        elif self._calibration:
            self._calibration.begin_batch(batch.step)

    def end_batch(self, ends_step: bool) -> None:
        if self._calibration:
            self._calibration.end_batch(ends_step)

    def save(self) -> dict[str, Any]:
        return {"calibration": self._calibration.save() if self._calibration else self._remembered}

    def load(self, saved: SavedRun) -> None:
        self.finish(remember=False)
        if saved.calibration is not None or not any(
            saved.layers[name].used for name in self._weights
        ):
            self.start()
        if self._calibration and saved.calibration is not None:
            self._calibration.load(saved.calibration)

    def finish(self, remember: bool) -> None:
        if self._calibration:
            self._remembered = self._calibration.save() if remember else None
            self._calibration.stop()
            self._calibration = None


class Fusion(Feature):
    """Keeps the MLPs fused while their layers run our GEMMs, unless calibration watches each."""

    def __init__(
        self, model: nn.Module, weights: Iterable[WeightState], calibrator: Calibrator
    ) -> None:
        self._model, self._weights, self._calibrator = model, list(weights), calibrator
        self._methods: list[Override] | None = None

    def begin_batch(self, batch: Batch) -> None:
        if self._calibrator.is_pending or all(own.phase_gemms == DENSE for own in self._weights):
            self.undo()
        elif self._methods is None:
            self._methods = fusion.fuse(self._model)

    def finish(self, remember: bool) -> None:
        self.undo()

    def undo(self) -> None:
        """Until the next batch."""
        for method in self._methods or ():
            method.remove()
        self._methods = None


class Noise(Feature):
    """Starts the estimate's random stream anew at each step, so that a resumed run repeats it."""

    def __init__(self, wrapper: nn.Module, devices: Iterable[torch.device], seed: int) -> None:
        self._devices, self._seed = set(devices), seed
        self._rank = tensor_parallel.first_rank_with_this_batch(wrapper)

    def begin_batch(self, batch: Batch) -> None:
        for device in self._devices if batch.begins_step else ():
            noise.seek(device, self._seed, batch.step, self._rank)
