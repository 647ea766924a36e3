"""The backends, and the choice between them."""

import functools

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightning_sp24.backends import devices, library
from lightning_sp24.backends.cusparselt import CusparseLtBackend
from lightning_sp24.backends.dense import MaskedDenseBackend
from lightning_sp24.backends.grouped import SIDE_MULTIPLE
from lightning_sp24.backends.kernels import SOURCE_DTYPES
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.backends.reference import ReferenceBackend
from lightning_sp24.errors import check_choice, warn

BACKENDS: dict[str, ReferenceBackend] = {
    backend.name: backend
    for backend in (NativeBackend(), CusparseLtBackend(), MaskedDenseBackend(), ReferenceBackend())
}
_CHOICES = ("auto", "native", "cutlass", "cusparselt", "reference")

# Below this many outputs in a layer's narrower GEMM, too few tiles exist to fill an H100, and
# cuBLAS is as fast or faster. A fixed number, so that no result depends on a timing.
FEWEST_OUTPUTS = 3 << 19
# A pass that packs a 16-bit gradient costs what sparse GEMMs save at about this many inputs.
FEWEST_INPUTS = 1024
_GROUPED_MM_ALIGNMENT = 16  # of a row, in bytes
_OR_EMULATE = "or emulate it, slowly, with backend='reference'"


def parse(backend: str) -> str:
    """Check a user's `backend` option, and return its canonical spelling."""
    check_choice("backend", backend, _CHOICES)
    return "native" if backend == "cutlass" else backend


@torch.compiler.assume_constant_result
def for_gemms(
    requested: str,
    device: torch.device,
    source: torch.dtype,
    compute: torch.dtype,
    fp8: bool,
    sparse: bool = True,
) -> str:
    """The backend that casts a `source` matrix and multiplies it in `compute`, or in FP8."""
    return _for_gemms(requested, device, source, compute, fp8, sparse)


def for_layer(backend: str, requested: str, outputs: int) -> str:
    """Under "auto", a layer that is known to have too few `outputs` stays on dense kernels."""
    is_small = statically_known_true(outputs < FEWEST_OUTPUTS)  # a guard would cause recompiling
    return _too_small() if requested == "auto" and backend == "native" and is_small else backend


@torch.compiler.assume_constant_result
def sparsity_pays(requested: str, device: torch.device, fp8: bool = False) -> bool:
    """Whether to take sparse GEMMs that serve nothing but speed. Emulation takes them all."""
    if requested == "reference" or device_obstacle(device):
        return True
    gpu = devices.architecture(device)
    return (gpu.sparse_fp8 or not fp8) and (gpu.is_measured or requested != "auto")


@torch.compiler.assume_constant_result
def for_experts(backend: str, device: torch.device, sides: tuple[int, int], itemsize: int) -> str:
    """The backend that multiplies by stacked experts, where a layer would get `backend`."""
    fits_torch = not any(side * itemsize % _GROUPED_MM_ALIGNMENT for side in sides)
    if backend in ("reference", "dense"):  # which has been explained
        return backend if fits_torch else "reference"
    if obstacle := grouped_obstacle(backend, device, sides):
        return _fall_back("dense" if fits_torch else "reference", obstacle)
    return backend


def grouped_obstacle(backend: str, device: torch.device, sides: tuple[int, int]) -> str | None:
    """Why our kernels cannot multiply by experts whose matrices have these sides."""
    if obstacle := device_obstacle(device):
        return obstacle
    if backend == "cusparselt" or not devices.architecture(device).grouped:
        return "stacked experts need our own kernels and a Hopper GPU"
    if any(side % SIDE_MULTIPLE for side in sides):
        return f"the sides of a stacked expert have to be multiples of {SIDE_MULTIPLE}"
    return None


@torch.compiler.assume_constant_result
def for_masks(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that chooses and applies masks, which our kernels can do in fp32 too."""
    if requested == "reference" or dtype not in SOURCE_DTYPES or device_obstacle(device):
        return "reference"
    return "native"


def check_device(
    requested: str, device: torch.device, fp8: bool = False, sparse: bool = False
) -> None:
    """Raise now what the first GEMM would, as far as the device alone decides it."""
    if requested == "reference" or device.type == "meta":
        return
    obstacle = device_obstacle(device)
    gpu = None if obstacle else devices.architecture(device)
    lacks_fp8 = not gpu.dense_fp8 if gpu else device.type == "cuda"  # a CPU emulates it
    if fp8 and lacks_fp8:
        raise RuntimeError(
            f"FP8 needs an Ada, Hopper or Blackwell GPU, not the "
            f"{torch.cuda.get_device_name(device)}. Leave FP8 off, {_OR_EMULATE}."
        )
    if fp8 and sparse and gpu and not gpu.sparse_fp8:
        raise RuntimeError(
            f"2:4 FP8 needs a Hopper GPU, and the {torch.cuda.get_device_name(device)} has only "
            "dense FP8 GEMMs here. Train a dense model in FP8 with recipe='speedup', leave FP8 off "
            f"for a 2:4 one, {_OR_EMULATE}."
        )
    if requested == "cusparselt" and not (obstacle or torch.backends.cusparselt.is_available()):
        obstacle = "this build of torch has no cuSPARSELt"
    if obstacle and requested != "auto":
        raise _cannot_run(requested, obstacle)


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why our kernels cannot run on a device. Raises if only the library or driver is amiss."""
    if device.type != "cuda":
        return f"the tensors are on the {device.type} device, not on an NVIDIA GPU"
    if torch.version.hip:
        return "the GPU is not an NVIDIA one"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the {torch.cuda.get_device_name(device)} has no sparse tensor cores"
    library.load()
    library.check_driver(torch.cuda.current_device() if device.index is None else device.index)
    return None


@functools.cache
def _for_gemms(
    requested: str,
    device: torch.device,
    source: torch.dtype,
    compute: torch.dtype,
    fp8: bool,
    sparse: bool,
) -> str:
    check_device(requested, device, fp8, sparse)
    # Meta tensors have only shapes, which are the same on every backend.
    if requested == "reference" or device.type == "meta":
        return "reference"
    obstacle = device_obstacle(device)
    if not obstacle and (compute.itemsize != 2 or source not in SOURCE_DTYPES):
        obstacle = (
            f"sparse tensor cores need bf16 or fp16, and the tensors are {source} "
            "(use autocast or the trainer's mixed precision)"
        )
    if not obstacle:
        if sparse and requested == "auto" and not devices.architecture(device).is_measured:
            _say_unmeasured(torch.cuda.get_device_name(device))
        return "native" if requested == "auto" else requested
    if requested != "auto":
        raise _cannot_run(requested, obstacle)
    has_kernels = for_masks(requested, device, source) == "native"
    return _fall_back("dense" if has_kernels else "reference", obstacle)


@torch.compiler.assume_constant_result
def _too_small() -> str:
    return _fall_back(
        "dense",
        "for some layers or batches sparse or FP8 kernels would be slower, as tokens x the layer's "
        f"narrower side is under {FEWEST_OUTPUTS:,} (the report shows which; backend='native' "
        "forces them)",
    )


@functools.cache  # so that each reason is given once
def _fall_back(backend: str, reason: str) -> str:
    warn(
        f"lightning_sp24 is using its {backend} backend, which gives the 2:4 results but no "
        f"speed-up: {reason}."
    )
    return backend


@functools.cache
def _say_unmeasured(gpu: str) -> None:
    warn(
        f"lightning_sp24's speed has been measured on Hopper GPUs only. The {gpu} gets a portable "
        "kernel, which may be slower than dense. To time your model's shapes on it, run "
        "`python -m lightning_sp24 estimate MODEL`. backend='native' turns this notice off."
    )


def _cannot_run(requested: str, obstacle: str) -> RuntimeError:
    return RuntimeError(
        f"backend={requested!r} cannot run: {obstacle}. With backend='auto' the same maths runs on "
        "dense kernels."
    )
