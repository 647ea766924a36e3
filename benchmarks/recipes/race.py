"""Loss against wall time at width 2048: each setting gets the steps that fit in dense's time."""

import itertools
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch

from benchmarks.recipes.pretraining import Pretraining, Scale, build, load
from benchmarks.recipes.runs import DEVICE, Scores, fit, summarise
from benchmarks.recipes.text import Corpus
from benchmarks.table import Table

SCALES = {
    "race": Scale(2048, 4, batch=64, steps=200),
    "short-step-race": Scale(2048, 2, batch=32, steps=300),
}
"""With the steps that dense gets."""
LEARNING_RATE = 3e-4
TRIAL_STEPS = 20
POINTS, HELD_OUT_ROWS = 20, 128
_FAST = {"layers": "all", "weight_grad": "mvue"}
SETTINGS = {
    "dense": Pretraining(LEARNING_RATE),
    "speedup": Pretraining(LEARNING_RATE, {"recipe": "speedup"}),
    "sparse, all + fp8": Pretraining(LEARNING_RATE, {"layers": "all", "fp8": True}),
    "sparse, all + mvue": Pretraining(LEARNING_RATE, _FAST),
    "sparse, all + mvue + fp8": Pretraining(LEARNING_RATE, _FAST | {"fp8": True}),
}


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
        self._resumed = _now()

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step * self._count < (len(self.points) + 1) * trainer.max_steps:
            return
        self._seconds += _now() - self._resumed
        # With gradients on, so that the graphs which were compiled for training serve.
        with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
            losses = [module.model(input_ids=it, labels=it).loss.item() for it in self._batches]
        self.points.append(Point(trainer.global_step, self._seconds, sum(losses) / len(losses)))
        self._resumed = _now()


def train(
    corpus: Corpus, scale: Scale, setting: Pretraining, seed: int, points: int
) -> list[Point]:
    curve = Curve(corpus, scale.batch, points)
    batches = corpus.batches(scale.batch, seed, scale.steps)
    fit(build(scale, setting, seed), batches, setting, [curve])
    return curve.points


def step_seconds(corpus: Corpus, scale: Scale, setting: Pretraining) -> float:
    """From two short runs, of which the first compiles every phase."""
    train(corpus, scale._replace(steps=TRIAL_STEPS // 2), setting, 0, 2)
    return train(corpus, scale._replace(steps=TRIAL_STEPS), setting, 0, 1)[-1].seconds / TRIAL_STEPS


def race(corpus: Corpus, scale: Scale, seeds: int) -> dict[str, list[list[Point]]]:
    """Each setting's curves, by seed. The runs take turns, since they are timed."""
    assert scale.steps is not None
    pace = {name: step_seconds(corpus, scale, setting) for name, setting in SETTINGS.items()}
    steps = {name: int(scale.steps * (pace["dense"] / pace[name])) for name in SETTINGS}
    curves: dict[str, list[list[Point]]] = {name: [] for name in SETTINGS}
    for seed, (name, setting) in itertools.product(range(seeds), SETTINGS.items()):
        curves[name].append(train(corpus, scale._replace(steps=steps[name]), setting, seed, POINTS))
    return curves


def run(name: str, train_text: Path, held_out: Path, seeds: int, out: Path) -> Table:
    scale = SCALES[name]
    curves = race(load(train_text, held_out, scale), scale, seeds)
    (out / f"{name}.json").write_text(json.dumps(curves))
    title = f"Llama of width {scale.width} with {scale.layers} layers"
    draw(title, curves, out / f"{name}.png")
    return tabulate(title, curves)


def tabulate(title: str, curves: Mapping[str, Sequence[list[Point]]]) -> Table:
    def scores(curve: list[Point], dense: list[Point]) -> Scores:
        steps, seconds, loss = curve[-1]
        reached = _seconds_to_reach(curve, dense[-1].loss) / dense[-1].seconds
        return {"steps": steps, "seconds": seconds, "held-out": loss, "time to dense's": reached}

    by_setting = {name: list(map(scores, runs, curves["dense"])) for name, runs in curves.items()}
    return summarise(f"{title}, in equal time", by_setting)


def draw(title: str, curves: Mapping[str, Sequence[list[Point]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in curves.items():
        _, seconds, losses = torch.tensor(runs)[:, POINTS // 5 :].unbind(2)
        axes.plot(seconds.mean(0), losses.mean(0), label=name)
        axes.fill_between(seconds.mean(0), losses.amin(0), losses.amax(0), alpha=0.2)
    final = torch.tensor(curves["dense"])[:, -1, 2].mean().item()
    axes.axhline(final, color="black", linewidth=0.8, linestyle=":", label="dense's final loss")
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.set_title(f"{title}: mean and range over seeds", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)


def _seconds_to_reach(curve: list[Point], loss: float) -> float:
    """Interpolated, and NaN if the curve stays above `loss`."""
    if curve[0].loss <= loss:
        return curve[0].seconds
    for before, after in itertools.pairwise(curve):
        if before.loss > loss >= after.loss:
            fraction = (before.loss - loss) / (before.loss - after.loss)
            return before.seconds + fraction * (after.seconds - before.seconds)
    return float("nan")


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
