"""Training one setting, and comparing several over seeds."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from operator import attrgetter
from typing import Any, NamedTuple

import lightning
import torch
import transformers
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor, nn
from torch._inductor import config as inductor_config

from benchmarks.models import Batch
from benchmarks.table import Table
from lightning_sp24 import Sparse24Callback

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_SHARE = 0.05

Scores = dict[str, float]


@dataclass(frozen=True)
class Setting:
    learning_rate: float
    options: Mapping[str, Any] | None = None
    """The callback's. None trains without it."""
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01


class Study(NamedTuple):
    title: str
    settings: Mapping[str, Any]
    score: Callable[[Any, int], Scores]
    """Trains one setting from one seed. It has to pickle, as a partial of a function does."""


class Learner(lightning.LightningModule):
    """A transformers model under AdamW, with a linear warm-up and a cosine decay."""

    def __init__(self, model: nn.Module, setting: Setting) -> None:
        super().__init__()
        self.model, self.setting = model, setting

    def training_step(self, batch: Batch) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        rate, betas, decay = attrgetter("learning_rate", "betas", "weight_decay")(self.setting)
        optimizer = torch.optim.AdamW(
            self.parameters(), rate, betas, weight_decay=decay, fused=True
        )
        steps = self.trainer.max_steps
        schedule = transformers.get_cosine_schedule_with_warmup(
            optimizer, round(WARM_UP_SHARE * steps), steps
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def cpu(self) -> "Learner":
        return self  # which the trainer calls at the end, before the model has been scored


def fit(
    model: nn.Module,
    batches: Sequence[Batch],
    setting: Setting,
    callbacks: Sequence[lightning.Callback] = (),
) -> Sparse24Callback | None:
    """One step for each batch, in bf16 on a GPU. The model is left on DEVICE, to be evaluated."""
    logging.disable(logging.INFO)  # the trainer's start-up messages
    sparsity = None if setting.options is None else Sparse24Callback(**setting.options)
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        precision="bf16-mixed" if DEVICE == "cuda" else "32-true",
        max_steps=len(batches),
        callbacks=[*([sparsity] if sparsity else []), *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore", PossibleUserWarning)
        loader: Any = torch.utils.data.DataLoader(batches, batch_size=None)  # type: ignore[arg-type]
        trainer.fit(Learner(model.train(), setting), loader)
    model.eval()
    return sparsity


def evaluating() -> contextlib.ExitStack:
    """Eager, since compiling for a few batches would take longer than they do."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.no_grad())
    stack.enter_context(torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"))
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack


def worker_pool(workers: int) -> ProcessPoolExecutor:
    """One small run leaves a GPU partly idle, so several share it, and the compiler's cache."""
    cores = max((os.cpu_count() or 1) // workers, 1)
    return ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (cores,))


def _start_worker(cores: int) -> None:
    torch.set_num_threads(1)
    inductor_config.compile_threads = cores  # or each worker starts a compiler on every core


def compare(study: Study, seeds: int, workers: int) -> dict[str, list[Scores]]:
    """Each setting's scores, by seed."""
    with worker_pool(workers) as pool:
        runs = {
            name: [pool.submit(study.score, setting, seed) for seed in range(seeds)]
            for name, setting in study.settings.items()
        }
    return {name: [run.result() for run in by_seed] for name, by_seed in runs.items()}


def summarise(title: str, scores: Mapping[str, Sequence[Scores]]) -> Table:
    table = Table(f"{title}: mean and standard deviation over seeds")
    for name, by_seed in scores.items():
        row = table.rows[name] = {}
        for metric in by_seed[0]:
            values = torch.tensor([run[metric] for run in by_seed], dtype=torch.float64)
            row[metric] = values.mean().item()
            if len(values) > 1:
                row[f"{metric} ±"] = values.std().item()
    return table
