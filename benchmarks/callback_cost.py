"""What the Lightning callback itself costs in a Llama-1B step, and how conversion scales.

    python -m benchmarks.callback_cost step       # needs a GPU with 60 GiB
    python -m benchmarks.callback_cost conversion

The GPU is synchronised around every hook, so each is charged its CPU time and all the work that it
queues. That is an upper bound: in a real run the CPU time hides behind the GPU's backlog.
Choosing masks and packing weights belong to the layers' forward pass, and count as the step.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.clock import now
from benchmarks.models import MODELS
from benchmarks.trainers import SPARSE_AT_ONCE
from lightning_sp24 import Sparse24Callback
from lightning_sp24.training.run import Run

WARM_UP = 3
DEFAULT_INTERVAL = 50


class Llama1B(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = MODELS["Llama-1B"].build()

    def training_step(self, ids: Tensor) -> Tensor:
        return self.model(ids, labels=ids, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def time_a_step(steps: int) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)

    def clock(owner: object, name: str) -> None:
        run: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = run(*args, **kwargs)
            seconds[name].append(now() - start)
            return result

        setattr(owner, name, timed)

    module = Llama1B()
    callback = Sparse24Callback(schedule=SPARSE_AT_ONCE, log_every_n_steps=1)
    trainer = lightning.Trainer(
        precision="bf16-mixed",
        devices=1,
        max_steps=WARM_UP + steps,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    clock(trainer.fit_loop.epoch_loop.automatic_optimization, "run")
    for name in ("on_train_start", "on_train_batch_start", "on_train_batch_end", "on_fit_end"):
        clock(callback, name)
    for name in ("before_update", "after_update"):
        clock(Run, name)
    ids: Any = torch.randint(32000, (8 * (WARM_UP + steps), 2048))
    trainer.fit(module, DataLoader(ids, batch_size=8))

    def milliseconds(name: str) -> float:
        return 1e3 * statistics.median(seconds[name][WARM_UP:])

    step, measuring = milliseconds("run"), milliseconds("on_train_batch_end")
    hooks = sum(map(milliseconds, ("on_train_batch_start", "before_update", "after_update")))
    own = hooks + measuring / DEFAULT_INTERVAL
    print(f"{torch.cuda.get_device_name()}, medians of {steps} steps")
    print(f"step: {step:.1f} ms; hooks: {hooks:.2f} ms; one measurement: {measuring:.1f} ms")
    print(f"measuring every {DEFAULT_INTERVAL} steps: {own:.2f} ms a step, {own / step:.2%}")
    print(f"start: {seconds['on_train_start'][0]:.2f} s; end: {seconds['on_fit_end'][0]:.2f} s")


def time_conversion(layers: int) -> float:
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)) for _ in range(layers // 2)
    )
    start = time.process_time()
    session = Run(Sparse24Callback()._options, model, total_steps=1)
    elapsed = time.process_time() - start
    session.finish(prune=False)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("step", "conversion"))
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    if args.what == "step":
        time_a_step(args.steps)
    else:
        few, many = (min(time_conversion(layers) for _ in range(3)) for layers in (1_000, 10_000))
        print(f"1,000 layers: {few:.2f} s; 10,000 layers: {many:.2f} s; ratio {many / few:.1f}")


if __name__ == "__main__":
    main()
