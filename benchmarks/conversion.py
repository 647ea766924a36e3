"""How the time to start a run grows with the layers: `python -m benchmarks.conversion`."""

import time

from torch import nn

from lightning_sp24 import Sparse24Callback
from lightning_sp24.training.run import Run


def time_conversion(layers: int) -> float:
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)) for _ in range(layers // 2)
    )
    start = time.process_time()
    run = Run(Sparse24Callback()._options, model, total_steps=1)
    elapsed = time.process_time() - start
    run.finish(prune=False)
    return elapsed


if __name__ == "__main__":
    few, many = (min(time_conversion(layers) for _ in range(3)) for layers in (1_000, 10_000))
    print(f"1,000 layers: {few:.2f} s; 10,000 layers: {many:.2f} s; ratio {many / few:.1f}")
