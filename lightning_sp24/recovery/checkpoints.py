"""A recovery's progress on disk. A kill at any moment leaves one whole checkpoint, or none."""

import re
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing

LEAST_SECONDS = 60.0
_WORK_OVER_SAVING = 20
_START, _LOCK, _STEP = "start.pt", "lock", "after-"
_OURS = re.compile(rf"{_START}|{_LOCK}|{_STEP}\d+")


class Start(NamedTuple):
    """What comes before the first step, apart from the pruned weights."""

    report: dict[str, Any]
    pruned: list[str]
    """The names of the parameters that are 2:4."""
    text: Tensor
    """The sampled calibration text, [sequences, length]. Either text may have no rows."""
    more_text: Tensor


class Checkpoints(ExitStack):
    """Holds the folder for one call. Without a folder nothing is saved. All are collectives."""

    def __init__(self, folder: Path | None, task: Mapping[str, int], ranks: Ranks) -> None:
        super().__init__()
        self._folder, self._task, self._ranks, self._due = folder, dict(task), ranks, 0.0

    def __enter__(self) -> Self:
        if (folder := self._folder) is None:
            return self
        is_new = self._ranks.first(not folder.exists())
        folder.mkdir(parents=True, exist_ok=True)
        if not all(_OURS.fullmatch(path.name) for path in folder.iterdir()):
            raise FileExistsError(f"{folder} is for recovery's checkpoints, and holds other files.")
        if self._ranks.index == 0:
            try:
                self.enter_context(FileLock(folder / _LOCK, timeout=0))
            except Timeout:
                raise FileExistsError(f"Another process is recovering in {folder}.") from None
            if is_new:
                self.callback(lambda: None if self._latest() else shutil.rmtree(folder))
        return self

    def start(self, begin: Callable[[], Start]) -> Start:
        """The start of the run to go on from or, if there is none, what `begin` gives."""
        if self._folder is None:
            return begin()
        if not self._ranks.first(self._latest()):
            start = begin()
            if self._ranks.index == 0:
                torch.save((self._task, *start), self._folder / _START)
            return start
        try:
            task, *fields = torch.load(self._folder / _START, weights_only=True)
        except Exception as error:  # a broken file can fail in many ways
            raise self._unusable(f"is damaged ({type(error).__name__})") from error
        if others := [name for name, value in self._task.items() if task.get(name) != value]:
            raise self._unusable(f"is of a run with another {listing(others)}")
        return Start(*fields)

    def load(self, state: dict[str, Any]) -> int:
        """Fills the tensors in `state`, and gives how many examples had been drawn."""
        if (latest := self._ranks.first(self._latest())) is None:
            return 0
        try:
            _in_shards("load", state, latest)
        except torch.distributed.checkpoint.api.CheckpointException as error:
            raise self._unusable("is damaged") from error
        return int(latest.name.removeprefix(_STEP))

    def save_if_due(self, state: dict[str, Any], drawn: int, is_last: bool) -> None:
        began = time.monotonic()
        if not (self._folder and self._ranks.first(is_last or began >= self._due)):
            return
        if (path := self._folder / f"{_STEP}{drawn}") != self._ranks.first(self._latest()):
            _in_shards("save", state, path)
        for older in () if self._ranks.index else {*self._folder.glob(f"{_STEP}*")} - {path}:
            shutil.rmtree(older)
        ended = time.monotonic()
        self._due = ended + max(LEAST_SECONDS, _WORK_OVER_SAVING * (ended - began))

    def _latest(self) -> Path | None:
        """torch writes a checkpoint's metadata last, by renaming it."""
        found = self._folder.glob(f"{_STEP}*/.metadata") if self._folder else ()
        whole = (path.parent for path in found)
        return max(whole, key=lambda path: int(path.name.removeprefix(_STEP)), default=None)

    def _unusable(self, fault: str) -> ValueError:
        return ValueError(
            f"The checkpoint in {self._folder} {fault}. To go on from it, repeat the first call "
            "exactly, with batches in the same order. To start afresh, delete that folder."
        )


def _in_shards(action: str, state: dict[str, Any], path: Path) -> None:
    import torch.distributed.checkpoint as sharded  # which is slow to import

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a single process
        getattr(sharded, action)(state, checkpoint_id=path)
