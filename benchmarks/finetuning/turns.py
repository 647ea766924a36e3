"""A contender's turn at a job: one short run of the Trainer, timed or profiled."""

import contextlib
import gc
import io
import itertools
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import hf_trainer
from benchmarks.busy import Span, kernel_spans
from benchmarks.clock import now
from benchmarks.finetuning.contenders import Contender
from benchmarks.finetuning.jobs import Job
from lightning_sp24 import Sparse24TrainerCallback

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WARM_UP = [0.75, 0.25]
"""The quantiles of length of the untimed steps that follow a recipe's dense start. In the first
the callback measures its operands, and in the second the compiler learns that lengths vary."""
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Turn(NamedTuple):
    """What was measured in one run of the Trainer."""

    seconds: list[float]
    """Of each timed step."""
    peak_bytes: int
    """Over the whole run, as the dense start has to fit too."""
    kernels: list[Span]
    """Of the timed steps, if they were profiled."""


class _Laps(transformers.TrainerCallback):
    """Notes when each step from `first` to `last` ends, and then stops the run."""

    def __init__(self, first: int, last: int, profiles: bool) -> None:
        self._first, self._last, self._profiles = first, last, profiles and DEVICE == "cuda"
        self.ends: list[float] = []
        self.kernels: list[Span] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self._first:
            self.ends.append(now(DEVICE))
        if state.global_step == self._first and self._profiles:
            activities = [torch.profiler.ProfilerActivity.CUDA]
            self._profiler = torch.profiler.profile(activities=activities)
            self._profiler.start()
        if state.global_step == self._last:
            control.should_training_stop = True
            if self._profiles:
                self._profiler.stop()
                self.kernels = kernel_spans(self._profiler)


def take_turn(job: Job, contender: Contender, timed: int, profiles: bool = False) -> Turn:
    """Times steps whose lengths run evenly from the rarely short to the rarely long."""
    needed = len(_WARM_UP) + timed
    # One step more is planned than is taken, as the callback gathers statistics in a run's last.
    planned = next(n for n in itertools.count(needed) if n - contender.dense_steps(n) > needed)
    untimed = [0.5] * contender.dense_steps(planned) + _WARM_UP
    quantiles = torch.linspace(0, 1, timed).tolist() if timed > 1 else [0.5]
    batches = itertools.cycle(job.batches(untimed + quantiles))
    laps = _Laps(len(untimed), len(untimed) + timed, profiles)
    ours = [] if contender.options is None else [Sparse24TrainerCallback(**contender.options)]

    model = job.model.instance(DEVICE)
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with (
        contender.applied_to(model) as arguments,
        # cuDNN's attention plans anew for each length, and later turns would inherit the plans.
        sdpa_kernel(_WITHOUT_CUDNN) if job.is_padded else contextlib.nullcontext(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        hf_trainer.train(
            model,
            batches,
            planned,
            [*ours, laps],
            gradient_checkpointing=True,
            learning_rate=0.0,  # the same work, and every contender gets the same weights
            use_cpu=DEVICE == "cpu",
            **arguments,
        )
    if any(callback.summary().is_sparse for callback in ours):
        raise SystemExit(f"The callback took the weights for new and pruned them, in: {job}.")
    seconds = [end - start for start, end in itertools.pairwise(laps.ends)]
    return Turn(seconds, torch.cuda.max_memory_allocated(), laps.kernels)
