"""What pruning needs of a weight's owner."""

from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_sp24.core.config import LayerConfig
from lightning_sp24.pruning import layer_solver
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.weights.store import WeightStore, oriented


class Prunable(Protocol):
    @property
    def store(self) -> WeightStore: ...

    @property
    def config(self) -> LayerConfig: ...

    @property
    def input_norms(self) -> Tensor | None: ...

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        """Take the whole pruned matrix. A refitted layer is given a second one."""


class LentWeight:
    """The weight of a layer that is placed. What it adopts never reaches the model's own."""

    def __init__(self, layer: nn.Module, config: LayerConfig) -> None:
        self.store, self.config = WeightStore(layer), config
        self.input_norms: Tensor | None = None

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        self.replace(pruned)
        self.input_norms = input_norms

    def replace(self, matrix: Tensor) -> None:
        layer = self.store.layer
        weight = torch.empty_like(layer.weight).copy_(oriented(layer, matrix))
        layer._parameters["weight"] = weight.masked_fill_(weight == 0, 0)  # no negative zeros

    def prune_by_magnitude(self) -> None:
        weight, config = self.store.read(), self.config
        outputs, inputs = (Curvature.flat(it, weight.device) for it in weight.shape)
        pruned = layer_solver.prune(weight, inputs, outputs, config.rule, config.backend)
        self.adopt(pruned, pruned.new_ones(weight.shape[1]))
