"""Which batches each rank trains on in each step. That depends only on how many have been drawn."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.structure import is_linear
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.pruning.oneshot.batches import Batch, writes_text
from lightning_sp24.weights.store import features

_TOKENS_ON_CPU = 2048
_MOST_OF_MEMORY = 0.75
_BYTES_PER_FEATURE = 8  # of each layer's input and output, for all that backward keeps


class Feed:
    """Deals out examples in shuffled epochs: sequences if all have one length, or else batches."""

    def __init__(
        self, model: nn.Module, batches: Sequence[Batch], tokens: int, ranks: Ranks
    ) -> None:
        self._model, self._ranks = model, ranks
        self._batches = [_without_labels(model, batch) for batch in batches]
        self.rows = None
        """All the token ids, [sequences, length], if the batches hold nothing else."""
        if length_of(model, batches):
            self.rows = torch.cat([batch.input.cpu() for batch in self._batches])
        self._count = len(batches if self.rows is None else self.rows)
        self.distinct_tokens = sum(batch.tokens for batch in batches)
        self._example_tokens = self.distinct_tokens / self._count
        self.examples = math.ceil(tokens / self._example_tokens)
        """How many are to be drawn in all."""
        # A longer run can afford larger steps: 4,096 tokens in a million, and 32,768 in 64 million.
        wanted = 4 * math.sqrt(tokens) / self._example_tokens / ranks.count
        self._own = 2 ** max(round(math.log2(wanted)), 0)
        self.per_step = self._own * ranks.count
        self._device = device = next(model.parameters()).device
        self._resident = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
        self._fit(_tokens_that_fit(model, device) / self._example_tokens)

    def fill_memory(self) -> None:
        """After the first step, which has shown what a micro-batch takes. A collective."""
        if self._device.type == "cuda":
            taken = torch.cuda.memory_reserved(self._device) - self._resident  # it is still cached
            room = _MOST_OF_MEMORY * (taken + torch.cuda.mem_get_info(self._device)[0])
            self._fit(self._at_once * max(room / taken, 1))

    def _fit(self, examples: float) -> None:
        """Sizes the micro-batches. As powers of two they have one shape, which compiles once."""
        most = max(min(self._ranks.gather(examples)), 1)
        self._at_once = min(2 ** int(math.log2(most)), self._own)

    def tokens(self, examples: int) -> int:
        return round(examples * self._example_tokens)

    def step(self, drawn: int) -> list[Batch]:
        """This rank's micro-batches. Every rank has as many."""
        count, ranks = self._count, self._ranks
        places = range(drawn, drawn + self.per_step)
        chosen = [_shuffled(count, place // count)[place % count] for place in places]
        if self.rows is None:
            return [self._batches[index] for index in chosen[ranks.index :: ranks.count]]
        rows = self.rows[chosen]
        if writes_text(self._model, has_encoder=False):
            rows = sampling.vary_starts(rows, seed=drawn)
        own = rows.chunk(ranks.count)[ranks.index].split(self._at_once)
        return [Batch((), {"input_ids": ids}) for ids in own]


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, epoch: int) -> list[int]:
    draws = torch.Generator().manual_seed(epoch)
    return torch.randperm(count, generator=draws, device="cpu").tolist()


def length_of(model: nn.Module, batches: Sequence[Batch]) -> int | None:
    """The one length of the batches' sequences, if they are token ids and nothing else."""
    lengths = set()
    for batch in (_without_labels(model, batch) for batch in batches):
        mask = batch.kwargs.get("attention_mask")
        is_unpadded = isinstance(mask, Tensor) and bool(mask.all())
        is_bare = len(batch.args) + len(batch.kwargs) - is_unpadded == 1
        ids = batch.args[0] if batch.args else batch.kwargs.get("input_ids")
        lengths.add(
            ids.shape[1] if is_bare and isinstance(ids, Tensor) and ids.dim() == 2 else None
        )
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"
    return lengths.pop() if takes_ids and len(lengths) == 1 else None


def _without_labels(model: Any, batch: Batch) -> Batch:
    """The teacher's predictions are the labels. Only a decoder behind an encoder reads its own."""
    if "labels" not in batch.kwargs:
        return batch
    labels = inspect.signature(model.forward).parameters.get("labels")
    is_required = labels is not None and labels.default is labels.empty
    if is_required or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return batch
    return Batch(
        batch.args, {name: value for name, value in batch.kwargs.items() if name != "labels"}
    )


def _tokens_that_fit(model: nn.Module, device: torch.device) -> int:
    """A low estimate, for the first step: in half of what is free beside the optimizer's state."""
    if device.type != "cuda":
        return _TOKENS_ON_CPU
    torch.cuda.empty_cache()
    width = sum(sum(features(layer)) for layer in model.modules() if is_linear(layer))
    return torch.cuda.mem_get_info(device)[0] // (2 * _BYTES_PER_FEATURE * width)
