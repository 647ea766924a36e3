"""The feature that fuses a language model's head with its loss, in training batches only."""

from collections.abc import Iterable

from lightning_sp24.conversion.head import FusedLoss, language_models
from lightning_sp24.conversion.selection import EXCLUDED
from lightning_sp24.core.gemms import DENSE, MVUE
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.setup import Setup
from lightning_sp24.weights.state import WeightState


class Heads(Feature):
    """A head follows the layers: it is plain while they are, and takes estimates where they do so
    only for speed, unless the user has named the layers.
    """

    def __init__(self, setup: Setup, weights: Iterable[WeightState]) -> None:
        self._weights = list(weights)
        excluded = {layer.module for layer in setup.decisions if layer.reason == EXCLUDED}
        self._may_estimate = not any(layer.is_named for layer in setup.decisions)
        self._losses = [
            FusedLoss(model, setup.converter.config.backend)
            for model in language_models(setup.model)
            if model.get_output_embeddings() not in excluded
        ]

    def begin_batch(self, batch: Batch) -> None:
        in_use = {weight.phase_gemms for weight in self._weights} if self._losses else set()
        estimates = any(gemms.training_only and gemms.wgrad.method == MVUE for gemms in in_use)
        for loss in self._losses:
            loss.switch(in_use != {DENSE}, estimates and self._may_estimate)

    def end_batch(self, ends_step: bool) -> None:
        for loss in self._losses:
            loss.switch(False)

    def finish(self, remember: bool) -> None:
        for loss in self._losses:
            loss.remove()
