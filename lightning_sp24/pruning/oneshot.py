"""Pruning a trained model block by block, with no trainer."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import unstacking
from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.errors import listing, warn
from lightning_sp24.pruning import budget, sampling, whole_model
from lightning_sp24.pruning.batches import Batch, read_batches
from lightning_sp24.pruning.choice import select_layers
from lightning_sp24.pruning.job import Job
from lightning_sp24.pruning.report import PruningReport, describe_scores, warn_of_underfed
from lightning_sp24.pruning.runner import Runner, evaluating, repeatable_blocks
from lightning_sp24.rules import rule_for_pattern
from lightning_sp24.weights.store import features

_UNSEEN = "the batches gave it no input"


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
        layers: As for `convert`: "auto" takes the MLPs, experts among them, and "all" attention
            too. Neither takes a router.
        exclude: Glob patterns of layers to leave dense.
        pattern: "rowwise", or "transposable" for a model that is to be trained on.
        device: Where the work is done, one block at a time. By default, where the model is.
    """
    began, rule = time.perf_counter(), rule_for_pattern(pattern)
    chosen, skipped, experts = select_layers(model, layers, exclude, rule)
    device = next(model.parameters()).device if device is None else usable_device(device)
    if batches is None:
        tokens = default_tokens(chosen, device)
        batches = sampling.as_batches(sampling.sample_text(model, tokens, None, device))
    read = read_batches(batches)
    held_out = budget.held_out_batches(len(read))
    calibration, scored = read[: len(read) - held_out], read[-held_out:]

    with evaluating(model, device), repeatable_blocks(model), unstacking.installed(experts):
        runner = Runner(model, device)
        before = _score_dense(runner, scored)
        job = Job(runner, chosen, calibration, rule)
        job.run()
        after = whole_model.score(runner, scored)
    unseen = [name for layer, name in chosen.items() if layer not in runner.staged]
    if not runner.staged.keys() - job.uncalibrated:
        raise ValueError(
            f"The batches gave no finite, non-zero input to any of {listing(chosen.values(), 3)}. "
            "Pass batches that reach them, or select other layers."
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
    warn_of_underfed(job.underfed, "Pass more batches, or more varied ones.")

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
        underfed_experts=job.underfed,
    )
    try:
        _write(runner.staged)
    except KeyboardInterrupt:  # too late to leave the model dense
        _write(runner.staged)
        raise
    print(f"lightning_sp24: {describe_scores(report)}", flush=True)
    return report


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # which has an index
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"The device {device!r} cannot be used: {cause}") from None


def default_tokens(layers: Iterable[nn.Module], device: torch.device) -> int:
    return budget.oneshot_tokens(max(features(it)[0] for it in layers), device.type)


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
