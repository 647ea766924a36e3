"""One-shot pruning's walk through the blocks."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import blocks, whole_model
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.drift import Drift, Recorder, Stages, find_stages
from lightning_sp24.pruning.oneshot.replay import Replay
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.pruner import Prunable, Pruner
from lightning_sp24.pruning.solve.statistics import Statistics, real_rows
from lightning_sp24.rules import Rule
from lightning_sp24.weights.store import WeightStore, oriented

_SPREAD = "the MLP's layers do not lie in one block"


class Job:
    """Prunes the layers block by block, and leaves their weights in the runner's `staged`."""

    def __init__(
        self, runner: Runner, names: Mapping[nn.Module, str], batches: Sequence[Batch], rule: Rule
    ) -> None:
        self._runner, self._names, self._batches, self._rule = runner, names, batches, rule
        self._replay = Replay(runner, batches)
        self._dense_replay = Replay(Runner(runner.model, runner.device), batches)
        self._dense_backlog: list[nn.Module] = []
        """The blocks that the dense replay has yet to pass. Many models never need it to."""
        layers = {name: layer for layer, name in names.items()}
        empty = Statistics.of(runner.model, layers, runner.device, budget.MOST_INPUTS)
        self.statistics = replace(empty, grams=whole_model.output_grams(runner, batches, empty))
        self._expert_layers = structure.find_expert_layers(runner.model)
        self.refitted: list[str] = []
        in_mlps = structure.find_mlp_layers(runner.model)
        self.not_refitted = {name: _SPREAD for layer, name in names.items() if layer in in_mlps}

    def run(self) -> None:
        runner, left = self._runner, dict(self._names)
        with tqdm(desc=f"pruning on {runner.device}", total=len(left), unit="layer") as progress:
            for block in self._replay.order:
                names = {layer: left.pop(layer) for layer in block.modules() if layer in left}
                with blocks.placed(block, runner.device, runner.staged):
                    if names:
                        self._prune(block, names)
                    if left:
                        self._replay.advance(block)
                self._dense_backlog.append(block)
                progress.update(len(names))
        # A mixture has to be 2:4 throughout, so an expert that got no token is pruned by magnitude.
        underfed = self.statistics.underfed()
        for layer in self._names.keys() - runner.staged.keys():
            if self._expert_layers.get(layer) in underfed:
                with blocks.placed(layer, runner.device, {}):
                    weight = (prunable := self._prunable(layer)).store.read()
                    outputs, inputs = (Curvature.flat(n, runner.device) for n in weight.shape)
                    _set_weight(layer, prunable.solve(weight, inputs, outputs))
                    runner.staged[layer] = prunable.store.parameter.cpu()

    def _prune(self, block: nn.Module, names: Mapping[Any, str]) -> None:
        statistics, device = self.statistics, self._runner.device
        dense, ranks = {layer: layer.weight for layer in names}, Ranks(1, device)
        layers = {name: self._prunable(layer) for layer, name in names.items()}
        samples = MlpSamples(block, names, ranks, len(self._batches), device)
        pruner = Pruner(layers, samples, ranks, budget.oneshot_refit_steps(device.type))
        recorder = Recorder(self._runner, block, names)
        stages = self._find_stages(block, recorder, names)
        for group in stages.groups if stages else [list(layers)]:
            if stages:
                drift = Drift(group, stages.writers, statistics, samples)
                self._follow_drift(block, recorder, dense, drift)
                for name, change in drift.changes():
                    _set_weight(layers[name].store.layer, layers[name].store.read() + change)
            else:
                self._collect(block, group, samples)
            pruner.prune(group, statistics)
            statistics.forget(group)
        for layer, name in names.items():
            if name not in pruner.unseen:
                self._runner.staged[layer] = layer.weight.cpu()
        self.refitted += pruner.refitted
        self.not_refitted |= pruner.not_refitted
        for name in pruner.refitted:
            self.not_refitted.pop(name, None)

    def _prunable(self, layer: nn.Module) -> Prunable:
        adopt = functools.partial(_set_weight, layer)
        return Prunable(WeightStore(layer), self._rule, "auto", adopt)

    def _find_stages(
        self, block: nn.Module, recorder: Recorder, names: Mapping[nn.Module, str]
    ) -> Stages | None:
        if not self._replay.remembers(block) or self._expert_layers.keys() & block.modules():
            return None
        with recorder.listening():
            stages = find_stages(recorder.record(self._replay.visit(block)), names.values())
        while stages and self._dense_backlog:
            with blocks.placed(earlier := self._dense_backlog.pop(0), self._runner.device, {}):
                self._dense_replay.advance(earlier)
        return stages if self._dense_replay.remembers(block) else None

    def _follow_drift(
        self, block: nn.Module, recorder: Recorder, dense: blocks.Staged, drift: Drift
    ) -> None:
        """Each batch goes through the dense block in the dense model, then through the pruned."""
        dense_visits, visits = self._dense_replay.visit(block), self._replay.visit(block)
        with recorder.listening(drift.needs, until=drift.last):
            for index in range(len(self._batches)):
                with blocks.placed(block, self._runner.device, dense):
                    wanted = recorder.record(dense_visits)
                drift.see(index, wanted, recorder.record(visits))

    def _collect(self, block: nn.Module, names: Sequence[str], samples: MlpSamples) -> None:
        statistics = self.statistics

        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            statistics.add(name, rows := real_rows(input, real_tokens, budget.MOST_TOKENS))
            samples.add(name, rows, rows.device)
            return output

        with self._runner.watching({name: statistics.layers[name] for name in names}, see):
            for _ in self._replay.visit(block):
                samples.end_step()
                statistics.begin_batch()


def _set_weight(layer: Any, matrix: Tensor, input_norms: Tensor | None = None) -> None:
    """Gives a placed layer another weight, which never reaches the model's own."""
    weight = torch.empty_like(layer.weight).copy_(oriented(layer, matrix))
    layer._parameters["weight"] = weight.masked_fill_(weight == 0, 0)  # no negative zeros
