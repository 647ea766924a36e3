"""Finding and loading the CUDA library."""

import ctypes
import functools
import sys
from pathlib import Path

INTERFACE_VERSION = 5
FILE_NAME = "libsp24.so"

_HOW_TO_BUILD = (
    "Build it by running `pip install .` in a checkout of lightning_sp24, on Linux with g++ "
    "installed, or pass backend='reference' to run without sparse kernels."
)


class LibraryError(RuntimeError):
    """The CUDA library is missing, or belongs to another version of the package."""


def _candidates() -> list[Path]:
    # After `pip install .`, Python started in the checkout imports the source folder, which has
    # no library. The installed copy is then further along the import path.
    folders = [Path(__file__).parents[1], *(Path(entry, "lightning_sp24") for entry in sys.path)]
    return [folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file()]


@functools.cache
def load() -> ctypes.CDLL:
    """The library. Loading it does not start CUDA."""
    found = _candidates()
    if not found:
        raise LibraryError(f"lightning_sp24 has no CUDA library ({FILE_NAME}). {_HOW_TO_BUILD}")
    path = found[0].resolve()
    try:
        library = ctypes.CDLL(str(path))
        version = library.sp24_interface_version()
    except (OSError, AttributeError) as error:
        raise LibraryError(f"{path} cannot be loaded: {error}. {_HOW_TO_BUILD}") from error
    if version != INTERFACE_VERSION:
        raise LibraryError(
            f"{path} has interface version {version}, but this version of lightning_sp24 needs "
            f"{INTERFACE_VERSION}. {_HOW_TO_BUILD}"
        )
    library.sp24_run.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
    library.sp24_run.restype = ctypes.c_char_p
    return library
