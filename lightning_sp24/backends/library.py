"""Finding and loading the CUDA library."""

import contextlib
import ctypes
import functools
import sys
from array import array
from pathlib import Path

INTERFACE_VERSION = 14
FILE_NAME = "libsp24.so"
_CUDA_13 = 13000  # as the driver counts

_HOW_TO_BUILD = (
    "Build it by running `pip install .` in a checkout of lightning_sp24, on Linux with g++ "
    "installed, or pass backend='reference' to run without sparse kernels."
)


class LibraryError(RuntimeError):
    """The CUDA library is missing, is from another version, or needs a newer driver."""


@functools.cache
def load() -> ctypes.CDLL:
    """The library. Loading it does not start CUDA."""
    # After `pip install .`, Python started in the checkout imports the source folder, which has
    # no library. The installed copy is then further along the import path.
    folders = [Path(__file__).parents[1], *(Path(entry, "lightning_sp24") for entry in sys.path)]
    found = [folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file()]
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


def check_driver(device_index: int) -> None:
    """Raise now what the first kernel would, if the driver is older than the library's CUDA."""
    version = _driver_version()
    if not 0 < version < _CUDA_13:
        return
    # A library built with the user's own nvcc may need less, so give it a program with no launch.
    program, queue = array("q", (0, 0, 0)), array("q", (device_index, 0, 0))
    if load().sp24_run(program.tobytes(), queue.tobytes()):
        raise LibraryError(
            "lightning_sp24's kernels need an NVIDIA driver for CUDA 13 (580 or newer), and this "
            f"one is for CUDA {version // 1000}.{version % 1000 // 10}. Update the driver, or pass "
            "backend='reference' to run without sparse kernels."
        )


def _driver_version() -> int:
    """The newest CUDA that the driver supports, or 0 if it does not say."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
