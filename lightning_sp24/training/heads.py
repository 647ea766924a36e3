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
    only for speed. Naming layers rules that out, unless it only says which of them are masked.
    """

    def __init__(self, setup: Setup, weights: Iterable[WeightState]) -> None:
        self._weights = list(weights)
        excluded = {layer.module for layer in setup.decisions if layer.reason == EXCLUDED}
        self._are_named = any(layer.is_named for layer in setup.decisions)
        self._losses = [
            FusedLoss(model, setup.converter.config.backend)
            for model in language_models(setup.model)
            if model.get_output_embeddings() not in excluded
        ]

    def begin_batch(self, batch: Batch) -> None:
        in_use = {weight.phase_gemms for weight in self._weights} if self._losses else set()
        fast = (gemms for gemms in in_use if gemms.only_for_speed and gemms.wgrad.method == MVUE)
        estimates = any(gemms.masks_weight or not self._are_named for gemms in fast)
        for loss in self._losses:
            loss.switch(in_use != {DENSE}, estimates)

    def end_batch(self, ends_step: bool) -> None:
        for loss in self._losses:
            loss.switch(False)

    def finish(self, remember: bool) -> None:
        for loss in self._losses:
            loss.remove()
