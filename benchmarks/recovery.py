"""Training a pruned language model back toward its dense self, with perplexity along the way."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from benchmarks.clock import now
from benchmarks.models import blocks
from lightning_sp24 import Sparse24Session
from lightning_sp24.pruning.oneshot.sampling import vary_starts

POINTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
"""The fractions of the run at which it is scored. The learning rate is 0 only at the last."""
_WARM_UP_STEPS = 20


class Training(NamedTuple):
    seconds: float
    batch: int
    learning_rate: float


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    with torch.compiler.set_stance("force_eager"):
        losses = [float(model(ids, labels=ids).loss) for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def streamline(model: Any) -> None:
    """GPT-2's odd vocabulary gets slow GEMMs, and its GELU is spelled out in eight kernels."""
    model.resize_token_embeddings(pad_to_multiple_of=64)
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))


def recover(
    model: Any, teacher: Any, rows: Tensor, training: Training
) -> Iterator[tuple[int, float]]:
    """Pauses at each of the `POINTS`, with the tokens and the seconds so far, compiling included.

    Dropout stays off, as it would only blur the teacher's targets. So would bf16, which rounds
    GPT-2's logits, at about -100, to halves.
    """
    if len(rows) < training.batch:
        raise ValueError(f"A batch takes {training.batch} sequences, and the text has {len(rows)}.")
    device, is_gpu = model.device, model.device.type == "cuda"
    began, batches = now(device), _epochs(rows.to(device), training.batch)
    if is_gpu:
        for block in (*blocks(model), *blocks(teacher)):
            block.compile(dynamic=False)
    model.get_input_embeddings().requires_grad_(False)  # the text lacks most rare tokens
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=is_gpu)
    session = Sparse24Session(model.eval(), optimizer, recipe="keep", layers="all", distill=teacher)
    with contextlib.redirect_stdout(io.StringIO()):
        session.start()
    steps = 0
    for point in POINTS:
        while (share := (now("cpu") - began) / training.seconds) < point:  # without waiting
            steps += 1
            rate = training.learning_rate * min(steps / _WARM_UP_STEPS, 1) * (1 - share)
            optimizer.param_groups[0]["lr"] = rate
            with torch.autocast(device.type, torch.float16, enabled=is_gpu):
                model(input_ids=next(batches), use_cache=False)
                loss = session.divergence()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if point == 1:
            session.finish()
        paused = now(device)
        yield steps * training.batch * rows.shape[1], paused - began
        began += now(device) - paused


def _epochs(rows: Tensor, batch: int) -> Iterator[Tensor]:
    shuffling = torch.Generator().manual_seed(0)
    while True:
        order = torch.randperm(len(rows), generator=shuffling)
        yield from vary_starts(rows[order[: len(rows) // batch * batch]]).split(batch)
