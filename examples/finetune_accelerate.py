"""Fine-tune a causal language model into 2:4, in a hand-written accelerate loop.

Start it with `python` or `accelerate launch`. With --resume it goes on from its last checkpoint.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from accelerate import Accelerator  # type: ignore[import-untyped]
from torch.utils.data import DataLoader

from common import (
    PRETRAINED_RECIPES,
    WARMUP_SHARE,
    has_bf16_gpu,
    make_parser,
    parse_options,
    positive_int,
    print_outcome,
)
from language_modeling import load_task
from lightning_sp24 import Sparse24Session


def batches_from(step: int, loader: Any, accelerator: Accelerator) -> Iterator[Any]:
    epoch, done = divmod(step, len(loader))
    while True:
        loader.set_epoch(epoch)
        yield from accelerator.skip_first_batches(loader, done) if done else loader
        epoch, done = epoch + 1, 0


@torch.no_grad()
def held_out_loss(model: Any, loader: Any, accelerator: Accelerator) -> float:
    model.eval()
    losses = [accelerator.gather(model(**batch).loss[None]) for batch in loader]
    model.train()
    return torch.cat(losses).mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, PRETRAINED_RECIPES)
    parser.add_argument("--model", required=True, help="a hub name or a local folder")
    parser.add_argument("--save-every", type=positive_int, default=500, help="default: 500 steps")
    parser.add_argument("--resume", action="store_true", help="from the checkpoint in --output")
    options = parse_options(parser, argv)
    checkpoint = options.output / "checkpoint"
    if options.resume and (options.dense or not checkpoint.is_dir()):
        parser.error(f"--resume needs the checkpoint of a sparse run in {checkpoint}")

    accelerator = Accelerator(
        mixed_precision="bf16" if has_bf16_gpu() else "no",  # sparse tensor cores need 16 bits
        cpu=not torch.cuda.is_available(),
        step_scheduler_with_optimizer=False,
    )
    accelerator.dataloader_config.use_seedable_sampler = True
    task = load_task(options)
    optimizer = torch.optim.AdamW(task.model.parameters(), options.learning_rate)
    warmup = int(WARMUP_SHARE * options.steps)
    model, optimizer, scheduler, train, validation = accelerator.prepare(
        task.model,
        optimizer,
        transformers.get_linear_schedule_with_warmup(optimizer, warmup, options.steps),
        DataLoader(task.train, options.batch_size, shuffle=True),
        DataLoader(task.validation, options.batch_size),
    )
    losses = {"before training": held_out_loss(model, validation, accelerator)}

    # These two statements and the `with` are the only changes that sparsity needs.
    session = Sparse24Session(
        model, optimizer, total_steps=options.steps, recipe=options.recipe, backend=options.backend
    )
    accelerator.register_for_checkpointing(session)
    if options.resume:
        accelerator.load_state(checkpoint)
    with contextlib.nullcontext() if options.dense else session:
        batches = batches_from(session.step, train, accelerator)
        for _ in range(session.step, options.steps):
            accelerator.backward(model(**next(batches)).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if session.step and session.step % options.save_every == 0:
                accelerator.save_state(checkpoint)

    losses["after training"] = held_out_loss(model, validation, accelerator)
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        task.model.save_pretrained(options.output, state_dict=weights)
        task.tokenizer.save_pretrained(options.output)
        print_outcome(session, losses, options.output)


if __name__ == "__main__":
    main()
