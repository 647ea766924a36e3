"""Timing GPU work as it runs in training: back to back, long enough to be power-capped."""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

_Key = TypeVar("_Key", bound=Hashable)
_CALLS_PER_GRAPH, _ROUNDS = 4, 2


def device_times(
    contenders: Mapping[_Key, Callable[[], object]],
    seconds: float = 0.2,
    meanwhile: contextlib.AbstractContextManager[object] | None = None,
) -> dict[_Key, float]:
    """Seconds of GPU time for one call of each. Graph replay leaves CPU time out.

    Each runs for `seconds` in every round, and alternate rounds go in reverse order, so that none
    has the cooler GPU to itself. `meanwhile` is entered once everything has been captured.
    """
    pool = torch.cuda.graph_pool_handle()
    graphs = {name: _capture(run, pool) for name, run in contenders.items()}
    times = dict.fromkeys(graphs, 0.0)
    with meanwhile or contextlib.nullcontext():
        for round_index in range(_ROUNDS):
            for name in list(graphs)[:: -1 if round_index % 2 else 1]:
                replays = max(int(seconds / _replay(graphs[name], 2)), 2)
                _replay(graphs[name], replays // 4 + 1)
                times[name] += _replay(graphs[name], replays) / _CALLS_PER_GRAPH / _ROUNDS
    return times


def _capture(run: Callable[[], object], pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        stream.synchronize()
        graph.capture_begin(pool=pool)  # type: ignore[arg-type]
        for _ in range(_CALLS_PER_GRAPH):
            run()
        graph.capture_end()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count
