"""The CPU time that a layer and the callback take, which is what a CPU-bound step pays."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.clock import launch_seconds
from benchmarks.models import classifier
from benchmarks.table import Table
from benchmarks.trainers import TRAINERS, WITH_DECAY, Stopwatch, Trainer
from lightning_sp24 import convert
from lightning_sp24.training.masking import Masking

# Large enough for sparse kernels, and small enough that the GPU keeps ahead of the CPU.
_TOKENS, _WIDTH = 2048, 1024
_CALLS, _ROUNDS = 10, 60
_SETTINGS: dict[str, dict[str, Any]] = {"default": {}, "fp8": {"fp8": True}}


def run() -> Iterator[Table]:
    yield Table(
        "CPU time of a layer, forward and backward, as a multiple of nn.Linear's under autocast",
        {
            "fp32 input, bias": _layer_times(torch.float32, bias=True),
            "bf16 input, no bias": _layer_times(torch.bfloat16, bias=False),
            "the same, each of 8 in a row": _layer_times(torch.bfloat16, bias=False, depth=8),
        },
    )
    yield Table(
        "The callback's own CPU time a step, 100 converted layers, masked decay on",
        {name: _callback_times(trainer) for name, trainer in TRAINERS.items()},
    )


def _layer_times(dtype: torch.dtype, bias: bool, depth: int = 1) -> dict[str, float]:
    """A row of layers shares the fixed cost of starting a backward pass, as a model's do."""
    x = torch.randn(1, _TOKENS, _WIDTH, device="cuda", dtype=dtype, requires_grad=True)
    upstream = torch.randn_like(x, dtype=torch.bfloat16)

    def timer(options: dict[str, Any] | None) -> Callable[[], float]:
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, bias, "cuda") for _ in range(depth)))
        if options is not None:
            convert(model, ["*"], **options)
        leaves = x, *model.parameters()

        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16):
                y = model(x)
            y.backward(upstream)
            for leaf in leaves:
                leaf.grad = None

        return lambda: launch_seconds(_CALLS, step) / depth * 1e6

    timers = [timer(None), *map(timer, _SETTINGS.values())]
    rounds = [[take() for take in timers] for _ in range(_ROUNDS)]
    dense, *others = map(statistics.median, zip(*rounds, strict=True))
    return {"dense µs": dense} | {
        name: own / dense for name, own in zip(_SETTINGS, others, strict=True)
    }


def _callback_times(trainer: Trainer) -> dict[str, float]:
    """Every hook of the callback, and its work inside the optimizer's step."""
    by_step = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            by_step[-1] += time.perf_counter() - start
            return result

        return call

    class Watch(Stopwatch):
        def step_ended(self, step: int) -> None:
            by_step.append(0.0)

    callback = trainer.callback(schedule=WITH_DECAY, backend="native", log_every_n_steps=50)
    for name in dir(callback):
        if name.startswith("on_"):
            setattr(callback, name, timed(getattr(callback, name)))
    with contextlib.ExitStack() as patches:
        for name in ("before_update", "add_masked_decay", "split"):
            patches.enter_context(mock.patch.object(Masking, name, timed(getattr(Masking, name))))
        trainer.measure(classifier(128, 512, 50, 2, length=16), [callback], Watch(timed=100))
    assert len(callback.report().converted) == 100
    steps = [1e3 * seconds for seconds in by_step[52:102]]  # a whole logging interval
    return {"mean ms": statistics.mean(steps), "the step that logs, ms": max(steps)}
