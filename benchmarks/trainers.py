"""Eager steps through the real trainers, with the callback and with none."""

import contextlib
import gc
import io
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from torch import Tensor, nn

from benchmarks import hf_trainer
from benchmarks.busy import busy_time, kernel_spans
from benchmarks.models import SMALL_BATCHES, Batch, Workload, adamw
from benchmarks.steps import FASTEST
from benchmarks.table import Table
from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback

SPARSE_AT_ONCE = [Phase(0)]
"""The default recipe without its dense warm-up, which would fall among the timed steps."""
WITH_DECAY = [Phase(0, masked_decay=2e-4)]
"""The same in a run of 10,000 steps or more."""

SETTINGS: dict[str, dict[str, Any] | None] = {
    "dense": None,
    "default": {"schedule": SPARSE_AT_ONCE},
    "with decay": {"schedule": WITH_DECAY},
    "fp8=True": {"schedule": SPARSE_AT_ONCE, "fp8": True},
    "fp8='all'": {"schedule": SPARSE_AT_ONCE, "fp8": "all"},
    "fastest": {"schedule": SPARSE_AT_ONCE, **FASTEST},
}
_WARM_UP, _FEWEST_TIMED, _TIMED_SECONDS = 4, 4, 1.0


class Stopwatch:
    """Times the steps after a warm-up, from the end of one step to the end of another."""

    def __init__(self, timed: int) -> None:
        self.timed = timed
        self.steps = _WARM_UP + timed + 1  # the last step also does the end-of-run work
        self.seconds = 0.0

    def step_ended(self, step: int) -> None:
        if step in (_WARM_UP, _WARM_UP + self.timed):
            torch.cuda.synchronize()
            self.start() if step == _WARM_UP else self.stop()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self.seconds = (time.perf_counter() - self._started) / self.timed


class BusyWatch(Stopwatch):
    """Counts only the time in which the GPU runs a kernel or a copy."""

    def start(self) -> None:
        self._profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profiler.start()

    def stop(self) -> None:
        self._profiler.stop()
        self.seconds = sum(busy_time(kernel_spans(self._profiler)).values()) / self.timed


class Trainer(NamedTuple):
    fit: Callable[[nn.Module, Batch, list[Any], Stopwatch], None]
    callback: Callable[..., Any]

    def measure(self, workload: Workload, callbacks: list[Any], watch: Stopwatch) -> float:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with contextlib.redirect_stdout(io.StringIO()):
            self.fit(workload.build(), workload.batch(), callbacks, watch)
        return watch.seconds

    def callbacks(self, setting: str) -> list[Any]:
        return [] if (options := SETTINGS[setting]) is None else [self.callback(**options)]


def run(models: dict[str, Workload]) -> Iterator[Table]:
    workloads = models | SMALL_BATCHES
    tables = {
        trainer: Table(
            f"Eager step through {name}: the callback over none",
            {model: _wall_times(trainer, workload) for model, workload in workloads.items()},
        )
        for name, trainer in TRAINERS.items()
    }
    # Last, as a process that has used the profiler stays slower at launching kernels.
    for trainer, table in tables.items():
        for model, row in table.rows.items():
            for setting in ("dense", "default", "fastest"):
                busy = trainer.measure(workloads[model], trainer.callbacks(setting), BusyWatch(1))
                row[f"{setting} GPU-busy ms"] = busy * 1e3
        yield table


def _wall_times(trainer: Trainer, workload: Workload) -> dict[str, float]:
    """Each setting runs twice, in mirrored order, and its faster run counts."""
    rough = trainer.measure(workload, [], Stopwatch(1))
    timed = max(_FEWEST_TIMED, round(_TIMED_SECONDS / rough))
    seconds, peak = dict.fromkeys(SETTINGS, math.inf), {}
    for setting in (*SETTINGS, *reversed(SETTINGS)):
        taken = trainer.measure(workload, trainer.callbacks(setting), Stopwatch(timed))
        seconds[setting] = min(seconds[setting], taken)
        peak[setting] = torch.cuda.max_memory_allocated()
    dense = seconds.pop("dense")
    return {
        "dense ms": dense * 1e3,
        **{f"{setting} x": dense / taken for setting, taken in seconds.items()},
        **{
            f"{setting} memory %": 100 * peak[setting] / peak["dense"]
            for setting in ("default", "fastest")
        },
    }


def _fit_lightning(model: nn.Module, batch: Batch, callbacks: list[Any], watch: Stopwatch) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, _: object) -> Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            watch.step_ended(self.global_step)

        # These two spare the teardown a long copy to the CPU.
        def on_train_end(self) -> None:
            self.trainer.optimizers[0].state.clear()

        def cpu(self) -> "Module":
            return self

    lightning.Trainer(
        devices=1,
        precision="bf16-mixed",
        max_steps=watch.steps,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(range(watch.steps)))  # type: ignore[arg-type]


def _fit_huggingface(
    model: nn.Module, batch: Batch, callbacks: list[Any], watch: Stopwatch
) -> None:
    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            watch.step_ended(state.global_step)

    batches = itertools.repeat(batch)
    hf_trainer.train(model, batches, watch.steps, [Timing(), *callbacks], adamw(model))


TRAINERS = {
    "Lightning": Trainer(_fit_lightning, Sparse24Callback),
    "the HF Trainer": Trainer(_fit_huggingface, Sparse24TrainerCallback),
}
