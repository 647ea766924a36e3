"""One run's distillation: when there is a teacher, and how its term joins the user's loss."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import distributed
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing
from lightning_sp24.internals import sharding
from lightning_sp24.training.checkpoint.format import START_AFRESH, CheckpointError, SavedRun
from lightning_sp24.training.distillation import calls, losses, teacher
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.setup import Setup
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.store import WeightStore

# As in Adaptive Sparse Training (arXiv:2407.20584).
TEACHERS_WEIGHT, TEMPERATURE = 2 / 3, 2.0


class _Scored(NamedTuple):
    call: calls.Call
    logits: Tensor
    counted: Tensor
    labels: Tensor | None

    @classmethod
    def of(cls, source: calls.Source, call: calls.Call, batch: Any) -> Self:
        logits = source.logits(call)
        return cls(call, logits, *calls.targets(call, logits, batch))


def check(setup: Setup, saved: SavedRun | None) -> None:
    """Refuse what cannot work, before the model is changed."""
    distill, chosen = setup.options.distill, [it for it in setup.decisions if it.target]
    if isinstance(distill, nn.Module):
        own = set(distill.modules())
        if selected := [it.name for it in chosen if parent_of(it.module) in own]:
            raise ValueError(
                f"These layers of the teacher are selected for pruning: {listing(selected)}. Leave "
                "them out with `exclude`, or pass distill=True to learn from a copy of the model."
            )
    elif all(it.name in setup.fixed for it in chosen):
        raise ValueError(
            "distill=True keeps the model from before pruning, but this one is 2:4 already. Pass "
            "the dense model as `distill`."
        )
    elif sharding.whole_shapes(setup.wrapper) or any(it.is_split for it in setup.stores.values()):
        raise RuntimeError(
            "distill=True cannot copy a model under FSDP1, ZeRO 3 or tensor parallelism. Load the "
            "dense model a second time, and pass that as `distill`."
        )
    elif saved is not None and saved.teacher is not None:
        shapes = {name: it.shape for name, it in teacher.named_tensors(setup.model).items()}
        if shapes != {name: it.shape for name, it in saved.teacher.items()}:
            raise CheckpointError(f"This checkpoint's teacher is another model. {START_AFRESH}")
    elif saved is not None and not saved.awaits_sparsity:
        raise CheckpointError(
            "This checkpoint was pruned without distill=True, so it holds no teacher. Pass the "
            "dense model as `distill`."
        )


class Distiller(Feature):
    def __init__(self, setup: Setup, stores: Collection[WeightStore], ranks: Ranks) -> None:
        """`stores` are those of the student's converted layers."""
        self._model, self._wrapper, self._ranks = setup.model, setup.wrapper, ranks
        store = next(iter(stores))
        self._device, distill = store.device, setup.options.distill
        self._backend = setup.options.converter.config.backend
        self._is_given = isinstance(distill, nn.Module)
        self._teacher = distill.to(self._device) if isinstance(distill, nn.Module) else None
        self._snapshot: teacher.Snapshot | None = None
        self.recorder = calls.Recorder(self._model, parent_of(store.layer), self._device)
        self._source: calls.Source | None = None
        self._latest: Tensor | None = None
        self.has_reached_backward = False
        """Whether a loss from here has, in this run."""

    def begin_batch(self, batch: Batch) -> None:
        is_due = batch.position.phase.enabled or batch.ends_calibration
        if is_due and not self._has_teacher():
            distributed.reshard(self._wrapper)
            self._snapshot = teacher.take_snapshot(self._model, self._device)

    def end_batch(self, ends_step: bool) -> None:
        self.recorder.take()

    def mix(self, loss: Tensor, batch: Any = None, items: Any = None) -> Tensor:
        """The same value as `loss`, with the gradient of its mixture with the teacher's term.

        `loss` comes from the model's calls since the last time. It is a mean over their tokens, or
        else a sum over them divided by `items`. A `batch` may have labels that the model never saw.
        """
        heard = self.recorder.take()
        if not loss.requires_grad:
            return loss
        source = self._source = self._source or calls.find_source(heard, loss)
        own = [it for it in heard if it.module is source.module]
        if own and self._has_teacher():
            scored = [_Scored.of(source, it, batch) for it in own]
            total, count = self._compare(scored, _autocast_of(heard), TEMPERATURE)
            count = _divisor(loss.detach(), count, scored, items)
            mixed = (1 - TEACHERS_WEIGHT) * loss + TEACHERS_WEIGHT * total / count
            loss = loss.detach() + (mixed - mixed.detach()).to(loss.dtype)
        return self._watched(loss) if own else loss

    def alone(self) -> Tensor:
        """The teacher's term as the whole loss, over the model's calls since the last time."""
        heard = self.recorder.take()
        if not self._has_teacher():
            raise RuntimeError(
                "distill=True has no teacher until the model is pruned, so a dense step needs a "
                "loss of your own. Pass the dense model as `distill`."
            )
        source = self._source = self._source or calls.find_source(heard, None)
        scored = [_Scored.of(source, it, None) for it in heard if it.module is source.module]
        if not scored:
            raise RuntimeError(
                "`divergence()` needs a call of the model before it, with gradients on. Give that "
                "call no labels, or its own loss takes the teacher's term."
            )
        total, count = self._compare(scored, _autocast_of(heard), temperature=1)
        return self._watched(total / count.clamp(min=1))

    def statistics(self) -> dict[str, float]:
        total, count = self._ranks.sum(
            [0.0, 0.0] if self._latest is None else self._latest.tolist()
        )
        return {"sp24/divergence": total / max(count, 1)}

    def save(self) -> dict[str, Any]:
        return {"teacher": _on(self._snapshot, torch.device("cpu"), copy=False)}

    def load(self, saved: SavedRun) -> None:
        if not self._is_given:
            self._teacher, self._snapshot = None, _on(saved.teacher, self._device, copy=True)

    def finish(self, remember: bool) -> None:
        self.recorder.remove()
        self._snapshot, self._teacher = self.save()["teacher"] if remember else None, None

    def _has_teacher(self) -> bool:
        return self._is_given or self._snapshot is not None

    def _watched(self, loss: Tensor) -> Tensor:
        if not self.has_reached_backward:
            loss.register_hook(lambda _: setattr(self, "has_reached_backward", True))
        return loss

    def _compare(
        self, scored: list[_Scored], autocast: torch.dtype | None, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The sum of the divergences, and the number of tokens in it."""
        sums = []
        for call, logits, counted, _ in scored:
            theirs = self._teachers_logits(call, logits, autocast)
            sums.append(losses.divergence(logits, theirs, counted, temperature, self._backend))
            del theirs
        total = torch.stack(sums).sum()
        count = torch.stack([it.counted.sum() for it in scored]).sum()
        self._latest = torch.stack([total.detach(), count])
        return total, count

    def _teachers_logits(
        self, call: calls.Call, students: Tensor, autocast: torch.dtype | None
    ) -> Tensor:
        if self._teacher is None:
            assert self._snapshot is not None
            self._teacher = teacher.frozen_copy(call.module, self._model, self._snapshot)
        kwargs = call.kwargs
        if calls.predicts_next_token(call.module) and calls.predicts_next_token(self._teacher):
            # For its own loss it would copy all its logits to fp32.
            kwargs = {name: it for name, it in kwargs.items() if not name.endswith("labels")}
            kwargs["use_cache"] = False
        # FSDP's mixed precision casts the student's weights without autocast.
        dtype = autocast or (students.dtype if students.itemsize == 2 else None)
        with (
            teacher.evaluating(self._teacher),
            torch.autocast(self._device.type, dtype, enabled=dtype is not None),
        ):
            found = calls.candidates(self._teacher(*call.args, **kwargs))
        for logits in found:
            if logits.shape == students.shape:
                return logits
        gives = listing(str(tuple(it.shape)) for it in found) or "none"
        raise ValueError(
            f"The student's logits have the shape {tuple(students.shape)}, and the teacher gives "
            f"{gives}. Use a teacher with the same vocabulary or classes."
        )


def _on(
    snapshot: teacher.Snapshot | None, device: torch.device, copy: bool
) -> teacher.Snapshot | None:
    return snapshot and {name: tensor.to(device, copy=copy) for name, tensor in snapshot.items()}


def _autocast_of(heard: list[calls.Call]) -> torch.dtype | None:
    """accelerate turns autocast on inside the model's call, where only inner modules see it."""
    return next(filter(None, (it.autocast for it in heard)), None)


def _divisor(loss: Tensor, count: Tensor, scored: list[_Scored], items: Any) -> Tensor:
    """What the user's loss is divided by: its `count` of tokens, or a whole step's `items`."""
    entropies = []
    for call, logits, _, labels in scored:
        items = call.kwargs.get("num_items_in_batch") if items is None else items
        if items is not None and labels is not None:
            entropies.append(losses.cross_entropy(logits, labels))
    if entropies:
        # Models and subclassed Trainers differ in whether they use `items`. The loss tells.
        used = torch.stack(entropies).sum() / loss.reshape(())
        count = torch.where((used / items).log().abs() < (used / count).log().abs(), items, count)
    return count.clamp(min=1e-6)
