"""Token efficiency: the fraction of the steps in which dense ends at a setting's loss."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.equal_loss import sources
from benchmarks.equal_loss.settings import DENSE
from benchmarks.recipes import pretraining
from benchmarks.recipes.pretraining import Pretraining, Scale
from benchmarks.recipes.runs import Scores, worker_pool

SHORTER = (0.7, 0.85)
"""Dense also runs for these fractions of the steps, one a seed, each with a schedule of its own."""


class Run(NamedTuple):
    scale: Scale
    setting: Pretraining
    seed: int


class Runs:
    """Keeps each finished run in a file, so that a further setting costs only its own runs."""

    def __init__(self, corpus: Path, record: Path, workers: int) -> None:
        self._corpus, self._record, self._workers = corpus, record, workers
        self._scores: dict[str, Scores] = json.loads(record.read_text()) if record.exists() else {}

    def __getitem__(self, run: Run) -> Scores:
        return self._scores[repr(run)]

    def train(self, runs: Sequence[Run]) -> None:
        missing = {repr(run): run for run in runs if repr(run) not in self._scores}
        with worker_pool(self._workers) as pool:
            keys = {pool.submit(_score, self._corpus, run): key for key, run in missing.items()}
            for finished in as_completed(keys):
                if not finished.exception():
                    self._scores[keys[finished]] = finished.result()
                    self._record.write_text(json.dumps(self._scores, indent=1))
        for future in keys:
            future.result()


def _score(corpus: Path, run: Run) -> Scores:
    return pretraining.score(sources.load(corpus), *run)


class DenseCurve(NamedTuple):
    """Dense's final loss, as a line in the logarithm of the run's length."""

    loss: float
    slope: float

    @classmethod
    def fit(cls, losses: Sequence[tuple[float, float]]) -> "DenseCurve":
        """From pairs of a fraction of the steps and a loss. It passes through the whole runs."""
        whole = statistics.mean(loss for fraction, loss in losses if fraction == 1)
        lengths = [math.log(fraction) for fraction, _ in losses]
        excess = [loss - whole for _, loss in losses]
        slope = statistics.linear_regression(lengths, excess, proportional=True).slope
        if not slope < 0:
            raise ValueError(
                f"Dense does not gain from a longer run, so there is no yardstick: {losses}. "
                "Lower the learning rate, or use more seeds."
            )
        return cls(whole, slope)

    def efficiency(self, loss: float) -> float:
        return math.exp((loss - self.loss) / self.slope)


def best_rate(runs: Runs, scale: Scale, rates: Sequence[float]) -> float:
    trials = {rate: Run(scale, replace(DENSE, learning_rate=rate), 0) for rate in rates}
    if len(trials) == 1:
        return rates[0]
    runs.train(list(trials.values()))
    losses = {rate: runs[trial]["validation"] for rate, trial in trials.items()}
    return min(rates, key=lambda rate: math.inf if math.isnan(losses[rate]) else losses[rate])


def measure(
    runs: Runs, scale: Scale, settings: Mapping[str, Pretraining], rate: float, seeds: int
) -> dict[str, list[Scores]]:
    """Each setting's scores, by seed."""
    assert scale.steps is not None

    def by_seed(setting: Pretraining) -> list[Run]:
        return [Run(scale, replace(setting, learning_rate=rate), seed) for seed in range(seeds)]

    whole = by_seed(DENSE)
    dense = [(1.0, run) for run in whole]
    for fraction, run in zip(SHORTER, whole, strict=False):
        shorter = scale._replace(steps=round(fraction * scale.steps))
        dense.append((fraction, run._replace(scale=shorter)))
    planned = {name: by_seed(setting) for name, setting in settings.items()}
    runs.train([run for _, run in dense] + [run for repeats in planned.values() for run in repeats])
    curve = DenseCurve.fit([(fraction, runs[run]["held-out"]) for fraction, run in dense])

    def scores(run: Run) -> Scores:
        loss = runs[run]["held-out"]
        return {
            "validation": runs[run]["validation"],
            "over dense": loss - curve.loss,
            "token efficiency": curve.efficiency(loss),
        }

    return {name: list(map(scores, its_runs)) for name, its_runs in planned.items()}
