"""One-shot pruning's walk through the blocks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import blocks, budget, layer_solver, whole_model
from lightning_sp24.pruning.batches import Batch
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.progress import Progress
from lightning_sp24.pruning.pruner import Pruner, real_rows
from lightning_sp24.pruning.replay import Replay
from lightning_sp24.pruning.runner import Runner
from lightning_sp24.pruning.saved import OUTPUTS
from lightning_sp24.rules import Rule
from lightning_sp24.weights.store import WeightStore, features, oriented

_SPREAD = "the MLP's layers do not lie in one block"


class _LentWeight:
    """The weight of a layer that is placed. What it adopts never reaches the model's own."""

    def __init__(self, layer: nn.Module, config: LayerConfig) -> None:
        self.store, self.config = WeightStore(layer), config
        self.input_norms: Tensor | None = None

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        layer = self.store.layer
        weight = torch.empty_like(layer.weight).copy_(oriented(layer, pruned))
        layer._parameters["weight"] = weight.masked_fill_(weight == 0, 0)  # no negative zeros
        self.input_norms = input_norms

    def prune_by_magnitude(self) -> None:
        weight, config = self.store.read(), self.config
        outputs, inputs = (Curvature.flat(it, weight.device) for it in weight.shape)
        pruned = layer_solver.prune(weight, inputs, outputs, config.rule, config.backend)
        self.adopt(pruned, pruned.new_ones(weight.shape[1]))


class Job:
    """Stages the pruned weights in the runner."""

    def __init__(
        self, runner: Runner, layers: Mapping[nn.Module, str], batches: Sequence[Batch], rule: Rule
    ) -> None:
        self._runner, self._layers, self._batches = runner, layers, batches
        self._config = LayerConfig.parse("weight", rule, "ste", "auto")
        self._replay = Replay(runner, batches)
        self._output_grams = whole_model.output_grams(runner, layers, batches)
        self.refitted: list[str] = []
        in_mlps = structure.find_mlp_layers(runner.model)
        self.not_refitted = {name: _SPREAD for layer, name in layers.items() if layer in in_mlps}
        self._experts = structure.find_expert_layers(runner.model)
        self.underfed: dict[str, int] = {}
        """The experts that saw fewer tokens than they have inputs, each with its number."""
        self.uncalibrated: set[nn.Module] = set()
        """The experts' layers that are pruned by magnitude."""

    def run(self) -> None:
        runner, left = self._runner, dict(self._layers)
        work = {
            block: {it: left.pop(it) for it in block.modules() if it in left}
            for block in self._replay.order
        }
        blocks_left = sum(map(bool, work.values()))
        progress = Progress(f"pruning {blocks_left} blocks on {runner.device}", _size(self._layers))
        for block, layers in work.items():
            with blocks.placed(block, runner.device, runner.staged):
                if layers:
                    self._prune(block, layers)
                    blocks_left -= 1
                if not blocks_left:
                    return
                self._replay.advance(block)
            if layers:
                progress.advance(_size(layers))

    def _prune(self, block: nn.Module, layers: Mapping[Any, str]) -> None:
        runner, device = self._runner, self._runner.device
        weights = {name: _LentWeight(layer, self._config) for layer, name in layers.items()}
        steps = budget.oneshot_refit_steps(device.type)
        pruner = Pruner(block, weights, Ranks(1, device), len(self._batches), steps)
        pruner.widest = budget.MOST_INPUTS
        for name in weights.keys() & self._output_grams.keys():
            pruner.grams[name + OUTPUTS] = self._output_grams.pop(name).to(device)
        tokens = {name: 0 for layer, name in layers.items() if layer in self._experts}

        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            pruner.see(name, input, real_tokens, budget.MOST_TOKENS)
            if name in tokens:
                tokens[name] += int(real_rows(input, real_tokens, budget.MOST_TOKENS).any(1).sum())
            return output

        with runner.watching(layers, see):
            for _ in self._replay.visit(block):
                pruner.end_step()
                pruner.begin_batch()
        unseen = pruner.prune(weights)
        pruner.stop()
        for layer, name in layers.items():
            if name in tokens and tokens[name] < features(layer)[0]:
                self.underfed[self._experts[layer]] = tokens[name]
            if name in tokens and name in unseen:  # a stack is of no use unless all of it is 2:4
                weights[name].prune_by_magnitude()
                self.uncalibrated.add(layer)
            if name in tokens or name not in unseen:
                runner.staged[layer] = layer.weight.cpu()
        self.refitted += pruner.mlps.refitted
        self.not_refitted |= pruner.mlps.unrefitted
        for name in pruner.mlps.refitted:
            self.not_refitted.pop(name, None)


def _size(layers: Iterable[nn.Module]) -> int:
    return sum(math.prod(features(layer)) for layer in layers)
