"""One-shot pruning's walk through the blocks."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import warn
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import attention, blocks, whole_model
from lightning_sp24.pruning.oneshot.basis import Bases
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.drift import Drift, Layers, Recording, Stages, find_stages
from lightning_sp24.pruning.oneshot.links import Link
from lightning_sp24.pruning.oneshot.replay import Replay
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.solve.mlp_copy import Weights
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.pruner import Prunable, Pruner
from lightning_sp24.pruning.solve.statistics import Statistics, real_rows
from lightning_sp24.rules import Rule
from lightning_sp24.weights.store import WeightStore, oriented

Rules = Mapping[str, Rule | Tensor]
"""For each layer's name, what chooses its mask, or the entries that it keeps."""
_Recordings = tuple[Recording, Recording]
_SPREAD = "the MLP's layers do not lie in one block"


class Job:
    """Prunes the layers block by block, and leaves their weights in the runner's `staged`."""

    def __init__(
        self, runner: Runner, names: Mapping[nn.Module, str], batches: Sequence[Batch], rules: Rules
    ) -> None:
        self._runner, self._names, self._batches, self._rules = runner, names, batches, rules
        dense_runner = copy.copy(runner)
        dense_runner.staged = {}
        self._replay, self._dense_replay = Replay(runner, batches), Replay(dense_runner, batches)
        self._dense_backlog: list[nn.Module] = []
        """The blocks that the dense replay has yet to pass. Many models never need it to."""
        layers = {name: layer for layer, name in names.items()}
        self.statistics = Statistics(runner.model, layers, runner.device, budget.MOST_INPUTS)
        energies = whole_model.add_output_grams(runner, batches, self.statistics)
        unmasked = {layer: name for layer, name in names.items() if isinstance(rules[name], Rule)}
        self._bases = Bases(runner, batches[0], unmasked, self.statistics, energies)
        writers = (link.writer for link in self._bases.links)
        self._biases = {layer: layer.bias for layer in writers if layer.bias is not None}
        self._refits_attention = len(batches) >= attention.FEWEST_BATCHES
        self._expert_layers = structure.find_expert_layers(runner.model)
        in_mlps = self._mlp_layers = structure.find_mlp_layers(runner.model)
        self.reasons = {name: _SPREAD for layer, name in names.items() if layer in in_mlps}

    def run(self) -> None:
        runner, left = self._runner, dict(self._names)
        with tqdm(desc=f"pruning on {runner.device}", total=len(left), unit="layer") as progress:
            for block in itertools.takewhile(lambda _: left, self._replay.order):
                names = {layer: left.pop(layer) for layer in block.modules() if layer in left}
                with blocks.placed(block, runner.device, runner.staged):
                    if names:
                        self._prune(block, names)
                    if left:
                        self._replay.advance(block)
                self._dense_backlog.append(block)
                progress.update(len(names))
        for name in self.statistics.idle():
            del runner.staged[self.statistics.layers[name]]

    def _prune(self, block: nn.Module, names: Mapping[Any, str]) -> None:
        statistics, device, ranks = self.statistics, self._runner.device, Ranks(1, None)
        links = [link for link in self._bases.links if link.layers <= names.keys()]
        for link in links:
            self._bases.change(link)
        input_norms: dict[str, Tensor] = {}

        def adopt(layer: nn.Module, matrix: Tensor, norms: Tensor) -> None:
            _set_weight(layer, matrix)
            if layer not in self._mlp_layers:
                input_norms[names[layer]] = norms

        prunable = {
            name: Prunable(WeightStore(layer), self._rules[name], "auto", partial(adopt, layer))
            for layer, name in names.items()
        }
        samples = MlpSamples(block, names, ranks, len(self._batches), device)
        pruner = Pruner(prunable, samples, ranks, budget.oneshot_refit_steps(device.type))
        numbered = enumerate(filter(structure.is_linear, block.modules()))
        layers: Layers = {names.get(layer, f"#{index}"): layer for index, layer in numbered}
        dense = {layer: layer.weight for layer in names}
        stages = self._find_stages(block, layers)
        for group in stages.groups if stages else [list(prunable)]:
            if stages:
                drift = Drift(group, stages.writers, statistics, samples)
                needed = {name: layers[name] for name in drift.needs}
                record = partial(self._record, block, needed, drift.last, dense)
                for batch in range(len(self._batches)):
                    drift.see(batch, *record(batch))
                for name, change in drift.changes():
                    _set_weight(layers[name], prunable[name].store.read() + change)
            else:
                self._collect(block, {name: layers[name] for name in group}, samples)
            pruner.prune(group, statistics)
            if stages and group[-1] in stages.writers:
                is_attention = len(input_norms) > len(group) == 1 and drift.last in input_norms
                if is_attention and self._refits_attention:
                    self._refits_attention = self._refit_attention(input_norms, drift, record)
                input_norms.clear()
            statistics.forget(group)
        self._stage({layers[name] for name in pruner.pruned}, links)
        self.reasons |= pruner.reasons

    def _stage(self, pruned: set[Any], links: Sequence[Link]) -> None:
        for link in links:
            if not link.layers <= pruned:  # or the others would be left in the old basis
                pruned -= link.layers
        self._runner.staged |= {layer: layer.weight.cpu() for layer in pruned}
        biased = pruned & self._biases.keys()
        self._runner.staged |= {self._biases[layer]: layer.bias.cpu() for layer in biased}

    def _find_stages(self, block: nn.Module, layers: Layers) -> Stages | None:
        if not self._replay.remembers(block) or self._expert_layers.keys() & layers.values():
            return None
        selected = layers.keys() & self.statistics.layers.keys()
        stages = find_stages(Recording(self._replay, block, 0, layers), selected)
        while stages and self._dense_backlog:
            with blocks.placed(earlier := self._dense_backlog.pop(0), self._runner.device, {}):
                self._dense_replay.advance(earlier)
        return stages if self._dense_replay.remembers(block) else None

    def _record(
        self, block: nn.Module, layers: Layers, until: str, dense: blocks.Staged, batch: int
    ) -> _Recordings:
        """Takes a batch through the dense block in the dense model, then through the pruned."""
        with blocks.placed(block, self._runner.device, dense), torch.no_grad():
            wanted = Recording(self._dense_replay, block, batch, layers, until)
        return wanted, Recording(self._replay, block, batch, layers, until)

    def _refit_attention(
        self, input_norms: Weights, drift: Drift, record: Callable[[int], _Recordings]
    ) -> bool:
        """Refits the layers that have these norms, and says whether that has helped."""
        layers: Layers = {name: self.statistics.layers[name] for name in input_norms}
        pruned = {name: oriented(it, it.weight).float() for name, it in layers.items()}

        def errors_of(weights: Weights, batch: int) -> Tensor:
            for name, layer in layers.items():
                layer._parameters["weight"] = oriented(layer, weights[name]).to(layer.weight.dtype)
            return drift.errors(*record(batch))

        metric = self.statistics.outputs(drift.last).matrix(len(pruned[drift.last]))
        steps, better = budget.oneshot_refit_steps(self._runner.device.type), None
        try:
            better = attention.refit(
                pruned, input_norms, metric, errors_of, len(self._batches), steps
            )
        except Exception as error:  # memory, or the model's own code: neither should end the job
            warn(
                f"Pruning could not refit the attention of {drift.last}, whose layers stay pruned "
                f"one by one. That loses more accuracy. The cause: {error!r}"
            )
        for name, layer in layers.items():
            _set_weight(layer, (better or pruned)[name])
        return better is not None

    def _collect(self, block: nn.Module, layers: Layers, samples: MlpSamples) -> None:
        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            self.statistics.add(name, rows := real_rows(input, real_tokens, budget.MOST_TOKENS))
            samples.add(name, rows, rows.device)
            return output

        with self._runner.watching(layers, see):
            for batch in range(len(self._batches)):
                self.statistics.begin_batch()
                self._replay.visit(block, batch)
                samples.end_step()


def _set_weight(layer: Any, matrix: Tensor) -> None:
    """Gives a placed layer another weight, which never reaches the model's own."""
    weight = torch.empty_like(layer.weight).copy_(oriented(layer, matrix))
    layer._parameters["weight"] = weight.masked_fill_(weight == 0, 0)  # no negative zeros
