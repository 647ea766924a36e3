"""Whole compiled training steps under each setting, packing and optimizer included."""

import functools
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.busy import busy_time, kernel_spans
from benchmarks.clock import now
from benchmarks.models import Batch, Workload, adamw, blocks
from benchmarks.table import Table
from lightning_sp24 import convert, set_sparsity

WARM_UP, TIMED = 4, 8
KERNEL_KINDS = {  # by the first fragment found in a kernel's name
    "sparse GEMM": ("sp24_gemm",),
    "sparsify": ("sp24_sparsify",),
    "activate": ("sp24_activ",),
    "casts and scales": ("sp24_",),
    "attention": ("flash", "fmha", "sdpa"),
    "dense GEMM": ("nvjet", "gemm"),
    "optimizer": ("multi_tensor",),
    "other": ("",),
}


def torchao_float8(model: nn.Module) -> None:
    float8 = importlib.import_module("torchao.float8")
    for block in blocks(model):
        float8.convert_to_float8_training(
            block,
            module_filter_fn=lambda _, name: "lora_" not in name,  # adapters are too narrow
        )


def _dense_fp8(model: nn.Module) -> None:
    convert(model, fp8="all")
    set_sparsity(model, False)


FASTEST: dict[str, Any] = {"layers": "all", "weight_grad": "mvue", "fp8": True}
SETTINGS: dict[str, Callable[[nn.Module], object]] = {
    "dense": lambda model: None,
    "default": convert,
    "all + mvue": functools.partial(convert, layers="all", weight_grad="mvue"),
    "fastest": functools.partial(convert, **FASTEST),
    "our dense FP8": _dense_fp8,
}
if importlib.util.find_spec("torchao"):
    SETTINGS["torchao float8"] = torchao_float8


def take_step(model: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer) -> None:
    with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def training_step(workload: Workload, setting: str, compiled: bool = True) -> Callable[[], None]:
    """Already warmed up."""
    torch.compiler.reset()
    gc.collect()
    model, batch = workload.build(), workload.batch()
    SETTINGS[setting](model)
    for block in blocks(model) if compiled else ():
        block.compile()
    step = functools.partial(take_step, model, batch, adamw(model))
    for _ in range(WARM_UP):
        step()
    return step


def run(models: dict[str, Workload]) -> Iterator[Table]:
    speed = Table("Compiled step, over dense bf16 compiled")
    memory = Table("Its peak memory, % of dense")
    for name, workload in models.items():
        results = {setting: measure(training_step(workload, setting)) for setting in SETTINGS}
        seconds, peak = results.pop("dense")
        speed.rows[name] = {"dense ms": seconds * 1e3}
        memory.rows[name] = {"dense GiB": peak / 2**30}
        for setting, (own_seconds, own_peak) in results.items():
            speed.rows[name][f"{setting} x"] = seconds / own_seconds
            memory.rows[name][setting] = 100 * own_peak / peak
    yield from (speed, memory)


def profile(models: dict[str, Workload]) -> Iterator[Table]:
    """To be run last: a process that has used the profiler stays slower at launching kernels."""
    table = Table("GPU time of a compiled step by kind of kernel, ms")
    for name, workload in models.items():
        for setting in SETTINGS:
            seconds = kernel_seconds(training_step(workload, setting))
            table.rows[f"{name}, {setting}"] = milliseconds_by_kind(seconds)
    yield table


def measure(step: Callable[[], None]) -> tuple[float, int]:
    """Seconds, and peak bytes."""
    torch.cuda.reset_peak_memory_stats()
    start = now()
    for _ in range(TIMED):
        step()
    return (now() - start) / TIMED, torch.cuda.max_memory_allocated()


def kernel_seconds(step: Callable[[], None]) -> dict[str, float]:
    """The time for which one step keeps the GPU busy, by kernel."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    return busy_time(kernel_spans(profiler))


def milliseconds_by_kind(seconds_by_kernel: dict[str, float]) -> dict[str, float]:
    milliseconds = dict.fromkeys(KERNEL_KINDS, 0.0)
    for kernel, seconds in seconds_by_kernel.items():
        name = "" if kernel.startswith("triton") else kernel
        kind = next(
            kind for kind, parts in KERNEL_KINDS.items() if any(part in name for part in parts)
        )
        milliseconds[kind] += 1e3 * seconds
    return milliseconds
