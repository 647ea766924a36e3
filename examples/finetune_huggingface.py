"""Fine-tune a causal language model with 2:4 sparsity, using the HuggingFace Trainer."""

import argparse
from collections.abc import Sequence

import torch
import transformers

from language_modeling import (
    WARMUP_SHARE,
    Task,
    has_bf16_gpu,
    load_task,
    parse_options,
    print_outcome,
)
from lightning_sp24 import Sparse24TrainerCallback


def make_trainer(
    task: Task, options: argparse.Namespace, callback: Sparse24TrainerCallback | None
) -> transformers.Trainer:
    arguments = transformers.TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        warmup_steps=WARMUP_SHARE,
        bf16=has_bf16_gpu(),  # sparse tensor cores need 16-bit products
        use_cpu=not torch.cuda.is_available(),
        logging_steps=max(options.steps // 10, 1),
        save_strategy="no",
        seed=options.seed,
    )
    return transformers.Trainer(
        task.model,
        arguments,
        data_collator=transformers.default_data_collator,
        train_dataset=task.train,
        eval_dataset=task.validation,
        processing_class=task.tokenizer,
        callbacks=[callback] if callback else [],  # the only change that sparsity needs
    )


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_options(__doc__, argv)
    callback = None
    if not options.dense:
        callback = Sparse24TrainerCallback(recipe=options.recipe, backend=options.backend)
    trainer = make_trainer(load_task(options), options, callback)

    losses = {"before training": trainer.evaluate()["eval_loss"]}
    trainer.train()
    losses["after training"] = trainer.evaluate()["eval_loss"]

    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print_outcome(callback, losses, options.output)


if __name__ == "__main__":
    main()
