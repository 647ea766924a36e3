"""The public `prune`, and the order of its work when it is also to recover."""

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import is_positive_int, plain_number, warn
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import prune as oneshot
from lightning_sp24.pruning.oneshot import sampling, whole_model
from lightning_sp24.pruning.oneshot.batches import Batch, deep_tensors, each_batch, take
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.report import PruningReport, describe_scores
from lightning_sp24.recovery import feed, replicas
from lightning_sp24.recovery.checkpoints import Checkpoints, Start
from lightning_sp24.recovery.loop import Recovery
from lightning_sp24.training.checkpoint.format import checksum


def prune(
    model: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    layers: Layers = "auto",
    exclude: Patterns = (),
    pattern: str = "rowwise",
    device: torch.device | str | int | None = None,
    recover_tokens: int = 0,
    sampled_tokens: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> PruningReport:
    """Make a trained model's weights 2:4, in place, so that its outputs change least.

    The layers stay ordinary ones, with zeros. Nothing is written to the model until all is done, so
    an error leaves it as it was. Ctrl-C leaves it so too, or wholly pruned, and says which.

    Args:
        batches: Each is the model's one argument, or a tuple, mapping or dataclass of them all. A
            few are held out. Without any, a causal language model samples its own text.
        layers: As for `convert`: "auto" takes the MLPs, experts among them, and "all" attention
            too. Neither takes a router.
        exclude: Glob patterns of layers to leave dense.
        pattern: "rowwise", or "transposable" for a model that is to be trained on.
        device: Where the work is done, one block at a time. By default, where the model is.
        recover_tokens: Then distil the pruned model from the dense one on so many tokens, repeating
            the text as needed. In a process group, every rank calls this alike, and FSDP2 shards.
        sampled_tokens: How much text to sample for that and for calibration, beside any batches.
            By default none if there are batches, or else a quarter of `recover_tokens`.
        checkpoint: A folder in which recovery saves its progress. The same call goes on from there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    options = {"layers": layers, "exclude": exclude, "pattern": pattern}
    folder = None if checkpoint is None else Path(checkpoint)
    plan = Plan(plain_number(recover_tokens), plain_number(sampled_tokens), folder).checked()
    return prune_as_planned(model, batches, options, device, plan)


class Plan(NamedTuple):
    tokens: int
    sampled_tokens: int | None
    folder: Path | None
    calibration_tokens: int | None = None
    sequence_length: int | None = None

    def checked(self) -> "Plan":
        for name, count in (("recover", self.tokens), ("sampled", self.sampled_tokens or 0)):
            if not (count == 0 or is_positive_int(count)):
                raise ValueError(f"`{name}_tokens` must be an int, 0 or more, not {count!r}.")
        if not self.tokens and (self.sampled_tokens or self.folder):
            raise ValueError("`sampled_tokens` and `checkpoint` need `recover_tokens`.")
        return self


@torch.inference_mode(False)
def prune_as_planned(
    model: nn.Module,
    batches: Iterable[Any] | None,
    options: Mapping[str, Any],
    device: torch.device | str | int | None,
    plan: Plan,
) -> PruningReport:
    """`prune`, with the further settings that the command has. `options` select the layers."""
    student, choice = model, oneshot.select_layers(model, **options)
    target = oneshot.usable_device(next(model.parameters()).device if device is None else device)
    ranks = Ranks(dist.get_world_size() if plan.tokens and dist.is_initialized() else 1, target)
    if plan.tokens:  # recovery works on a replica, and only then writes to the model
        student = replicas.replica(model, is_shared=False)
        if ranks.count == 1:  # it has to fit there later, and pruning is faster there
            student.to(target)
        choice = oneshot.select_layers(student, **options)
    job = _Job(model, student, choice, plan, ranks, target)
    if batches is None or plan.sampled_tokens:
        sampling.check_can_sample(model)
    with redirect_stdout(None if ranks.index else sys.stdout):
        work = job.recover if plan.tokens else job.solve
        report = oneshot.run_and_write(model, partial(work, batches))
        print(f"lightning_sp24: {describe_scores(report)}", flush=True)
    if plan.tokens and not report.score <= max(report.one_shot or 0, report.loss_before or 0):
        warn("Recovery has made the held-out score worse. Give it more text, or leave it off.")
    return report


class _Job(NamedTuple):
    model: nn.Module
    student: nn.Module
    choice: oneshot.Choice
    plan: Plan
    ranks: Ranks
    device: torch.device

    def solve(self, batches: Iterable[Any] | None) -> tuple[PruningReport, oneshot.Weights]:
        batches = sampling.as_batches(self.own_text()) if batches is None else batches
        return oneshot.solve(self.student, batches, self.choice, self.device)

    def own_text(self) -> Tensor:
        tokens = self.plan.calibration_tokens or self.choice.default_tokens(self.device)
        text = sampling.sample_text(self.student, tokens, self.plan.sequence_length, self.device)
        return self.ranks.first(sampling.with_rare_tokens(text))

    def text_in_bulk(self, tokens: int, like: Sequence[Batch]) -> Tensor:
        model, student, _, plan, ranks, device = self
        writer, share = replicas.for_sampling(model, device), -(-tokens // ranks.count)
        length = feed.length_of(student, like) or plan.sequence_length
        part = sampling.sample_text(writer, share, length, device, bulk_seed=1 + ranks.index)
        return torch.cat(ranks.gather(part))

    def recover(self, batches: Iterable[Any] | None) -> tuple[PruningReport, oneshot.Weights]:
        began, (model, student, choice, plan, ranks, device) = time.perf_counter(), self
        reader = iter(()) if batches is None else each_batch(model, batches)
        first = take(reader, plan.calibration_tokens or budget.MOST_TOKENS, budget.MOST_BATCHES)
        further = take(reader, plan.tokens - sum(batch.tokens for batch in first))
        task = {  # what a checkpoint, and the other ranks, have to have in common with this call
            "model": checksum(model.state_dict()),
            "text": checksum(dict(enumerate(deep_tensors((first, further))))),
            "choice of layers": checksum(choice.rules),
            "number of tokens": checksum(tuple(plan._replace(folder=None))),
        }
        if any(other != task for other in ranks.gather(task)):
            raise ValueError("Give every rank the same model, options and batches, to share out.")
        with Checkpoints(plan.folder, task, ranks) as checkpoints:
            start = checkpoints.start(partial(self.begin, first))
            seen, held_out = budget.split_held_out(first or sampling.as_batches(start.text))
            recovery = Recovery(model, student, start.pruned, held_out, ranks, device)
            batches = [*seen, *further, *sampling.as_batches(start.more_text)]
            weights, tokens = recovery.run(batches, plan.tokens, checkpoints)
        report, after = PruningReport(**start.report), self.score(weights, held_out)
        report = replace(report, recovered_tokens=tokens, one_shot=report.score)
        if report.output_error is None:
            report = replace(report, loss_after=float(after))
        else:
            change = whole_model.change(self.score({}, held_out), after)
            report = replace(report, output_error=change)
        report = replace(report, seconds=time.perf_counter() - began)
        return report, {model.get_parameter(name): weight for name, weight in weights.items()}

    def begin(self, batches: Sequence[Batch]) -> Start:
        """Samples the text and prunes the student. Every rank does, as waiting would time out."""
        model, student, _, plan, ranks, _ = self
        more_text = torch.zeros(0, 1, dtype=torch.long)
        text, sampled = more_text if batches else self.own_text(), plan.sampled_tokens or 0
        if not batches and plan.sampled_tokens is None:
            sampled = plan.tokens // 4 - text.numel()
        calibration = batches or sampling.as_batches(text)
        if sampled > 0:
            more_text = self.text_in_bulk(sampled, calibration)
            calibration = _mixed(batches, more_text) or calibration
        report, weights = self.solve(calibration)
        oneshot.write(weights)
        print(f"lightning_sp24: {describe_scores(report)}", flush=True)
        pairs = zip(student.named_parameters(), model.parameters(), strict=True)
        matrices = (
            (name, own.to(dense.device), dense) for (name, own), dense in pairs if own.dim() > 1
        )
        pruned = [name for name, own, dense in matrices if not own.equal(dense)]
        return Start(*ranks.first((asdict(report), pruned)), text, more_text)

    def score(self, weights: Mapping[str, Tensor], held_out: Sequence[Batch]) -> Tensor:
        """Scores the model as it would be with these weights, as one-shot pruning has."""
        scored = replicas.replica(self.model, is_shared=True)
        for name, weight in weights.items():
            parameter = scored.get_parameter(name)
            parameter.data = weight.to(parameter.device)
        return whole_model.score(scored, Runner(scored, self.device).call, held_out, self.device)


def _mixed(batches: Sequence[Batch], text: Tensor) -> list[Batch]:
    """Every other batch that is not held out gives way to sampled text of no more tokens.

    Recovery wins back little of what narrow calibration has lost on other text.
    """
    mixed = list(batches)
    for index in range(1, len(budget.split_held_out(batches)[0]), 2):
        rows, text = text.tensor_split([batches[index].tokens // text.shape[1]])
        if len(rows):
            mixed[index] = Batch((rows,), {})
    return mixed
