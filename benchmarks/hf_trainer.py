"""A run of the HuggingFace Trainer that saves and reports nothing."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.models import Batch


def train(
    model: nn.Module,
    batches: Iterator[Batch],
    steps: int,
    callbacks: list[Any],
    optimizer: torch.optim.Optimizer | None = None,
    **arguments: Any,
) -> None:
    """Trains under bf16 autocast, with the Trainer's own optimizer unless one is given."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                folder,
                bf16=True,
                max_steps=steps,
                per_device_train_batch_size=1,
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
                dataloader_pin_memory=False,
                remove_unused_columns=False,
                **arguments,
            ),
            train_dataset=list(range(steps)),  # type: ignore[arg-type]
            data_collator=lambda _: dict(next(batches)),
            callbacks=callbacks,
            optimizers=(optimizer, None),
        )
        trainer.train()
        trainer.accelerator.free_memory()
