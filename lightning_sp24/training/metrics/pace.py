"""Recording each phase's step times and losses without waiting for the GPU. They decide nothing."""

import statistics
import time
from collections import deque
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.errors import warn

Kind = Literal["dense", "sparse", "other"]
"""A dense step that does other work than the sparse ones, such as calibration, is no baseline."""
_Mark = float | torch.cuda.Event

_LOSS_WINDOW = 8
"""The steps at each end of a phase over which the summary averages the loss."""
_KEPT_STEPS = 512
_MOST_POINTS = 128
_CLEARLY_SLOWER = {16: 1.10, 64: 1.05, 256: 1.02}
"""The ratio of medians that is more than noise, by the number of steps of the rarer kind."""


class Curve:
    """Means over equal runs of steps, which widen so that its memory does not grow with a run."""

    def __init__(self) -> None:
        self._sums: list[tuple[int, Tensor | float, int]] = []
        """Each run's last step, its sum, and its number of values."""
        self._width = 1

    def add(self, step: int, value: Tensor | float) -> None:
        if self._sums and self._sums[-1][2] < self._width:
            _, total, count = self._sums.pop()
            self._sums.append((step, total + value, count + 1))
            return
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._width *= 2
            self._sums = [(late[0], early[1] + late[1], self._width) for early, late in pairs]
        self._sums.append((step, value, 1))

    def points(self) -> dict[int, float]:
        return {step: float(total) / count for step, total, count in self._sums}


class Trace(NamedTuple):
    """What the plot draws of a stretch. Its curves are by the number of steps done."""

    name: str
    start: int
    stop: int
    losses: dict[int, float]
    milliseconds: dict[int, float]


class Stretch:
    """Consecutive steps that do the same work: a phase, or the part of one that calibrates."""

    def __init__(self, phase: int, name: str, kind: Kind, start: int) -> None:
        self.phase, self.name, self.kind, self.start, self.stop = phase, name, kind, start, start
        self.timed_steps, self.seconds = 0, 0.0
        self.warm: deque[float] = deque(maxlen=_KEPT_STEPS)
        """The latest step times, without the first, in which kernels compile and memory grows."""
        self._first_losses: list[Tensor] = []
        self._last_losses: deque[Tensor] = deque(maxlen=_LOSS_WINDOW)
        self._losses, self._times = Curve(), Curve()

    def add_time(self, step: int, seconds: float) -> None:
        if self.timed_steps:
            self.warm.append(seconds)
            self._times.add(step, 1000 * seconds)
        self.timed_steps += 1
        self.seconds += seconds

    def add_loss(self, step: int, loss: Tensor) -> None:
        if len(self._first_losses) < _LOSS_WINDOW:
            self._first_losses.append(loss)
        self._last_losses.append(loss)
        self._losses.add(step, loss)

    def median(self) -> float:
        return statistics.median(self.warm or [self.seconds])

    def losses_at_ends(self) -> list[float]:
        """The means over its first and its last steps, if it has heard a loss."""
        count = max(self.timed_steps // 2, 1)
        ends = self._first_losses[:count], list(self._last_losses)[-count:]
        return [statistics.fmean(map(float, end)) for end in ends if end]

    def trace(self) -> Trace:
        return Trace(self.name, self.start, self.stop, self._losses.points(), self._times.points())


class Pace:
    """A step lasts from its first batch's start to its update's end, so evaluation is left out."""

    def __init__(self, device: torch.device) -> None:
        self.stretches: list[Stretch] = []
        self._device = device
        self._open: tuple[int, _Mark] | None = None
        self._queued: deque[tuple[Stretch, int, _Mark, _Mark]] = deque()
        self._losses: list[Tensor] = []
        self._are_shares = True
        self._checks = dict(_CLEARLY_SLOWER)

    def begin(self, step: int, phase: int, name: str, kind: Kind) -> None:
        if not self.stretches or self.stretches[-1].name != name:
            self.stretches.append(Stretch(phase, name, kind, step))
        self._open = None if (start := self._mark()) is None else (step + 1, start)
        self._losses = []

    def see_loss(self, loss: object, is_share: bool) -> None:
        """A micro-batch's loss. A share has been divided so that a step's add up."""
        if self._open and isinstance(loss, Tensor) and loss.numel() == 1:
            # A copy, as a CUDA graph would write over it.
            self._losses.append(loss.detach().to(self._device, torch.float32, copy=True))
            self._are_shares = is_share

    def end(self) -> None:
        if self._open and (end := self._mark()) is not None:
            stretch = self.stretches[-1]
            stretch.stop, start = self._open
            self._queued.append((stretch, stretch.stop, start, end))
            if losses := self._losses:
                total = sum(losses[1:], losses[0])
                stretch.add_loss(stretch.stop, total if self._are_shares else total / len(losses))
            self.collect(wait=False)
            self._warn_if_slower()
        self._open = None

    def collect(self, wait: bool) -> None:
        """Gives the stretches the times of the steps that the GPU has finished, or of all."""
        while self._queued:
            stretch, step, start, end = self._queued[0]
            if isinstance(start, float) or isinstance(end, float):
                stretch.add_time(step, end - start)  # type: ignore[operator]
            elif wait or end.query():
                end.synchronize()
                stretch.add_time(step, start.elapsed_time(end) / 1000)
            else:
                return
            self._queued.popleft()

    def warm_steps(self, kind: Kind) -> int:
        return sum(len(stretch.warm) for stretch in self.stretches if stretch.kind == kind)

    def median(self, kind: Kind) -> float:
        alike = (stretch.warm for stretch in self.stretches if stretch.kind == kind)
        return statistics.median(chain.from_iterable(alike))

    def _mark(self) -> _Mark | None:
        if self._device.type != "cuda":
            return time.perf_counter()
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _warn_if_slower(self) -> None:
        due = next(iter(self._checks), None)
        if due is None or min(self.warm_steps("dense"), self.warm_steps("sparse")) < due:
            return
        dense, sparse = self.median("dense"), self.median("sparse")
        if sparse > self._checks.pop(due) * dense:
            self._checks.clear()
            warn(
                f"Sparse steps take {1000 * sparse:.1f} ms so far, and this run's dense ones "
                f"{1000 * dense:.1f} ms: right results, but no speed-up. It takes a GPU with "
                "sparse tensor cores, wide layers and many tokens in a batch. Raise the batch "
                "size, use torch.compile, or raise `mask_interval` if masked weights are sharded. "
                "Otherwise, recipe='dense' is the faster way to a dense model."
            )
