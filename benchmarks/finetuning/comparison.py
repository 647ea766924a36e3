"""One job's contenders, measured in mirrored order, with each row printed and saved at once."""

import json
import statistics
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from benchmarks.busy import busy_time
from benchmarks.finetuning.contenders import BASELINE, CONTENDERS
from benchmarks.finetuning.jobs import Job
from benchmarks.finetuning.turns import DEVICE, Turn, take_turn
from benchmarks.steps import milliseconds_by_kind
from benchmarks.table import Table

_LISTED_KERNELS = 25


class Comparison:
    """The results of one job. Each change to a row is appended to `file`, as a line of JSON."""

    def __init__(self, job: Job, names: Iterable[str], file: Path | None) -> None:
        self._job, self._file, self._started = job, file, time.strftime("%Y-%m-%d %H:%M:%S")
        self._turns: dict[str, list[Turn]] = defaultdict(list)
        self._names: list[str] = []
        self.failed: list[str] = []
        self.table = Table(str(job))
        for name in names:
            if obstacle := CONTENDERS[name].obstacle(job):
                print(f"{job}: {name} is left out, as {obstacle}.")
            else:
                self._names.append(name)

    def time(self, rounds: int, steps: int) -> None:
        """Gives each contender a turn in each round, with every other round in reverse."""
        print(f"\nTiming {self._job}", flush=True)
        for index in range(rounds):
            for name in self._names[:: -1 if index % 2 else 1]:
                if turn := self._take_turn(name, steps):
                    self._turns[name].append(turn)
                    self.table.rows = {name: self._row(name) for name in self._turns}
                    self._report(name, turn=turn.seconds)
        for name in self.table.rows:  # the baseline's last turn has moved every ratio
            self._save(name)
        print(f"\n{self.table.format()}", flush=True)

    def profile(self, detailed: Collection[str]) -> None:
        """Profiles a step of median length for each contender, and breaks down the `detailed`."""
        print(f"\nProfiling {self._job}", flush=True)
        kinds = Table("GPU time by kind of kernel, ms")
        for name in self.table.rows:
            if turn := self._take_turn(name, 1, profiles=True):
                seconds = busy_time(turn.kernels)
                busy = {"GPU-busy ms": 1e3 * sum(seconds.values()), "launches": len(turn.kernels)}
                self.table.rows[name] |= busy
                by_kind = milliseconds_by_kind(seconds)
                self._report(name, kinds=by_kind, kernels=seconds)
                if name in detailed:
                    kinds.rows[name] = by_kind
                    launches = Counter(kernel.name for kernel in turn.kernels)
                    for kernel, taken in Counter(seconds).most_common(_LISTED_KERNELS):
                        print(f"{1e3 * taken:9.2f} ms {launches[kernel]:5} x {kernel[:140]}")
        print("", *(table.format() for table in (self.table, kinds) if table.rows), sep="\n")

    def _take_turn(self, name: str, steps: int, profiles: bool = False) -> Turn | None:
        """Returns None for a contender that fails, which need not cost the others their turns."""
        if name not in self.failed:
            try:
                return take_turn(self._job, CONTENDERS[name], steps, profiles)
            except Exception:
                print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
                self.failed.append(name)
        return None

    def _row(self, name: str) -> dict[str, float]:
        def steps(name: str) -> list[float]:
            return [1e3 * seconds for turn in self._turns[name] for seconds in turn.seconds]

        def peak(name: str) -> int:
            return min(turn.peak_bytes for turn in self._turns[name])  # compiling takes some too

        median = statistics.median(steps(name))
        row = {"median ms": median, "longest ms": max(steps(name)), "peak GiB": peak(name) / 2**30}
        if BASELINE in self._turns:
            row["speed x"] = statistics.median(steps(BASELINE)) / median
            if DEVICE == "cuda":
                row["memory %"] = 100 * peak(name) / peak(BASELINE)
        return row

    def _report(self, name: str, **details: object) -> None:
        row = self.table.rows[name]
        cells = ", ".join(f"{column} {round(value, 2)}" for column, value in row.items())
        print(f"{time.strftime('%H:%M:%S')} {name}: {cells}", flush=True)
        self._save(name, **details)

    def _save(self, name: str, **details: object) -> None:
        if self._file:
            device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
            run = {"started": self._started, "device": device, "torch": torch.__version__}
            line = run | {"job": self.table.title, "contender": name} | self.table.rows[name]
            with self._file.open("a") as file:
                print(json.dumps(line | details), file=file)
