"""The small features of a run: calibration's place in it, fusion and the estimate's noise."""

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
        self.pending: Calibration | None = None
        """The calibration, until it has pruned."""
        self._remembered: SavedCalibration | None = None
        self.pruning_step = first_sparse_step

    def start(self) -> None:
        if self._weights:
            self.pending = Calibration(self._setup.model, self._weights, *self._options)

    def begin_batch(self, batch: Batch) -> None:
        if self.pending and batch.ends_calibration:
            distributed.reshard(self._setup.wrapper)
            self.pending.prune()
            self.pending, self.pruning_step = None, batch.step
        elif self.pending:
            self.pending.begin_batch(batch.step)

    def end_batch(self, ends_step: bool) -> None:
        if self.pending:
            self.pending.end_batch(ends_step)

    def save(self) -> dict[str, Any]:
        return {"calibration": self.pending.save() if self.pending else self._remembered}

    def load(self, saved: SavedRun) -> None:
        self.finish(remember=False)
        has_pruned = any(saved.layers[name].used for name in self._weights)
        if saved.calibration is not None or not has_pruned:
            self.start()
        if self.pending and saved.calibration is not None:
            self.pending.load(saved.calibration)

    def finish(self, remember: bool) -> None:
        if self.pending:
            self._remembered = self.pending.save() if remember else None
            self.pending.stop()
            self.pending = None


class Fusion(Feature):
    """Keeps the MLPs fused while their layers run our GEMMs, unless calibration watches each."""

    def __init__(
        self, model: nn.Module, weights: Iterable[WeightState], calibrator: Calibrator
    ) -> None:
        self._model, self._weights, self._calibrator = model, list(weights), calibrator
        self._methods: list[Override] | None = None

    def begin_batch(self, batch: Batch) -> None:
        is_dense = all(weight.phase_gemms == DENSE for weight in self._weights)
        if self._calibrator.pending or is_dense:
            self.undo()
        elif self._methods is None:
            self._methods = fusion.fuse(self._model)

    def finish(self, remember: bool) -> None:
        self.undo()

    def undo(self) -> None:
        """Gives the MLPs their own `forward` back until the next batch."""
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
