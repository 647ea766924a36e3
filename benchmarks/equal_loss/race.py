"""Loss against wall time, through the trainer: each setting gets the first one's seconds."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from torch import nn

from benchmarks.clock import now
from benchmarks.equal_loss.phases import ShortRun
from benchmarks.equal_loss.record import Record
from benchmarks.equal_loss.settings import YARDSTICK
from benchmarks.recipes import text
from benchmarks.recipes.pretraining import Pretraining, Scale, build
from benchmarks.recipes.runs import DEVICE, fit, summarise
from benchmarks.recipes.text import Corpus
from benchmarks.table import Table

SCALE = YARDSTICK._replace(width=2048, layers=4, steps=1100)
"""With the steps that the first setting gets."""
LEARNING_RATE = 4e-4
POINTS, HELD_OUT_ROWS = 5, 512


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


Curves = dict[str, list[list[Point]]]
"""Each setting's curves, by seed."""


class Clock(lightning.Callback):
    """Stops after the given numbers of steps, and stands still while `meanwhile` runs."""

    def __init__(self, stops: Collection[int], meanwhile: Callable[[], object]) -> None:
        self._stops, self._meanwhile, self._elapsed, self._resumed = stops, meanwhile, 0.0, 0.0
        self.seconds: dict[int, float] = {}

    def on_train_start(self, *_: Any) -> None:
        self._resumed = now(DEVICE)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step in self._stops:
            self._elapsed += now(DEVICE) - self._resumed
            self.seconds[trainer.global_step] = self._elapsed
            self._meanwhile()
            self._resumed = now(DEVICE)


def train(corpus: Corpus, scale: Scale, setting: Pretraining, seed: int) -> list[Point]:
    model, steps = build(scale, setting, seed), scale.steps or 0
    stops, losses = {-(-steps * point // POINTS) for point in range(1, POINTS + 1)}, []
    clock = Clock(stops, lambda: losses.append(_held_out_loss(corpus, model)))
    fit(model, corpus.batches(scale.batch, seed, steps), setting, [clock])
    losses[-1] = _held_out_loss(corpus, model)  # of the model that the run hands back, without FP8
    return [Point(*stop, loss) for stop, loss in zip(clock.seconds.items(), losses, strict=True)]


def _held_out_loss(corpus: Corpus, model: nn.Module) -> float:
    rows, was_training = (
        corpus.held_out[:: len(corpus.held_out) // HELD_OUT_ROWS + 1],
        model.training,
    )
    loss = text.loss(model.eval(), rows)
    model.train(was_training)
    return loss


def step_seconds(corpus: Corpus, scale: Scale, setting: Pretraining) -> float:
    """A run's mean step, from one short run, which also compiles every phase for the race."""
    plan = ShortRun.standing_for(setting, scale.steps or 0)
    timed = [(stretch[2:-1], share) for stretch, share in plan.stretches]
    clock = Clock({stop for steps, _ in timed for stop in (steps.start, steps.stop)}, lambda: None)
    fit(build(scale, setting, 0), corpus.batches(scale.batch, 0, plan.steps), setting, [clock])
    return sum(
        share * (clock.seconds[steps.stop] - clock.seconds[steps.start]) / len(steps)
        for steps, share in timed
    )


def race(
    corpus: Callable[[], Corpus],
    scale: Scale,
    settings: Mapping[str, Pretraining],
    seeds: int,
    record: Record,
) -> Curves:
    """The runs take turns, since they are timed. A seed is kept once all of its runs have ended."""
    (first, pacemaker), *others = settings.items()
    paces: dict[str, float] = {}
    curves: Curves = {name: [] for name in settings}
    for seed in range(seeds):
        key = record.key(pacemaker, "race", scale, seed, [record.key(other) for _, other in others])
        if (heat := record.get(key)) is None:
            paces = paces or {
                name: step_seconds(corpus(), scale, setting) for name, setting in settings.items()
            }
            heat = [train(corpus(), scale, pacemaker, seed)]
            _, seconds, _ = end = heat[0][-1]
            # What the trials miss, such as a GPU that has warmed up, slows every setting alike.
            drift = seconds / end.step / paces[first]
            for name, setting in others:
                steps = max(round(seconds / (drift * paces[name])), 1)
                heat.append(train(corpus(), scale._replace(steps=steps), setting, seed))
            ends = (curve[-1] for curve in heat)
            paces = {name: end.seconds / end.step for name, end in zip(settings, ends, strict=True)}
            record.put(key, heat)
        for name, curve in zip(settings, heat, strict=True):
            curves[name].append([Point(*point) for point in curve])
    return curves


def tabulate(title: str, curves: Curves) -> Table:
    ends = {name: [curve[-1]._asdict() for curve in by_seed] for name, by_seed in curves.items()}
    return summarise(title, ends)


def draw(title: str, curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, by_seed in curves.items():
        _, seconds, losses = torch.tensor(by_seed).mean(0)[1:].t().tolist()
        axes.plot(seconds, losses, marker=".", label=name.replace("$", r"\$"))
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.set_title(title, fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)
