"""A run's mean step time on a model of real width, from the step of each of its phases."""

import contextlib
import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from benchmarks import steps
from benchmarks.models import Workload
from benchmarks.recipes.pretraining import Pretraining
from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session
from lightning_sp24.conversion.later_blocks import select_later_blocks
from lightning_sp24.core.config import Target
from lightning_sp24.training.schedule import Timeline


def shares(options: Mapping[str, Any], total_steps: int) -> list[tuple[Phase, float]]:
    """The phases of a run from scratch, each with its fraction of the steps."""
    checked = Sparse24Callback(**options)._options
    phases = checked.phases(checked.recipe_for(are_trained=False), total_steps)
    return Timeline.resolve(phases, total_steps).shares(total_steps)


def chosen_layers(options: Mapping[str, Any], model: nn.Module) -> dict[str, Target]:
    """Those of a run from scratch, by name, so that a schedule of one phase keeps them."""
    checked = Sparse24Callback(**options)._options
    decisions = checked.converter.selection.decide(model)
    if checked.takes_later_blocks(checked.recipe_for(are_trained=False)):
        decisions = select_later_blocks(model, decisions)
    return {decision.name: decision.target for decision in decisions if decision.target}


class StepTimes:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.seconds: dict[str, float] = {}

    def mean(self, setting: Pretraining, total_steps: int) -> float:
        if (options := setting.options) is None:
            return self._time(setting.baseline)
        return sum(
            share * self._of(options, phase) for phase, share in shares(options, total_steps)
        )

    def _of(self, options: Mapping[str, Any], phase: Phase) -> float:
        """Each on a new model: weights that an earlier phase has zeroed would draw less power."""
        if phase.enabled:
            return self._time("dense", options, replace(phase, start=0))
        return self._time("our dense FP8" if options.get("fp8") == "all" else "dense")

    def _time(
        self, baseline: str, options: Mapping[str, Any] | None = None, phase: Phase | None = None
    ) -> float:
        def start(model: nn.Module, optimizer: Optimizer) -> None:
            if options is not None:
                alone = {**options, "layers": chosen_layers(options, model), "schedule": [phase]}
                run.enter_context(Sparse24Session(model, optimizer, **alone))

        if (key := baseline if options is None else f"{options}, {phase}") not in self.seconds:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as run:
                step = steps.training_step(self._workload, baseline, on_start=start)
                self.seconds[key], _ = steps.measure(step)
        return self.seconds[key]
