"""Pruning a trained model block by block, with no trainer."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.conversion import coverage, structure
from lightning_sp24.conversion.selection import Layers, Patterns, Selection
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.pruning import blocks, budget, sampling, whole_model
from lightning_sp24.pruning.batches import Batch, read_batches
from lightning_sp24.pruning.progress import Progress
from lightning_sp24.pruning.pruner import Pruner
from lightning_sp24.pruning.replay import Replay
from lightning_sp24.pruning.report import PruningReport, describe_scores
from lightning_sp24.pruning.runner import Runner, evaluating, repeatable_blocks
from lightning_sp24.pruning.saved import OUTPUTS
from lightning_sp24.rules import Rule, rule_for_pattern
from lightning_sp24.weights.store import WeightStore, features, oriented

_ALREADY_24 = "already 2:4"
_UNSEEN = "the batches gave it no input"
_SPREAD = "the MLP's layers do not lie in one block"


def prune(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    layers: Layers = "auto",
    exclude: Patterns = (),
    pattern: str = "rowwise",
    device: torch.device | str | int | None = None,
) -> PruningReport:
    """Make a trained model's weights 2:4, in place, so that its outputs change least.

    The layers stay ordinary ones, with zeros. Nothing is written to the model until every block
    is done, so an error or an interruption leaves it as it was.

    Args:
        batches: Each is a tensor, or a tuple or mapping of the model's arguments. The last few
            are held out. Without any, a causal language model samples its own text.
        layers: As for `convert`: "auto" takes the MLPs, and "all" attention too.
        exclude: Glob patterns of layers to leave dense.
        pattern: "rowwise", or "transposable" for a model that is to be trained on.
        device: Where the work is done, one block at a time. By default, where the model is.
    """
    began, rule = time.perf_counter(), rule_for_pattern(pattern)
    chosen, skipped = select_layers(model, layers, exclude, rule)
    runner = Runner(model, None if device is None else usable_device(device))
    if batches is None:
        tokens = default_tokens(chosen, runner.device)
        batches = sampling.as_batches(sampling.sample_text(model, tokens, None, runner.device))
    read = read_batches(batches)
    held_out = budget.held_out_batches(len(read))
    calibration, scored = read[: len(read) - held_out], read[-held_out:]

    with evaluating(model, runner.device), repeatable_blocks(model):
        before = _score_dense(runner, scored)
        job = _Job(runner, chosen, calibration, rule)
        job.run()
        after = whole_model.score(runner, scored)
    unseen = [name for layer, name in chosen.items() if layer not in runner.staged]
    if not runner.staged:
        raise ValueError(
            f"The batches gave no finite, non-zero input to any of {listing(unseen, 3)}. Pass "
            "batches that reach them, or select other layers."
        )
    if not after.is_finite:
        raise ValueError(
            "The pruned model's output is not finite, so the model is left as it was. If it is in "
            "fp16, it may have overflowed: try bf16."
        )
    if unseen:
        warn(
            f"The batches gave these layers no finite, non-zero input, so they stay dense: "
            f"{listing(unseen)}. Pass batches that reach them, or `exclude` them."
        )

    report = PruningReport(
        pruned=tuple(name for layer, name in chosen.items() if layer in runner.staged),
        skipped=skipped | dict.fromkeys(unseen, _UNSEEN),
        refitted=tuple(job.refitted),
        not_refitted={name: it for name, it in job.not_refitted.items() if name not in unseen},
        loss_before=before.loss,
        loss_after=after.loss,
        output_error=before.distance(after) if before.outputs else None,
        calibration_batches=len(calibration),
        held_out_batches=held_out,
        seconds=time.perf_counter() - began,
    )
    try:
        _write(runner.staged)
    except KeyboardInterrupt:  # too late to leave the model dense
        _write(runner.staged)
        raise
    print(f"lightning_sp24: {describe_scores(report)}", flush=True)
    return report


def select_layers(
    model: nn.Module, layers: Layers, exclude: Patterns, rule: Rule
) -> tuple[dict[nn.Module, str], dict[str, str]]:
    """The layers to prune with their names, and the names of the others with the reasons."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(module, SparseLayer) for module in model.modules()):
        raise ValueError("The model is converted. Call restore(model, masked=False) first.")
    if len(devices := {str(it.device) for it in model.parameters()}) > 1 or "meta" in devices:
        raise ValueError(
            f"The model's weights are on {listing(sorted(devices))}. Load them all onto one "
            "device. The CPU will do, with device='cuda' for the work."
        )
    if any(it.is_inference() for it in model.parameters()):
        raise ValueError("Pruning takes gradients. Load the model outside torch.inference_mode().")
    selection = Selection(layers, exclude)
    if "activation" in selection.targets.values():
        raise ValueError("Only weights can be pruned, but `layers` asks for 'activation'.")
    chosen, skipped = {}, {}
    for it in selection.decide(model):
        if reason := it.reason or _ALREADY_24 * _is_24(it.module, rule):
            skipped[it.name] = reason
        else:
            chosen[it.module] = it.name
    if not chosen:
        raise ValueError("Every selected weight is 2:4 already. Widen `layers` to prune others.")
    if wide := [name for it, name in chosen.items() if features(it)[0] > budget.MOST_INPUTS]:
        raise ValueError(
            f"A layer may have {budget.MOST_INPUTS:,} inputs at most, as its Gram matrix grows "
            f"with their square. `exclude` these: {listing(wide, 3)}."
        )
    stacks = [it.name for it in coverage.list_weights(model) if it.is_stack]
    if stacks and "all" in selection.targets:  # "auto" has a warning of its own
        warn(f"3-D parameters, as MoE experts are, stay dense: {listing(stacks, 3)}.")
    return chosen, skipped


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # which has an index
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"The device {device!r} cannot be used: {cause}") from None


def default_tokens(layers: Iterable[nn.Module], device: torch.device) -> int:
    return budget.oneshot_tokens(max(features(it)[0] for it in layers), device.type)


def _is_24(layer: Any, rule: Rule) -> bool:
    matrix = oriented(layer, layer.weight.detach())
    if not masks.is_24(matrix[:4]):  # which spares a dense model a pass over its weights
        return False
    return masks.is_24(matrix) and (not rule.transposable or masks.is_24(matrix.t()))


def _score_dense(runner: Runner, batches: Sequence[Batch]) -> whole_model.Score:
    try:
        score = whole_model.score(runner, batches)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be called with a batch: {error}. A tuple or mapping must hold its "
            "arguments and nothing else, so leave out labels that it does not take."
        ) from error
    if not score.is_finite or (score.loss is None and not score.outputs):
        raise ValueError(
            "The dense model's loss or output is not finite on the held-out batches, which are "
            "the last. Check them and the weights for NaN, and that some label counts."
        )
    return score


@torch.no_grad()
def _write(staged: Mapping[Any, Tensor]) -> None:
    for layer, weight in staged.items():
        layer.weight.copy_(weight)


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


class _Job:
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

        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            pruner.see(name, input, real_tokens, budget.MOST_TOKENS)
            return output

        with runner.watching(layers, see):
            for _ in self._replay.visit(block):
                pruner.end_step()
                pruner.begin_batch()
        unseen = pruner.prune(weights)
        pruner.stop()
        runner.staged |= {it: it.weight.cpu() for it, name in layers.items() if name not in unseen}
        self.refitted += pruner.mlps.refitted
        self.not_refitted |= pruner.mlps.unrefitted
        for name in pruner.mlps.refitted:
            self.not_refitted.pop(name, None)


def _size(layers: Iterable[nn.Module]) -> int:
    return sum(math.prod(features(layer)) for layer in layers)
