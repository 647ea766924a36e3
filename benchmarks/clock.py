"""Wall-clock time around GPU work. `lightning_sp24.timing` gives the GPU's own time."""

import time
from collections.abc import Callable

import torch


def now(device: torch.device | str = "cuda") -> float:
    """The time in seconds, once the device has finished its queued work."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def launch_seconds(calls: int, run: Callable[..., object], *args: object) -> float:
    """The CPU's mean time in a call, starting from an idle GPU and not waiting for it to finish."""
    start = now()
    for _ in range(calls):
        run(*args)
    return (time.perf_counter() - start) / calls
