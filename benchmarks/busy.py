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
    on_gpu = (event for event in profiler.events() if event.device_type.name == "CUDA")
    return [
        Span(event.time_range.start / 1e6, event.time_range.end / 1e6, event.name)
        for event in on_gpu
    ]


def busy_time(spans: Iterable[Span]) -> dict[str, float]:
    """By name. Our GEMMs start while their predecessors drain, and that time counts for those."""
    times: dict[str, float] = defaultdict(float)
    reached = -math.inf
    for start, end, name in sorted(spans):
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times
