"""The feature that prunes an MLP's operands in training only while they are nearly 2:4 already.

Keeping the two largest of each four is biased, so it needs evidence. Every few steps, the layers
measure the fraction of the squared norm that it drops. The rule depends on nothing but those
values, summed over the ranks, and its verdicts are saved, so a resumed run decides alike.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.phase_gemms import Mlp
from lightning_sp24.training.schedule import Timeline
from lightning_sp24.weights.state import WeightState

_CHECK_INTERVAL = 32
_MOST_DROPPED_GRADIENT = 0.06
"""Gaussian values lose 0.13. The gradients inside a gated MLP lose 0.05 or less."""
_MOST_DROPPED_HIDDEN = 0.015
"""Of Gaussian values, squared ReLU leaves what loses 0.01, and ReLU what loses 0.04."""
_TOLERANCE = 1.4
"""Pruning stops only this far above its limit, as each change may make a compiler start again."""


class SparseOperands(Feature):
    def __init__(
        self,
        weights: Mapping[str, WeightState],
        mlps: Iterable[Mlp],
        timeline: Timeline,
        ranks: Ranks,
    ) -> None:
        self._weights, self._mlps, self._timeline, self._ranks = (
            weights,
            list(mlps),
            timeline,
            ranks,
        )
        self._prunes: dict[str, bool] = {}
        """The verdicts, by an MLP's first layer for its gradients, and its last for its input.
        Until there is one, gradients are pruned, and the forward pass is exact."""
        self._due: list[Mlp] = []

    def begin_batch(self, batch: Batch) -> None:
        is_due = (batch.step - self._timeline.starts[batch.position.index]) % _CHECK_INTERVAL == 0
        watches = is_due or (batch.is_measured and batch.ends_step)
        for weight in self._weights.values():  # sparse activations have a statistic too
            weight.usage.watched = "input" if watches and not weight.prunes_weight else None
        mlps = list(filter(self._takes_part, self._mlps))
        self._due = mlps if is_due else []
        for firsts, last in mlps:
            for name in filter(None, (*firsts, last)):
                weight = self._weights[name]
                if is_due and batch.begins_step:
                    weight.usage.energy = None
                if watches:
                    weight.usage.watched = "input" if name == last else "gradient"
                if not (gemms := weight.gemms).training_only:
                    continue
                if name == last and self._prunes.get(name, False):
                    forward = gemms.forward.top_of("input")
                    weight.gemms = gemms._replace(forward=forward, gradient=GradientMode.DENSE)
                elif name != last and not self._prunes.get(firsts[0], True):
                    weight.gemms = gemms._replace(dgrad=gemms.forward)

    def end_batch(self, ends_step: bool) -> None:
        for weight in self._weights.values():
            weight.usage.watched = None
        if not (ends_step and self._due):
            return
        due, self._due, names, local = self._due, [], [], []
        for firsts, last in due:
            names.append((firsts[0], _MOST_DROPPED_GRADIENT))
            local.append(sum(self._energy(name).sum(0) for name in firsts))
            if last:  # forward needs every token, not only those with the largest values
                by_token = self._energy(last)
                names.append((last, _MOST_DROPPED_HIDDEN))
                local.append((by_token / by_token[:, 1:]).nansum(0))
        sums = self._ranks.sum([part.tolist() for part in local])  # type: ignore[union-attr]
        for (name, limit), (kept, whole) in zip(names, sums, strict=True):
            if math.isfinite(kept + whole):  # fp16's loss scale overflows on purpose
                prunes = self._prunes.get(name, False)
                limit *= _TOLERANCE if prunes else 1
                self._prunes[name] = 1 - kept / whole < limit if whole else prunes

    def save(self) -> dict[str, Any]:
        return {"sparse_operands": dict(self._prunes)}

    def load(self, saved: SavedRun) -> None:
        self._prunes = dict(saved.sparse_operands)

    def _takes_part(self, mlp: Mlp) -> bool:
        return self._weights[mlp.first_layers[0]].phase_gemms.dgrad.sparse == "gradient"

    def _energy(self, name: str) -> Tensor:
        energy = self._weights[name].usage.energy
        return torch.zeros(1, 2) if energy is None else energy.cpu()
