"""The time for which a GPU is busy, from a profile."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch


class Span(NamedTuple):
    start: float
    end: float
    name: str


def kernel_spans(profiler: torch.profiler.profile) -> list[Span]:
    """In seconds. Copies count as kernels."""
    on_gpu = (it for it in profiler.events() if it.device_type.name == "CUDA")
    return [Span(it.time_range.start / 1e6, it.time_range.end / 1e6, it.name) for it in on_gpu]


def busy_time(spans: Iterable[Span]) -> dict[str, float]:
    """By name. Our GEMMs start while their predecessors drain, and that time counts for those."""
    times: dict[str, float] = defaultdict(float)
    reached = -math.inf
    for start, end, name in sorted(spans):
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times
