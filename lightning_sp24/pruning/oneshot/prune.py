"""One-shot pruning: what it accepts, which layers it takes, and when it writes to the model."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.conversion import coverage, unstacking
from lightning_sp24.conversion.convert import sparse_layers
from lightning_sp24.conversion.selection import Layers, Patterns, Selection
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import Scratch, plain_torch
from lightning_sp24.pruning.oneshot import whole_model
from lightning_sp24.pruning.oneshot.batches import Batch, each_batch, take
from lightning_sp24.pruning.oneshot.job import Job, Rules
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.report import PruningReport, warn_of_underfed
from lightning_sp24.rules import Rule, rule_for_pattern
from lightning_sp24.weights.store import features, oriented

Weights = dict[Any, Tensor]
"""The new value of each parameter, or of each layer's weight."""


class Choice(NamedTuple):
    layers: dict[nn.Module, str]
    """The layers to prune, with their names."""
    rules: Rules
    skipped: dict[str, str]
    """The names of the others, with the reasons."""
    experts: list[unstacking.Unstacked]
    """What has to be installed for the model to hold all of `layers`."""

    def default_tokens(self, device: torch.device) -> int:
        return budget.oneshot_tokens(max(features(layer)[0] for layer in self.layers), device.type)


def run_and_write(
    model: nn.Module, work: Callable[[], tuple[PruningReport, Weights]]
) -> PruningReport:
    """Gives the model the weights that `work` finds. After Ctrl-C it has all of them, or none."""
    scratch, weights = Scratch(model), Weights()
    try:
        report, weights = work()
        write(weights)
    except KeyboardInterrupt as interrupt:  # which may have cut either of these short
        scratch.restore()
        write(weights)
        interrupt.add_note(f"The model is {'wholly pruned' if weights else 'as it was'}.")
        raise
    return report


def select_layers(model: nn.Module, layers: Layers, exclude: Patterns, pattern: str) -> Choice:
    if sparse_layers(model):
        raise ValueError("The model is converted. Call restore(model, masked=False) first.")
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("The model is sharded. Prune it whole, or train it with recipe='prune'.")
    devices = {str(weight.device) for weight in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(
            f"The model's weights are on {listing(sorted(devices))}. Load them all onto one "
            "device. The CPU will do, with device='cuda' for the work."
        )
    if any(map(Tensor.is_inference, model.parameters())):
        raise ValueError("Pruning takes gradients. Load the model outside torch.inference_mode().")

    rule, selection = rule_for_pattern(pattern), Selection(layers, exclude)
    if "activation" in selection.targets.values():
        raise ValueError("Only weights can be pruned, but `layers` asks for 'activation'.")
    experts = unstacking.unstack(model)
    with Scratch(model):
        for mixture in experts:
            mixture.install()
        decisions = selection.decide(model, no_stacks="they cannot be run one by one")
        stacks = [weight.name for weight in coverage.list_weights(model) if weight.is_stack]
    chosen, skipped = {}, {}
    for decision in decisions:
        if reason := decision.reason or "already 2:4" * _is_24(decision.module, rule):
            skipped[decision.name] = reason
        else:
            chosen[decision.module] = decision.name
    if not chosen:
        reasons = (f"{layer.name} ({skipped[layer.name]})" for layer in decisions if layer.target)
        raise ValueError(
            f"No selected layer is left to prune: {listing(reasons, 3)}. Name others in `layers`."
        )
    if wide := [name for layer, name in chosen.items() if features(layer)[0] > budget.MOST_INPUTS]:
        raise ValueError(
            f"A layer may have {budget.MOST_INPUTS:,} inputs at most, as its Gram matrix grows "
            f"with their square. `exclude` these: {listing(wide, 3)}."
        )
    if stacks and not selection.targets.keys().isdisjoint(("all", "mlp")):  # "auto" has warned
        warn(f"3-D parameters that are not transformers' experts stay dense: {listing(stacks, 3)}.")
    needed = [mixture for mixture in experts if chosen.keys() & mixture.layers]
    return Choice(chosen, dict.fromkeys(chosen.values(), rule), skipped, needed)


def _is_24(layer: Any, rule: Rule) -> bool:
    matrix = oriented(layer, layer.weight.detach())
    if not masks.is_24(matrix[:4]):  # which spares a dense model a pass over its weights
        return False
    return masks.is_24(matrix) and (not rule.transposable or masks.is_24(matrix.t()))


def solve(
    model: nn.Module,
    batches: Iterable[Any],
    choice: Choice,
    device: torch.device,
    unreached: str = "they stay dense",
) -> tuple[PruningReport, Weights]:
    """Finds the pruned weights, and leaves the model as it is.

    `unreached` says what becomes of layers that get no input.
    """
    began, (chosen, rules, skipped, mixtures) = time.perf_counter(), choice
    read = take(each_batch(model, batches), budget.MOST_TOKENS, budget.MOST_BATCHES)
    calibration, scored = budget.split_held_out(read)

    with Scratch(model), plain_torch(device):
        for mixture in mixtures:
            mixture.install()
        runner = Runner(model, device)
        before = _score_dense(runner, scored)
        job = Job(runner, chosen, calibration, rules)
        job.run()
        after = whole_model.score(model, runner.call, scored, device)
    unseen = [name for layer, name in chosen.items() if layer not in runner.staged]
    if not runner.staged:
        raise ValueError(
            f"The batches gave no finite, non-zero input to any of {listing(unseen, 3)}. Pass "
            "batches that reach them, or select other layers."
        )
    if not after.isfinite().all():
        raise ValueError(
            "The pruned model's output is not finite, so the model is left as it was. If it is in "
            "fp16, it may have overflowed: try bf16."
        )
    if unseen:
        warn(
            f"The batches gave these layers no finite, non-zero input, so {unreached}: "
            f"{listing(unseen)}. Pass batches that reach them."
        )
    underfed = job.statistics.underfed()
    warn_of_underfed(underfed, "Pass more batches, or more varied ones.")
    reasons = {name: reason for name, reason in job.reasons.items() if name not in unseen}
    return PruningReport(
        pruned=tuple(name for layer, name in chosen.items() if layer in runner.staged),
        skipped=skipped | dict.fromkeys(unseen, "the batches gave it no input"),
        refitted=tuple(name for name, reason in reasons.items() if not reason),
        not_refitted={name: reason for name, reason in reasons.items() if reason},
        loss_before=None if before.dim() else float(before),
        loss_after=None if after.dim() else float(after),
        output_error=whole_model.change(before, after) if before.dim() else None,
        calibration_batches=len(calibration),
        held_out_batches=len(read) - len(calibration),
        seconds=time.perf_counter() - began,
        underfed_experts=underfed,
    ), runner.staged


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # which has an index
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"The device {device!r} cannot be used: {cause}") from None


def _score_dense(runner: Runner, batches: Sequence[Batch]) -> Tensor:
    try:
        score = whole_model.score(runner.model, runner.call, batches, runner.device)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The model cannot be called with a batch: {error}. A tuple or mapping must hold its "
            "arguments and nothing else, so leave out labels that it does not take."
        ) from error
    if not score.isfinite().all():
        raise ValueError(
            "The dense model's loss or output is not finite on the held-out batches, which are "
            "the last. Check them and the weights for NaN, and that some label counts."
        )
    return score


def write(values: Weights) -> None:
    """Gives each layer's weight, or each parameter, its new value."""
    for target, value in values.items():
        (target if isinstance(target, Tensor) else target.weight).detach().copy_(value)
