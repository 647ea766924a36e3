"""What pruning needs of a weight's owner."""

from typing import Protocol

from torch import Tensor

from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.weights.store import WeightStore


class Prunable(Protocol):
    @property
    def store(self) -> WeightStore: ...

    @property
    def config(self) -> LayerConfig: ...

    @property
    def input_norms(self) -> Tensor | None: ...

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        """Take the whole pruned matrix. A refitted layer is given a second one."""
