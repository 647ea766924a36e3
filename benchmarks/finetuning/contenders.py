"""The ways to run a fine-tuning job that the benchmark compares."""

import contextlib
import importlib.util
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import steps
from benchmarks.finetuning.jobs import Job
from benchmarks.models import blocks
from lightning_sp24.training.recipes import RECIPES


class Contender(NamedTuple):
    """What is done to a job's model and Trainer."""

    options: dict[str, Any] | None = None
    """The callback's, or None for no callback."""
    is_compiled: bool = False
    """Whether each block and the loss function are compiled."""
    peer: str | None = None
    """The module of another library whose kernels it uses."""

    def obstacle(self, job: Job) -> str | None:
        """Returns why it cannot run this job here, if it cannot."""
        if self.peer and not importlib.util.find_spec(self.peer):
            return f"it needs `pip install {self.peer}`"
        if self.peer == "torchao" and job.is_padded:
            return "its GEMMs need a multiple of 16 tokens"
        return None

    def dense_steps(self, total_steps: int) -> int:
        """Returns the length of its recipe's dense start. Trained weights default to "speedup"."""
        if self.options is None:
            return 0
        return int(RECIPES[self.options.get("recipe", "speedup")].phases(total_steps)[0].start)

    @contextlib.contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[dict[str, Any]]:
        """Changes the model for good, and yields what the Trainer's arguments need."""
        base: Any = getattr(model, "get_base_model", lambda: model)()
        if self.peer == "torchao":
            steps.torchao_float8(model)
        if self.is_compiled:
            for block in blocks(model):
                block.compile()
            base.loss_function = torch.compile(base.loss_function)
        # Besides the model, Liger patches its family's module, which the other contenders use.
        family = vars(inspect.getmodule(base))
        unpatched = dict(family)
        try:
            yield {"use_liger_kernel": self.peer == "liger_kernel"}
        finally:
            family.update(unpatched)


BASELINE = "dense"
_SPEEDUP = {"recipe": "speedup", "fp8": "all"}
CONTENDERS = {
    BASELINE: Contender(),
    "default": Contender({}),
    "speedup": Contender(_SPEEDUP),
    "dense-fp8": Contender({"recipe": "dense", "fp8": "all"}),
    "liger": Contender(peer="liger_kernel"),
    "speedup-liger": Contender(_SPEEDUP, peer="liger_kernel"),
    "speedup-compiled": Contender(_SPEEDUP, is_compiled=True),
    "dense-compiled": Contender(is_compiled=True),
    "torchao-compiled": Contender(is_compiled=True, peer="torchao"),
}
