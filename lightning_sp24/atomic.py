"""Writing a file or a folder so that it appears whole, or not at all."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = ".sp24-partial-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to make a file or a folder at, which becomes `path` if the block succeeds.

    It first clears what killed writers left beside `path`: their locks died with them.
    """
    for lock in path.parent.glob(f"{_PREFIX}*.lock"):
        with contextlib.suppress(OSError), _scratch(lock, timeout=0):  # still held, or not ours
            pass
    with _scratch(path.with_name(f"{_PREFIX}{uuid.uuid4().hex}.lock"), timeout=-1) as folder:
        folder.mkdir()
        yield folder / path.name
        (folder / path.name).replace(path)


@contextlib.contextmanager
def _scratch(lock: Path, timeout: float) -> Iterator[Path]:
    """Hold the lock of a scratch folder, and remove both afterwards."""
    with FileLock(lock, timeout):
        try:
            yield lock.with_suffix("")
        finally:
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            with contextlib.suppress(OSError):  # on Windows, releasing it removes it
                lock.unlink()
