"""Eager steps through the real trainers, with the callback and with none."""

import contextlib
import gc
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import lightning
import torch
import transformers
from torch import Tensor, nn

from benchmarks.models import HOST_BOUND, Batch, Workload, adamw
from benchmarks.table import Table
from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback

SPARSE_AT_ONCE = [Phase(0)]
"""The default recipe without its dense warm-up, which would fall among the timed steps."""


class Stopwatch:
    """Times the steps after a warm-up, from the end of one step to the end of another."""

    def __init__(self, warm_up: int, timed: int) -> None:
        self.warm_up, self.timed = warm_up, timed
        self.marks: list[float] = []

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed + 1  # the last step also does the end-of-run work

    def step_ended(self, step: int) -> None:
        if step in (self.warm_up, self.warm_up + self.timed):
            torch.cuda.synchronize()
            self.marks.append(time.perf_counter())


def run(models: dict[str, Workload]) -> Iterator[Table]:
    for trainer, fit in (("Lightning", _fit_lightning), ("the HF Trainer", _fit_huggingface)):
        table = Table(f"Eager step through {trainer}: the default callback over none")
        for name, workload in (models | HOST_BOUND).items():
            timed = 100 if name in HOST_BOUND else 8
            dense, sparse = (_measure(fit, workload, on, timed) for on in (False, True))
            table.rows[name] = {
                "dense ms": dense[0] * 1e3,
                "callback x": dense[0] / sparse[0],
                "dense GiB": dense[1] / 2**30,
                "memory, % of dense": 100 * sparse[1] / dense[1],
            }
        yield table


def _measure(
    fit: Callable[[nn.Module, Batch, bool, Stopwatch], None],
    workload: Workload,
    sparse: bool,
    timed: int,
) -> tuple[float, int]:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    watch = Stopwatch(4, timed)
    with contextlib.redirect_stdout(io.StringIO()):
        fit(workload.build(), workload.batch(), sparse, watch)
    return (watch.marks[1] - watch.marks[0]) / timed, torch.cuda.max_memory_allocated()


def _fit_lightning(model: nn.Module, batch: Batch, sparse: bool, watch: Stopwatch) -> None:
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

        # These two spare the teardown a long copy to the host.
        def on_train_end(self) -> None:
            self.trainer.optimizers[0].state.clear()

        def cpu(self) -> "Module":
            return self

    lightning.Trainer(
        devices=1,
        precision="bf16-mixed",
        max_steps=watch.steps,
        callbacks=[Sparse24Callback(schedule=SPARSE_AT_ONCE)] if sparse else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(range(watch.steps)))  # type: ignore[arg-type]


def _fit_huggingface(model: nn.Module, batch: Batch, sparse: bool, watch: Stopwatch) -> None:
    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            watch.step_ended(state.global_step)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            bf16=True,
            max_steps=watch.steps,
            per_device_train_batch_size=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=list(range(watch.steps)),  # type: ignore[arg-type]
            data_collator=lambda _: dict(batch),
            callbacks=[
                Timing(),
                *([Sparse24TrainerCallback(schedule=SPARSE_AT_ONCE)] if sparse else []),
            ],
            optimizers=(adamw(model), None),
        )
        trainer.train()
        trainer.accelerator.free_memory()
