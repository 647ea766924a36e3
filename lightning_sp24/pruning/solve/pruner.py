"""Solving layers and stacks of experts from their statistics, and then refitting their MLPs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24.conversion.subclasses import ignores_bias
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import warn
from lightning_sp24.pruning.isolation import plain_torch
from lightning_sp24.pruning.solve import layer_solver, mlp_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.pruning.solve.mlp_copy import Mlp
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.mlp_solver import PrunedLayer
from lightning_sp24.pruning.solve.statistics import Statistics
from lightning_sp24.rules import Rule
from lightning_sp24.weights.stack import Stack, by_expert
from lightning_sp24.weights.store import WeightStore

_NO_GAIN = "refitting found nothing better"
_FAILED = "refitting failed, as a warning has said"


class Prunable(NamedTuple):
    store: WeightStore
    rule: Rule | Tensor
    """What chooses the mask or, in a single process, the [out, in] entries to keep."""
    backend: str
    adopt: Callable[[Tensor, Tensor], None]
    """Takes the whole pruned matrix and its inputs' norms. A refit calls it a second time."""

    def solve(self, weight: Tensor, inputs: Curvature, outputs: Curvature) -> Tensor:
        return layer_solver.prune(weight, inputs, outputs, self.rule, self.backend)


class Pruner:
    """Solves layers. The ranks divide each among them, which leaves them nothing to differ on."""

    def __init__(
        self, layers: Mapping[str, Prunable], samples: MlpSamples, ranks: Ranks, refit_steps: int
    ) -> None:
        self._layers, self._samples, self._ranks, self._steps = layers, samples, ranks, refit_steps
        self._waiting: dict[str, PrunedLayer] = {}
        self.pruned: list[str] = []
        self.reasons = dict(samples.reasons)
        """For each layer of an MLP, why it is not refitted. It is empty for one that is."""

    def prune(self, names: Iterable[str], statistics: Statistics) -> None:
        """Prunes those layers that saw a usable input, and refits their MLPs. A collective."""
        readers = defaultdict(list)
        for name in names:
            readers[statistics.sources.get(name, name)].append(name)
        for group in readers.values():
            if isinstance(self._layers[group[0]].store.layer, Stack):
                self._prune_stack(group[0], statistics)
            elif inputs := statistics.inputs(group[0]):
                for name in group:
                    self._prune_layer(name, inputs, statistics.outputs(name))
            else:
                continue
            self.pruned += group

    def _prune_stack(self, name: str, statistics: Statistics) -> None:
        layer, ranks, device = self._layers[name], self._ranks, statistics.device
        stack, weight = layer.store.layer, layer.store.read().to(device)
        pruned = torch.zeros_like(weight, memory_format=torch.contiguous_format)
        norms = torch.zeros(stack.experts, stack.in_features, dtype=torch.float32, device=device)
        layout = stack.experts, stack.is_transposed
        dense, sparse = by_expert(weight, *layout), by_expert(pruned, *layout)
        for expert in range(ranks.index, stack.experts, ranks.count):
            inputs, outputs = statistics.inputs(name, expert), statistics.outputs(name, expert)
            assert inputs is not None
            sparse[expert].copy_(layer.solve(dense[expert], inputs, outputs))
            norms[expert] = inputs.norms.flatten()[: stack.in_features]
        ranks.sum_(norms)
        layer.adopt(ranks.sum_(pruned), norms.flatten() if stack.is_transposed else norms)

    def _prune_layer(self, name: str, inputs: Curvature, outputs: Curvature) -> None:
        layer, ranks = self._layers[name], self._ranks
        weight, (blocks, height) = layer.store.read(), outputs.norms.shape
        first, end = (blocks * index // ranks.count for index in (ranks.index, ranks.index + 1))
        rows = slice(first * height, end * height)
        pruned = torch.zeros(weight.shape, dtype=weight.dtype, device=layer.store.device)
        if len(weight[rows]):
            pruned[rows] = layer.solve(weight[rows], inputs, outputs.blocks(slice(first, end)))
        dense, norms = weight.to(torch.float32, copy=True), inputs.norms.flatten()[: len(weight.T)]
        layer.adopt(ranks.sum_(pruned), norms)
        if mlp := self._samples.mlps.get(name):
            self._waiting[name] = PrunedLayer(dense, pruned.float(), norms, outputs, layer.solve)
            if self._waiting.keys() >= mlp.shapes.keys():
                with plain_torch(layer.store.device):
                    self._refit(mlp, {name: self._waiting.pop(name) for name in mlp.shapes})

    def _refit(self, mlp: Mlp, layers: Mapping[str, PrunedLayer]) -> None:
        """Rank 0 fits the MLP, as it has the samples, and the others receive the result."""
        ranks, pieces = self._ranks, self._samples.rows.pop(mlp.first, [])
        stores = {name: self._layers[name].store for name in layers}
        biases = {
            name: bias
            for name, store in stores.items()
            if not ignores_bias(store.layer) and (bias := store.whole_bias()) is not None
        }
        reason, better = mlp_solver.FEW_TOKENS, None
        if mlp_solver.suffice(sum(map(len, pieces)), (cols for _, cols in mlp.shapes.values())):
            try:
                rows = torch.cat([piece.to(mlp.filler) for piece in pieces])
                pieces.clear()
                better = mlp_solver.refit(mlp, layers, biases, rows, self._steps)
                reason = "" if better else _NO_GAIN
            except Exception as error:  # memory, or the model's own code: neither should end a run
                reason = _FAILED
                warn(
                    f"Pruning could not refit the MLP of {mlp.last}, whose layers stay pruned one "
                    f"by one. That loses more accuracy. The cause: {error!r}"
                )
        self.reasons |= dict.fromkeys(layers, reason := ranks.first(reason))
        for name, layer in () if reason else layers.items():
            share = better[name].contiguous() if better else torch.zeros_like(layer.sparse)
            self._layers[name].adopt(ranks.sum_(share), layer.input_norms)
