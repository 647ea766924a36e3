"""Telling when a step of a hand-written loop is over, from its optimizers alone."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

_COUNTERS: weakref.WeakSet["StepCounter"] = weakref.WeakSet()


class StepCounter:
    """A step is over when each optimizer has had its turn. One that a GradScaler skips has had it,
    as in the trainers: a fused optimizer could tell of a skip only by waiting for the GPU.
    """

    def __init__(self, optimizers: list[Optimizer], end_step: Callable[[], None]) -> None:
        self.known = set(map(_identity, optimizers))
        self._awaited, self._turns = set(self.known), set[int]()
        self._end_step, self.heard = end_step, 0
        _COUNTERS.add(self)
        if not hasattr(GradScaler.step, "_sp24_counts"):
            _listen_to_scalers(GradScaler.step)

    def remove(self) -> None:
        _COUNTERS.discard(self)
        ours, original = getattr(GradScaler.step, "_sp24_counts", (None, None))
        if not _COUNTERS and GradScaler.step is ours:  # or someone has wrapped it since
            GradScaler.step = original  # type: ignore[method-assign, assignment]

    def hear(self, optimizer: Optimizer) -> None:
        self.heard, turn = self.heard + 1, _identity(optimizer)
        if turn in self._turns:  # the others are idle, as a discriminator is until it joins in
            self._awaited, self._turns = self._turns, set()
            self._end_step()
        self._awaited.add(turn)
        self._turns.add(turn)
        if self._turns == self._awaited:
            self._turns = set()
            self._end_step()


def _identity(optimizer: Optimizer) -> int:
    """What an optimizer and its wrappers have in common. ZeRO-3 leaves its groups empty."""
    return next((id(tensor) for group in optimizer.param_groups for tensor in group["params"]), 0)


def _listen_to_scalers(original: Callable[..., Any]) -> None:
    """Wraps `GradScaler.step`, which has no hooks and calls nothing of an optimizer it skips."""

    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = [(counter, counter.heard) for counter in _COUNTERS]
        result = original(scaler, optimizer, *args, **kwargs)
        for counter, heard in before:
            if counter.heard == heard and _identity(optimizer) in counter.known:
                counter.hear(optimizer)
        return result

    vars(step)["_sp24_counts"] = step, original
    GradScaler.step = step  # type: ignore[method-assign, assignment]
