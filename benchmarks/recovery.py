"""Training a pruned language model back toward its dense self, with perplexity along the way."""

import contextlib
import io
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lightning_sp24 import Sparse24Session

POINTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""The fractions of the run at which it is scored. The learning rate is 0 only at the last."""


class Training(NamedTuple):
    steps: int
    batch: int
    learning_rate: float


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [float(model(ids, labels=ids).loss) for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def streamline(model: Any) -> None:
    """GPT-2's odd vocabulary gets slow GEMMs, and its GELU is spelled out in eight kernels."""
    model.resize_token_embeddings(pad_to_multiple_of=64)
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))


def recover(
    model: Any, teacher: Any, rows: Tensor, training: Training
) -> Iterator[tuple[int, float]]:
    """Pauses at each of the `POINTS`, with the tokens and the seconds of training so far.

    Dropout stays off, as it would only blur the teacher's targets.
    """
    steps, batch, learning_rate = training
    if len(rows) < batch:
        raise ValueError(f"A batch takes {batch} sequences, and the text has {len(rows)}.")
    device, pauses = model.device, {math.ceil(it * steps) for it in POINTS}
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    session = Sparse24Session(
        model.eval(), optimizer, total_steps=steps, recipe="keep", layers="all", distill=teacher
    )
    with contextlib.redirect_stdout(io.StringIO()):
        session.start()
    seconds, resumed = 0.0, now(device)
    for step, ids in enumerate(itertools.islice(_epochs(rows.to(device), batch), steps), 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            model(input_ids=ids, use_cache=False)
            loss = session.divergence()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == steps:
            session.finish()
        if step in pauses:
            seconds += now(device) - resumed
            yield step * ids.numel(), seconds
            resumed = now(device)


def _epochs(rows: Tensor, batch: int) -> Iterator[Tensor]:
    shuffling = torch.Generator().manual_seed(0)
    while True:
        order = torch.randperm(len(rows), generator=shuffling)
        yield from _vary_starts(rows[order[: len(rows) // batch * batch]]).split(batch)


def _vary_starts(sequences: Tensor) -> Tensor:
    """Rotates every other one. A model treats its first token apart, and real ones can be any."""
    count, length = sequences.shape
    shifts = torch.randint(length, (count, 1), generator=torch.Generator().manual_seed(0))
    shifts[1::2] = 0
    return sequences.gather(1, ((torch.arange(length) + shifts) % length).to(sequences.device))
