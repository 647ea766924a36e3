"""The back ends, and the choice between them."""

import functools
import warnings

import torch

from lightning_sp24.backends import library
from lightning_sp24.backends.base import Backend
from lightning_sp24.backends.dense import MaskedDenseBackend
from lightning_sp24.backends.native import DTYPE_CODES, NativeBackend
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.errors import Sparse24Warning, check_choice

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (NativeBackend(), MaskedDenseBackend(), ReferenceBackend())
}
_CHOICES = ("auto", "native", "cutlass", "reference")


def parse(backend: str) -> str:
    """Check a user's `backend` option, and return its canonical spelling."""
    check_choice("backend", backend, _CHOICES)
    return "native" if backend == "cutlass" else backend


@torch.compiler.assume_constant_result
def for_products(
    requested: str, device: torch.device, source: torch.dtype, compute: torch.dtype
) -> str:
    """The back end that packs a `source` matrix and multiplies it in `compute`."""
    return _for_products(requested, device, source, compute)


@torch.compiler.assume_constant_result
def for_masks(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that chooses and applies masks, which our kernels can do in fp32 too."""
    if requested == "reference" or dtype not in DTYPE_CODES or device_obstacle(device):
        return "reference"
    return "native"


def check_device(requested: str, device: torch.device) -> None:
    """Raise now what the first product would, as far as the device alone decides it."""
    if requested != "reference" and (obstacle := device_obstacle(device)) and requested != "auto":
        raise _cannot_run(requested, obstacle)


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why our kernels cannot run on a device. Raises if they could but are not built."""
    if device.type != "cuda":
        return f"the tensors are on the {device.type} device, not on an NVIDIA GPU"
    if torch.version.hip:
        return "the GPU is not an NVIDIA one"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the {torch.cuda.get_device_name(device)} has no sparse tensor cores"
    library.load()
    return None


@functools.cache  # which also makes each warning appear once
def _for_products(
    requested: str, device: torch.device, source: torch.dtype, compute: torch.dtype
) -> str:
    if requested == "reference":
        return requested
    obstacle = device_obstacle(device)
    if not obstacle and (compute.itemsize != 2 or source not in DTYPE_CODES):
        obstacle = (
            f"sparse tensor cores need bf16 or fp16, and the tensors are {source} "
            "(use autocast or the trainer's mixed precision)"
        )
    if not obstacle:
        return "native" if requested == "auto" else requested
    if requested != "auto":
        raise _cannot_run(requested, obstacle)
    fallback = "dense" if for_masks(requested, device, source) == "native" else "reference"
    warnings.warn(
        f"lightning_sp24 is using its {fallback} back end, which gives the 2:4 results but no "
        f"speed-up: {obstacle}.",
        Sparse24Warning,
        stacklevel=2,
    )
    return fallback


def _cannot_run(requested: str, obstacle: str) -> RuntimeError:
    return RuntimeError(
        f"backend={requested!r} cannot run: {obstacle}. With backend='auto' the same maths runs on "
        "dense kernels."
    )
