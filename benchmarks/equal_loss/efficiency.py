"""Token efficiency: the fraction of the steps in which dense ends at a setting's loss."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.equal_loss import sources
from benchmarks.equal_loss.record import Record
from benchmarks.recipes.pretraining import Pretraining, Scale, build
from benchmarks.recipes.runs import Scores, fit, worker_pool
from lightning_sp24 import Sparse24Callback, Sparse24Session

SHORTER = 0.8
"""Dense also runs once for this fraction of the steps, with a schedule of that length."""


class Run(NamedTuple):
    scale: Scale
    setting: Pretraining
    seed: int = 0

    def shorter(self) -> "Run":
        return self._replace(scale=self.scale._replace(steps=round(SHORTER * self.steps)))

    @property
    def steps(self) -> int:
        return self.scale.steps or 0


class Runs:
    """Trains only what the record lacks, so that a further setting costs only its own runs."""

    def __init__(self, corpus: Callable[[], Path], record: Record, workers: int) -> None:
        self._corpus, self._record, self._workers = corpus, record, workers

    def get(self, run: Run) -> Scores | None:
        scores: Scores | None = self._record.get(self._key(run))
        return scores

    def by_seed(self, run: Run) -> list[Scores]:
        """The scores of every seed that has finished, from 0 up."""
        kept = (self.get(run._replace(seed=seed)) for seed in itertools.count())
        return list(filter(None, itertools.takewhile(bool, kept)))

    def train(self, runs: Iterable[Run]) -> None:
        if not (missing := {self._key(run): run for run in runs if not self.get(run)}):
            return
        corpus = self._corpus()
        with worker_pool(self._workers) as pool:
            started = {pool.submit(_score, corpus, run): run for run in missing.values()}
            for finished in as_completed(started):
                _, setting, seed = run = started[finished]
                if not (outcome := finished.exception()):
                    self._record.put(self._key(run), finished.result())
                name = setting.architecture.activation, setting.options or setting.baseline
                print(
                    *name, f"{run.steps} steps, seed {seed}:", outcome or self.get(run), flush=True
                )
        for future in started:
            future.result()

    def _key(self, run: Run) -> str:
        return self._record.key(run.setting, "loss", run.scale, run.seed)


def _score(path: Path, run: Run) -> Scores:
    corpus, model = sources.load(path), build(*run)
    callback = fit(model, corpus.batches(run.scale.batch, run.seed, run.steps), run.setting)
    return corpus.losses(model) | what_ran(callback)


def what_ran(sparsity: Sparse24Callback | Sparse24Session | None) -> Scores:
    """Shows whether the small model and the timed one got the same treatment."""
    if sparsity is None:
        return {}
    layers = sparsity.report().layers
    counts: Scores = {
        "fused layers": sum(layer.fusion == "fused" for layer in layers),
        "layers on our kernels": sum(layer.backend == "native" for layer in layers),
    }
    flops = sparsity.stats.get("sp24/sparse_flops")
    return counts if flops is None else counts | {"sparse FLOPs": flops}


class DenseCurve(NamedTuple):
    """Dense's final loss, as a line in the logarithm of the run's length."""

    loss: float
    slope: float

    @classmethod
    def through(cls, whole: Sequence[float], shorter: float) -> "DenseCurve":
        loss = statistics.mean(whole)
        if not shorter > loss:
            raise ValueError(
                f"Dense does not gain from a longer run, so there is no yardstick: it ends at "
                f"{whole}, and at {shorter} in fewer steps. Lower the learning rate."
            )
        return cls(loss, (shorter - loss) / math.log(SHORTER))

    def efficiency(self, loss: float) -> float:
        return math.exp((loss - self.loss) / self.slope)


def trials(dense: Run, rates: Sequence[float]) -> list[Run]:
    return [dense._replace(setting=replace(dense.setting, learning_rate=rate)) for rate in rates]


def best_rate(runs: Runs, dense: Run, rates: Sequence[float]) -> float:
    """By the validation loss of those of the `trials` that have finished without diverging."""
    scores = zip(rates, map(runs.get, trials(dense, rates)), strict=True)
    losses = {rate: score["validation"] for rate, score in scores if score}
    finite = [rate for rate, loss in losses.items() if math.isfinite(loss)]
    return min(finite, key=losses.__getitem__, default=rates[0])


def measure(runs: Runs, settings: Mapping[str, Run]) -> dict[str, list[Scores]]:
    """The scores by seed of each setting that has finished runs, against that named "dense"."""
    whole, shorter = runs.by_seed(settings["dense"]), runs.get(settings["dense"].shorter())
    if not (whole and shorter):
        return {}
    curve = DenseCurve.through([scores["held-out"] for scores in whole], shorter["held-out"])

    def compared(loss: float) -> Scores:
        return {"loss over dense": loss - curve.loss, "token efficiency": curve.efficiency(loss)}

    return {
        name: [compared(scores["held-out"]) for scores in by_seed]
        for name, run in settings.items()
        if (by_seed := runs.by_seed(run))
    }
