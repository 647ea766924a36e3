"""Loss against wall time, through the trainer: each setting gets the steps that fit in dense's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch

from benchmarks.clock import now
from benchmarks.equal_loss.settings import DENSE, YARDSTICK
from benchmarks.recipes.pretraining import Pretraining, Scale, build
from benchmarks.recipes.runs import DEVICE, fit
from benchmarks.recipes.text import Corpus
from benchmarks.table import Table

SCALE = YARDSTICK._replace(width=2048, layers=4, steps=1100)
"""With the steps that dense gets."""
LEARNING_RATE = 4e-4
TRIAL_STEPS = 20
POINTS, HELD_OUT_ROWS = 10, 256


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


class Curve(lightning.Callback):
    """Stops the clock at evenly spaced steps, to measure the loss on a few held-out batches."""

    def __init__(self, corpus: Corpus, batch: int, points: int) -> None:
        spread = torch.linspace(0, len(corpus.held_out) - 1, HELD_OUT_ROWS).long()
        self._batches = corpus.held_out[spread].to(DEVICE, torch.int64).split(batch)
        self._count, self._seconds, self._resumed = points, 0.0, 0.0
        self.points: list[Point] = []

    def on_train_start(self, *_: Any) -> None:
        self._resumed = now(DEVICE)

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step * self._count < (len(self.points) + 1) * trainer.max_steps:
            return
        self._seconds += now(DEVICE) - self._resumed
        # With gradients on, so that the graphs which were compiled for training serve.
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            losses = [module.model(input_ids=ids, labels=ids).loss.item() for ids in self._batches]
        self.points.append(Point(trainer.global_step, self._seconds, sum(losses) / len(losses)))
        self._resumed = now(DEVICE)


def train(corpus: Corpus, scale: Scale, setting: Pretraining, points: int) -> list[Point]:
    setting = replace(setting, learning_rate=LEARNING_RATE)
    curve = Curve(corpus, scale.batch, points)
    fit(build(scale, setting, 0), corpus.batches(scale.batch, 0, scale.steps), setting, [curve])
    return curve.points


def step_seconds(corpus: Corpus, scale: Scale, setting: Pretraining) -> float:
    """From two short runs, of which the first compiles every phase."""
    train(corpus, scale._replace(steps=TRIAL_STEPS // 2), setting, 2)
    return train(corpus, scale._replace(steps=TRIAL_STEPS), setting, 1)[-1].seconds / TRIAL_STEPS


def race(
    corpus: Corpus, scale: Scale, settings: Mapping[str, Pretraining]
) -> dict[str, list[Point]]:
    """The runs take turns, since they are timed."""
    step_seconds(corpus, scale, DENSE)
    curves = {"dense": train(corpus, scale, DENSE, POINTS)}
    for name, setting in settings.items():
        if name not in curves:
            steps = int(curves["dense"][-1].seconds / step_seconds(corpus, scale, setting))
            curves[name] = train(corpus, scale._replace(steps=steps), setting, POINTS)
    return curves


def tabulate(curves: Mapping[str, list[Point]]) -> Table:
    rows = {name: curve[-1]._asdict() for name, curve in curves.items()}
    return Table("The end of the race", rows)


def draw(title: str, curves: Mapping[str, list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        _, seconds, losses = zip(*curve[len(curve) // 4 :], strict=True)
        axes.plot(seconds, losses, marker=".", label=name.replace("$", r"\$"))
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.set_title(title, fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)
