"""The public `prune`, and the order of its work when it is also to recover."""

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import is_positive_int, plain_number, warn
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import plain_torch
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
        sampled_tokens: How much text to sample for that, beside any batches. By default none if
            there are batches, or else a quarter of `recover_tokens`.
        checkpoint: A folder in which recovery saves its progress. The same call goes on from there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    options = {"layers": layers, "exclude": exclude, "pattern": pattern}
    folder = None if checkpoint is None else Path(checkpoint)
    plan = Plan(plain_number(recover_tokens), plain_number(sampled_tokens), folder).checked()
    if not plan.tokens:
        return oneshot.prune(model, batches, layers, exclude, pattern, device)
    return prune_and_recover(model, batches, options, device, plan)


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
def prune_and_recover(
    model: nn.Module,
    batches: Iterable[Any] | None,
    options: Mapping[str, Any],
    device: torch.device | str | int | None,
    plan: Plan,
) -> PruningReport:
    """`options` select the layers. The work is done on replicas, and only then is it written."""
    weights: dict[Tensor, Tensor] = {}
    try:
        job = _Job(model, batches, options, device, plan)
        with redirect_stdout(None if job.ranks.index else sys.stdout):
            report, weights = job.run()
            oneshot.write(weights)
            print(f"lightning_sp24: {describe_scores(report)}", flush=True)
    except KeyboardInterrupt as interrupt:
        oneshot.write(weights)
        interrupt.__notes__ = [f"The model is {'wholly pruned' if weights else 'as it was'}."]
        raise
    if not report.score <= max(report.one_shot or 0, report.loss_before or 0):
        warn("Recovery has made the held-out score worse. Give it more text, or leave it off.")
    return report


class _Job:
    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any] | None,
        options: Mapping[str, Any],
        device: torch.device | str | int | None,
        plan: Plan,
    ) -> None:
        """Checks the call and reads its batches."""
        self._model, self._options, self._plan = model, options, plan
        self._choice = oneshot.select_layers(model, **options)
        home = next(model.parameters()).device
        self._device = oneshot.usable_device(home if device is None else device)
        self.ranks = Ranks(dist.get_world_size() if dist.is_initialized() else 1, self._device)
        if batches is None or plan.sampled_tokens:
            sampling.check_can_sample(model)
        reader = iter(()) if batches is None else each_batch(model, batches)
        self._first = take(
            reader, plan.calibration_tokens or budget.MOST_TOKENS, budget.MOST_BATCHES
        )
        self._further = take(reader, plan.tokens - sum(batch.tokens for batch in self._first))
        self._task = {
            "model": checksum(model.state_dict()),
            "text": checksum(dict(enumerate(deep_tensors((self._first, self._further))))),
            "choice of layers": checksum(self._choice.rules),
            "number of tokens": checksum(tuple(plan._replace(folder=None))),
        }
        """What a checkpoint, and the other ranks, have to have in common with this call."""
        if any(other != self._task for other in self.ranks.gather(self._task)):
            raise ValueError("Give every rank the same model, options and batches, to share out.")

    def run(self) -> tuple[PruningReport, dict[Tensor, Tensor]]:
        """Gives the report, and the new value of each of the model's parameters that has one."""
        began, model = time.perf_counter(), self._model
        with Checkpoints(self._plan.folder, self._task, self.ranks) as checkpoints:
            student = replicas.replica(model, is_shared=False)
            if (start := checkpoints.start()) is None:
                checkpoints.save_start(start := self._begin(student))
            seen, held_out = budget.split_held_out(self._first or feed.as_batches(start.text))
            batches = [*seen, *self._further, *feed.as_batches(start.more_text)]
            recovery = Recovery(model, student, start.pruned, held_out, self.ranks, self._device)
            weights, tokens = recovery.run(batches, self._plan.tokens, checkpoints)
        first, after = PruningReport(**start.report), self._score(weights, held_out)
        if first.output_error is None:
            report = replace(first, loss_after=float(after))
        else:
            report = replace(
                first, output_error=whole_model.change(self._score({}, held_out), after)
            )
        seconds = time.perf_counter() - began
        report = replace(report, recovered_tokens=tokens, one_shot=first.score, seconds=seconds)
        return report, {model.get_parameter(name): weight for name, weight in weights.items()}

    def _begin(self, student: nn.Module) -> Start:
        """Prunes the student and samples the text. Every rank does, as waiting would time out."""
        plan, ranks, device, batches = self._plan, self.ranks, self._device, self._first
        text = more_text = torch.zeros(0, 1, dtype=torch.long)
        sampled, length = plan.sampled_tokens or 0, plan.sequence_length
        if not batches:
            tokens = plan.calibration_tokens or self._choice.default_tokens(device)
            text = ranks.first(sampling.sample_text(student, tokens, length, device))
            batches = feed.as_batches(text)
            if plan.sampled_tokens is None:
                sampled = plan.tokens // 4 - text.numel()
        report = ranks.first(oneshot.prune(student, batches, device=device, **self._options))
        if sampled > 0:
            writer, share = replicas.for_sampling(self._model, device), -(-sampled // ranks.count)
            length = feed.length_of(student, batches) or length
            part = sampling.sample_text(writer, share, length, device, bulk_seed=1 + ranks.index)
            more_text = torch.cat(ranks.gather(part))
        pairs = zip(student.named_parameters(), self._model.parameters(), strict=True)
        pruned = [name for (name, own), dense in pairs if not own.equal(dense)]
        return Start(asdict(report), ranks.first(pruned), text, more_text)

    def _score(self, weights: Mapping[str, Tensor], held_out: Sequence[Batch]) -> Tensor:
        """Scores the model as it would be with these weights, as one-shot pruning has."""
        scored = replicas.replica(self._model, is_shared=True)
        for name, weight in weights.items():
            parameter = scored.get_parameter(name)
            parameter.data = weight.to(parameter.device)
        with plain_torch(self._device):
            call = Runner(scored, self._device).call
            return whole_model.score(scored, call, held_out, self._device)
