"""Telling when a step of a hand-written loop is over, from its optimizers alone."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer


class StepCounter:
    """A step is over when each optimizer has had its turn. One that a GradScaler skips has had it,
    as in the trainers: a fused optimizer could tell of a skip only by waiting for the GPU.
    """

    def __init__(self, optimizers: list[Optimizer], end_step: Callable[[], None]) -> None:
        self._known = {_identity(it) for it in optimizers}
        self._awaited, self._turns = set(self._known), set[int]()
        self._end_step = end_step
        self.heard = 0
        _listen_to_scalers(self)

    def remove(self) -> None:
        _stop_listening(self)

    def hear(self, optimizer: Optimizer) -> None:
        self.heard += 1
        if (
            turn := _identity(optimizer)
        ) in self._turns:  # the others are idle, as a discriminator is until it joins in
            self._awaited, self._turns = self._turns, set()
            self._end_step()
        self._awaited.add(turn)
        self._turns.add(turn)
        if self._turns == self._awaited:
            self._turns = set()
            self._end_step()

    def hear_skipped(self, optimizer: Optimizer) -> None:
        if _identity(optimizer) in self._known:
            self.hear(optimizer)


def _identity(optimizer: Optimizer) -> int:
    """What an optimizer and its wrappers have in common. ZeRO-3 leaves its groups empty."""
    return next((id(it) for group in optimizer.param_groups for it in group["params"]), 0)


_COUNTERS: weakref.WeakSet[StepCounter] = weakref.WeakSet()


def _listen_to_scalers(counter: StepCounter) -> None:
    """A scaler that skips a step calls nothing of the optimizer's, and has no hooks."""
    _COUNTERS.add(counter)
    if hasattr(original := GradScaler.step, "_sp24_counts"):
        return

    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = [(it, it.heard) for it in _COUNTERS]
        result = original(scaler, optimizer, *args, **kwargs)
        for it, heard in before:
            if it.heard == heard:
                it.hear_skipped(optimizer)
        return result

    vars(step)["_sp24_counts"] = step, original
    GradScaler.step = step  # type: ignore[method-assign, assignment]


def _stop_listening(counter: StepCounter) -> None:
    _COUNTERS.discard(counter)
    ours, original = getattr(GradScaler.step, "_sp24_counts", (None, None))
    if not _COUNTERS and GradScaler.step is ours:  # or someone has wrapped it since
        GradScaler.step = original  # type: ignore[method-assign, assignment]
