"""A run's mean step on a model of real width, with the settings taking turns on the GPU."""

import contextlib
import functools
import gc
import io
import statistics
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from benchmarks import steps
from benchmarks.clock import now
from benchmarks.equal_loss.efficiency import what_ran
from benchmarks.equal_loss.phases import ShortRun
from benchmarks.equal_loss.settings import BASELINES
from benchmarks.models import Workload, adamw
from benchmarks.recipes.pretraining import Pretraining, compile_blocks
from benchmarks.recipes.runs import DEVICE, Scores
from lightning_sp24 import Sparse24Session

STEPS_A_TURN = 4
_SHARED_MEMORY = 7
"""What the moments, the gradients and the activations take, in units of one model's weights."""

Moments = dict[str, dict[str, Tensor]]


class Contender:
    """One setting's short run. Its weights are its own, since a recipe may put zeros in them."""

    def __init__(
        self, workload: Workload, setting: Pretraining, total_steps: int, moments: Moments
    ) -> None:
        self._plan = ShortRun.standing_for(setting, total_steps)
        model = workload.build(DEVICE)
        steps.SETTINGS[setting.baseline](model)
        if DEVICE == "cuda":
            compile_blocks(model)
        optimizer = adamw(model)
        for name, weight in model.named_parameters():
            if name not in moments:
                moments[name] = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": weight.new_zeros(()), **moments[name]}
        self._step = functools.partial(steps.take_step, model, workload.batch(), optimizer)
        self._session = None
        if (options := setting.options) is not None:
            self._session = Sparse24Session(
                model, optimizer, total_steps=self._plan.steps, **options
            )
        self.scores: Scores = {"step ms": 0.0, "GPU busy ms": 0.0}

    def turns(self) -> Iterator[bool]:
        """Takes the run's steps, pausing after each few, and adds each phase to `scores`."""
        taken = 0
        with self._session or contextlib.nullcontext():
            for stretch, share in self._plan.stretches:
                # A phase compiles in its first step, and a run measures itself in its last.
                timed, seconds = stretch[1:-2], []
                for _ in range(taken, timed.start):
                    self._step()
                for first in range(0, len(timed), STEPS_A_TURN):
                    seconds.append(self._mean_seconds(len(timed[first : first + STEPS_A_TURN])))
                    yield True
                self.scores["step ms"] += 1e3 * share * statistics.median(seconds)
                self.scores["GPU busy ms"] += 1e3 * share * self._busy_seconds()
                taken = timed.stop + 1
            for _ in range(taken, self._plan.steps):
                self._step()
        self.scores |= what_ran(self._session)

    def _mean_seconds(self, count: int) -> float:
        start = now(DEVICE)
        for _ in range(count):
            self._step()
        return (now(DEVICE) - start) / count

    def _busy_seconds(self) -> float:
        if DEVICE == "cpu":
            return self._mean_seconds(1)
        return sum(steps.kernel_seconds(self._step).values())


def measure(
    workload: Workload, settings: Mapping[str, Pretraining], total_steps: int
) -> Iterator[tuple[str, Scores]]:
    """Each setting's mean step, and its speed over the baselines that took turns with it."""
    baselines = [name for name in settings if name in BASELINES]
    others = [name for name in settings if name not in BASELINES]
    places = max(_models_that_fit(workload) - len(baselines), 1)
    for first in range(0, len(others) or 1, places):
        heat = {name: settings[name] for name in baselines + others[first : first + places]}
        times = _take_turns(workload, heat, total_steps)
        gc.collect()
        for name, scores in times.items():
            speeds = {
                f"over {baseline}": times[baseline]["step ms"] / scores["step ms"]
                for baseline in baselines
            }
            yield name, scores | speeds


def _take_turns(
    workload: Workload, settings: Mapping[str, Pretraining], total_steps: int
) -> dict[str, Scores]:
    moments: Moments = {}
    contenders = {
        name: Contender(workload, setting, total_steps, moments)
        for name, setting in settings.items()
    }
    running = [contender.turns() for contender in contenders.values()]
    with contextlib.redirect_stdout(io.StringIO()):
        while running:  # every other round in reverse, so that none always follows the same one
            running = [turns for turns in running if next(turns, False)][::-1]
    return {name: contender.scores for name, contender in contenders.items()}


def _models_that_fit(workload: Workload) -> int:
    if DEVICE == "cpu":
        return len(BASELINES) + 1
    weights = sum(weight.nbytes for weight in workload.build("meta").parameters())
    return int(torch.cuda.mem_get_info()[1] // weights) - _SHARED_MEMORY
