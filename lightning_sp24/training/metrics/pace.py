"""Timing a run's steps without waiting for the GPU. The times are reported, and decide nothing."""

import statistics
import time
from collections import Counter, defaultdict, deque
from itertools import chain
from typing import Literal

import torch

from lightning_sp24.errors import warn

Kind = Literal["dense", "sparse", "other"]
"""A step that calibrates, or in which only some layers are 2:4, is no baseline."""
_Label = tuple[int, Kind]
_Mark = float | torch.cuda.Event

_KEPT_STEPS = 512
_CLEARLY_SLOWER = {16: 1.10, 64: 1.05, 256: 1.02}
"""The ratio of medians that is more than noise, by the number of steps of the rarer kind."""


class Pace:
    """A step lasts from its first batch's start to its update's end, so evaluation is left out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open: tuple[_Label, _Mark] | None = None
        self._queued: deque[tuple[_Label, _Mark, _Mark]] = deque()
        self._seconds: dict[_Label, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_STEPS))
        self._cold: set[_Label] = set()
        self._counts: Counter[Kind] = Counter()
        self._checks = dict(_CLEARLY_SLOWER)

    def begin(self, phase: int, kind: Kind) -> None:
        self._open = None if (start := self._mark()) is None else ((phase, kind), start)

    def end(self) -> None:
        if self._open is not None and (end := self._mark()) is not None:
            self._queued.append((*self._open, end))
            self._collect(wait=False)
            self._warn_if_slower()
        self._open = None

    def step_seconds(self) -> dict[int, float]:
        """The median of each phase. It waits for the GPU."""
        self._collect(wait=True)
        labels = sorted(self._seconds, key=lambda label: (label[0], label[1] != "other"))
        return {label[0]: statistics.median(self._seconds[label]) for label in labels}

    def speedup(self) -> float | None:
        if not (self._counts["dense"] and self._counts["sparse"]):
            return None
        return self._median("dense") / self._median("sparse")

    def _median(self, kind: Kind) -> float:
        warm = self._seconds.keys() - self._cold
        runs = (self._seconds[label] for label in warm if label[1] == kind)
        return statistics.median(chain.from_iterable(runs))

    def _mark(self) -> _Mark | None:
        if self._device.type != "cuda":
            return time.perf_counter()
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _collect(self, wait: bool) -> None:
        while self._queued:
            label, start, end = self._queued[0]
            if isinstance(start, float) or isinstance(end, float):
                seconds = end - start  # type: ignore[operator]
            elif wait or end.query():
                end.synchronize()
                seconds = start.elapsed_time(end) / 1000
            else:
                return
            self._queued.popleft()
            if label in self._cold:  # a phase's first step compiles and allocates
                self._cold.remove(label)
                self._seconds[label].clear()
            elif label not in self._seconds:
                self._cold.add(label)
            self._seconds[label].append(seconds)
            self._counts[label[1]] += label not in self._cold

    def _warn_if_slower(self) -> None:
        due = next(iter(self._checks), None)
        if due is None or min(self._counts["dense"], self._counts["sparse"]) < due:
            return
        dense, sparse = self._median("dense"), self._median("sparse")
        if sparse > self._checks.pop(due) * dense:
            self._checks.clear()
            warn(
                f"Sparse steps take {1000 * sparse:.1f} ms, and this run's dense ones "
                f"{1000 * dense:.1f} ms: right results, but no speed-up. It takes a GPU with "
                "sparse tensor cores, wide layers and many tokens in a batch. Raise the batch "
                "size, use torch.compile, or raise `mask_interval` if the weights are sharded. "
                "Unless you need a 2:4 model, train dense."
            )
