"""Show the GPU and the backend, and check that a sparse layer gives the right results.

The exit status is 1 if the check fails, or if a supported GPU cannot use the kernels.
"""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from lightning_sp24 import backends, tables
from lightning_sp24.backends import devices, library
from lightning_sp24.nn.linear import Sparse24Linear
from lightning_sp24.version import __version__

_TOLERANCE = 1e-2  # rounding to bf16 gives 2e-3; one misplaced weight in a thousand gives 4e-2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    rows = list(_installation())
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    all_passed = True
    for device in gpus or [torch.device("cpu")]:
        rows.append(("GPU", _describe(device)))
        try:
            obstacle = backends.device_obstacle(device)
            backend, error = _self_check(device, "reference" if obstacle else "native")
        except RuntimeError as failure:
            passed, detail = False, str(failure)
        else:
            rows.append(("backend", f"{backend}, no speed-up: {obstacle}" if obstacle else backend))
            if not obstacle:
                rows.append(("GEMMs", _gemms(devices.architecture(device))))
            passed = error <= _TOLERANCE
            detail = f"output and gradients are within {error:.1e} of a masked dense layer's"
        rows.append(("self-check", f"{'passed' if passed else 'FAILED'}: {detail}"))
        all_passed &= passed
    print(tables.as_text(rows))
    return 0 if all_passed else 1


def _installation() -> Iterator[tuple[str, str]]:
    yield "lightning_sp24", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "torch", torch.__version__
    for name in ("lightning", "transformers", "accelerate"):
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"
    try:
        yield "CUDA library", library.load()._name
    except library.LibraryError as error:
        yield "CUDA library", str(error)


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "none that torch can use"
    gpu = torch.cuda.get_device_properties(device)
    memory = gpu.total_memory / 2**30
    return f"{device}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {memory:.0f} GiB"


def _gemms(gpu: devices.Architecture) -> str:
    fp8 = "dense and 2:4 FP8" if gpu.sparse_fp8 else "dense FP8" if gpu.dense_fp8 else "no FP8"
    speed = "measured" if gpu.is_measured else "unmeasured, so 'speedup' leaves them out"
    return f"{gpu.name} has {fp8}; the speed of its 2:4 GEMMs is {speed}"


def _self_check(device: torch.device, backend: str) -> tuple[str, float]:
    """The backend that ran a bf16 layer both ways, and its largest relative error."""
    inputs, outputs, tokens = 328, 520, 300  # none fills a whole tile
    layer = Sparse24Linear(inputs, outputs, device=device, dtype=torch.bfloat16, backend=backend)
    x = torch.randn(tokens, inputs, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = layer(x)
    grad_y = torch.randn_like(y)
    actual = y, *torch.autograd.grad(y, (x, layer.weight), grad_y)

    on_cpu = Sparse24Linear(inputs, outputs, dtype=torch.float32, backend="reference")
    on_cpu.load_state_dict(dict(layer.named_parameters()))
    on_cpu.prune_()
    exact_x = x.detach().float().cpu().requires_grad_()
    exact_y = F.linear(exact_x, on_cpu.weight, on_cpu.bias)
    exact = exact_y, *torch.autograd.grad(exact_y, (exact_x, on_cpu.weight), grad_y.float().cpu())

    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(actual, exact, strict=True)]
    return str(layer.sp24.usage.backend), torch.stack(errors).max().item()
