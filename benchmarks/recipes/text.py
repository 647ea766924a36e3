"""Language-modelling data: a training text and a held-out one, as rows of tokens."""

import lzma
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from benchmarks.models import Batch
from benchmarks.recipes.runs import DEVICE, Scores, evaluating

VALIDATION_SHARE = 0.02
_EVALUATION_BATCH = 16  # no larger than any training batch, so that it takes no more memory


def read_lines(path: Path) -> list[str]:
    """UTF-8 text, plain or .xz."""
    data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    return data.decode("utf-8-sig").splitlines(keepends=True)


class Corpus(NamedTuple):
    train: Tensor
    validation: Tensor
    """The end of the training text, never trained on. Every choice is made on it."""
    held_out: Tensor

    @classmethod
    def encode(
        cls,
        train: list[str],
        held_out: list[str],
        tokenize: Callable[[list[str]], Iterable[Iterable[int]]],
        length: int,
    ) -> Self:
        def rows(lines: list[str]) -> Tensor:
            ids = torch.tensor(
                [token for line in tokenize(lines) for token in line], dtype=torch.int32
            )
            if len(ids) < 2 * length:
                raise ValueError(f"Each text needs {2 * length} tokens, and one has {len(ids)}.")
            return ids[: len(ids) // length * length].view(-1, length)

        whole = rows(train)
        spared = max(round(VALIDATION_SHARE * len(whole)), 1)
        return cls(whole[:-spared], whole[-spared:], rows(held_out))

    def batches(self, size: int, seed: int, steps: int | None = None) -> list[Batch]:
        """One shuffled epoch, or its first `steps`, already on the device."""
        epoch = len(self.train) // size
        steps = epoch if steps is None else steps
        if not 0 < steps <= epoch:
            raise ValueError(f"The training text fills {epoch} batches, not {max(steps, 1)}.")
        order = torch.randperm(len(self.train), generator=torch.Generator().manual_seed(seed))
        tokens = self.train[order[: steps * size]].to(DEVICE, torch.int64)
        return [{"input_ids": rows, "labels": rows} for rows in tokens.split(size)]

    def losses(self, model: nn.Module) -> Scores:
        return {"validation": loss(model, self.validation), "held-out": loss(model, self.held_out)}


def loss(model: nn.Module, rows: Tensor) -> float:
    batches = rows.to(DEVICE, torch.int64).split(_EVALUATION_BATCH)
    with evaluating():
        total = sum(model(ids, labels=ids, use_cache=False).loss * len(ids) for ids in batches)
    return float(total) / len(rows)
