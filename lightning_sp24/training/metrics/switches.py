"""The training loss on either side of each change of phase. Only a summary reads the values."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

WINDOW = 8
"""The steps on each side, over which the loss is averaged."""

_Step = list[Tensor]


class Switch(NamedTuple):
    step: int
    before: float
    after: float


class Switches:
    def __init__(self) -> None:
        self._recent: deque[_Step] = deque(maxlen=WINDOW)
        self._seen: list[tuple[int, list[_Step], list[_Step]]] = []
        self._phase: int | None = None
        self._current: _Step | None = None
        self._sums = True

    def begin_step(self, step: int, phase: int, is_near_switch: bool) -> None:
        if self._phase not in (None, phase):
            self._seen.append((step, list(self._recent), []))
            self._recent.clear()
        self._phase = phase
        follows_switch = bool(self._seen) and len(self._seen[-1][2]) < WINDOW
        self._current = [] if is_near_switch or follows_switch else None
        if self._current is not None:
            self._recent.append(self._current)
            if follows_switch:
                self._seen[-1][2].append(self._current)

    def see(self, loss: object, is_share: bool) -> None:
        """A micro-batch's loss. A share has been divided so that a step's add up."""
        if self._current is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            self._current.append(loss.detach().clone())  # a CUDA graph would write over it
            self._sums = is_share

    def read(self) -> tuple[Switch, ...]:
        return tuple(
            Switch(step, self._mean(before), self._mean(after))
            for step, before, after in self._seen
            if any(before) and any(after)
        )

    def _mean(self, steps: Iterable[Sequence[Tensor]]) -> float:
        losses = [sum(map(float, it)) / (1 if self._sums else len(it)) for it in steps if it]
        return sum(losses) / len(losses)
