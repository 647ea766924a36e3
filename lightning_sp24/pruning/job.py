"""One-shot pruning's walk through the blocks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import blocks, budget, whole_model
from lightning_sp24.pruning.batches import Batch
from lightning_sp24.pruning.blocks import Staged
from lightning_sp24.pruning.drift import Stage
from lightning_sp24.pruning.progress import Progress
from lightning_sp24.pruning.prunable import LentWeight
from lightning_sp24.pruning.pruner import Pruner, real_rows
from lightning_sp24.pruning.replay import Replay
from lightning_sp24.pruning.runner import Runner
from lightning_sp24.pruning.saved import OUTPUTS
from lightning_sp24.pruning.stages import Recorder, Stages, find_stages
from lightning_sp24.rules import Rule
from lightning_sp24.weights.store import WeightStore, features

_SPREAD = "the MLP's layers do not lie in one block"


class Job:
    """Leaves the pruned weights in the runner's `staged`."""

    def __init__(
        self, runner: Runner, layers: Mapping[nn.Module, str], batches: Sequence[Batch], rule: Rule
    ) -> None:
        self._runner, self._layers, self._batches = runner, layers, batches
        self._config = LayerConfig.parse("weight", rule, "ste", "auto")
        self._replay = Replay(runner, batches)
        self._dense_replay = Replay(Runner(runner.model, runner.device), batches)
        self._dense_backlog: list[nn.Module] = []
        """The blocks that it has yet to pass. Many models never need it to."""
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
                dense = {it: WeightStore(it).parameter for it in layers}
                if layers:
                    self._prune(block, layers, dense)
                    blocks_left -= 1
                if not blocks_left:
                    return
                self._replay.advance(block)
                self._dense_backlog.append(block)
            if layers:
                progress.advance(_size(layers))

    def _prune(self, block: nn.Module, layers: Mapping[Any, str], dense: Staged) -> None:
        runner, device = self._runner, self._runner.device
        weights = {name: LentWeight(layer, self._config) for layer, name in layers.items()}
        steps = budget.oneshot_refit_steps(device.type)
        pruner = Pruner(block, weights, Ranks(1, device), len(self._batches), steps)
        pruner.widest, pruner.mlps.home = budget.MOST_INPUTS, device
        for name in weights.keys() & self._output_grams.keys():
            pruner.grams[name + OUTPUTS] = self._output_grams.pop(name).to(device)

        recorder, unseen = Recorder(runner, block, layers), []
        if stages := self._find_stages(block, recorder, layers):
            for group in stages.groups:
                stage = Stage(pruner, {name: weights[name] for name in group}, stages.writers)
                self._collect(block, recorder, dense, stage)
                unseen += stage.prune()
        else:
            self._collect_at_once(block, layers, pruner)
            unseen = pruner.prune(weights)
        pruner.stop()

        for layer, name in layers.items():
            if name in unseen and layer in self._experts:  # a stack has to be 2:4 throughout
                weights[name].prune_by_magnitude()
                self.uncalibrated.add(layer)
            if name not in unseen or layer in self._experts:
                runner.staged[layer] = layer.weight.cpu()
        self.refitted += pruner.mlps.refitted
        self.not_refitted |= pruner.mlps.unrefitted
        for name in pruner.mlps.refitted:
            self.not_refitted.pop(name, None)

    def _find_stages(
        self, block: nn.Module, recorder: Recorder, layers: Mapping[nn.Module, str]
    ) -> Stages | None:
        if not self._replay.remembers(block) or not self._experts.keys().isdisjoint(
            block.modules()
        ):
            return None
        with recorder.listening():
            stages = find_stages(recorder.record(self._replay.visit(block)), layers.values())
        while stages and self._dense_backlog:
            with blocks.placed(earlier := self._dense_backlog.pop(0), self._runner.device, {}):
                self._dense_replay.advance(earlier)
        return stages if self._dense_replay.remembers(block) else None

    def _collect(self, block: nn.Module, recorder: Recorder, dense: Staged, stage: Stage) -> None:
        """Each batch goes through the dense block in the dense model, then through the pruned."""
        dense_visits, visits = self._dense_replay.visit(block), self._replay.visit(block)
        with recorder.listening(stage.needs, until=stage.last):
            for _ in self._batches:
                with blocks.placed(block, self._runner.device, dense):
                    wanted = recorder.record(dense_visits)
                stage.see(wanted, recorder.record(visits))

    def _collect_at_once(self, block: nn.Module, layers: Mapping[Any, str], pruner: Pruner) -> None:
        tokens = {name: 0 for layer, name in layers.items() if layer in self._experts}

        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            pruner.see(name, input, real_tokens, budget.MOST_TOKENS)
            if name in tokens:
                tokens[name] += int(real_rows(input, real_tokens, budget.MOST_TOKENS).any(1).sum())
            return output

        with self._runner.watching(layers, see):
            for _ in self._replay.visit(block):
                pruner.end_step()
                pruner.begin_batch()
        for layer, name in layers.items():
            if name in tokens and tokens[name] < features(layer)[0]:
                self.underfed[self._experts[layer]] = tokens[name]


def _size(layers: Iterable[nn.Module]) -> int:
    return sum(math.prod(features(layer)) for layer in layers)
