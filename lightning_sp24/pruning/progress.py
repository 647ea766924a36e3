"""Saying how far a long stage has come, and how long it will still take."""

import sys
import time

_SECONDS_BETWEEN_LINES = 5


class Progress:
    """Prints whole lines, which read the same in a terminal, a notebook and a log."""

    def __init__(self, stage: str, total: float) -> None:
        self._stage, self._total, self._done = stage, total, 0.0
        self._began = self._printed = time.perf_counter()
        self._print("")

    def advance(self, work: float = 1) -> None:
        self._done += work
        now, fraction = time.perf_counter(), self._done / self._total
        if now - self._printed >= _SECONDS_BETWEEN_LINES and fraction < 1:
            self._printed = now
            left = duration((now - self._began) * (1 / fraction - 1))
            self._print(f": {fraction:.0%}, about {left} left")

    def _print(self, state: str) -> None:
        print(f"lightning_sp24: {self._stage}{state}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
