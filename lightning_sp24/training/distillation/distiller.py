"""One run's distillation: when there is a teacher, and how its term joins the user's loss."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import distributed
from lightning_sp24.backends.base import Term
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing
from lightning_sp24.internals import sharding
from lightning_sp24.internals.pytorch import tree_map_only
from lightning_sp24.pruning.padding import member
from lightning_sp24.training.checkpoint.format import START_AFRESH, CheckpointError, SavedRun
from lightning_sp24.training.distillation import calls, features, fused, losses, teacher, weighting
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.setup import Setup
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.store import WeightStore

_BY_SQUARED_ERROR = "shows `distill` no logits, so it learns its teacher's output by squared error."


def check(setup: Setup, saved: SavedRun | None) -> None:
    """Refuse what cannot work, before the model is changed."""
    distill, chosen = setup.options.distill, setup.chosen
    is_split = any(store.is_split for store in setup.stores.values())
    if isinstance(distill, nn.Module):
        modules = set(distill.modules())
        if selected := [layer.name for layer in chosen if parent_of(layer.module) in modules]:
            raise ValueError(
                f"These layers of the teacher are selected for pruning: {listing(selected)}. Leave "
                "them out with `exclude`, or pass distill=True to learn from a copy of the model."
            )
    elif all(layer.name in setup.fixed for layer in chosen):
        raise ValueError(
            "distill=True keeps the model from before pruning, but this one is 2:4 already. Pass "
            "the dense model as `distill`."
        )
    elif sharding.whole_shapes(setup.wrapper) or is_split:
        raise RuntimeError(
            "distill=True cannot copy a model under FSDP1, ZeRO 3 or tensor parallelism. Load the "
            "dense model a second time, and pass that as `distill`."
        )
    elif saved is not None and saved.teacher is not None:
        shapes = {name: value.shape for name, value in teacher.named_tensors(setup.model).items()}
        if shapes != {name: value.shape for name, value in saved.teacher.items()}:
            raise CheckpointError(f"This checkpoint's teacher is another model. {START_AFRESH}")
    elif saved is not None and not saved.awaits_sparsity:
        raise CheckpointError(
            "This checkpoint was pruned without distill=True, so it holds no teacher. Pass the "
            "dense model as `distill`."
        )
    if distill is True:
        teacher.refuse_wrappers(setup.model)


class Distiller(Feature):
    _imitates = False
    """Whether the student has turned out to have no logits."""
    _teacher_repeats = False

    def __init__(self, setup: Setup, stores: Collection[WeightStore], ranks: Ranks) -> None:
        """`stores` are those of the student's converted layers."""
        self._model, self._wrapper, self._ranks = setup.model, setup.wrapper, ranks
        store = next(iter(stores))
        self._device, distill = store.device, setup.options.distill
        self._backend = setup.options.converter.config.backend
        self._is_given = isinstance(distill, nn.Module)
        self._teacher = distill.to(self._device) if isinstance(distill, nn.Module) else None
        self._snapshot: teacher.Snapshot | None = None
        self._undo = ExitStack()
        layer = parent_of(store.layer)
        self.recorder = calls.Recorder(self._model, layer, self._device, self._undo)
        if not self._is_given:
            teacher.watch_hooks(setup.model, self._undo)
        self._latest = torch.zeros(2)
        """The term's sum and its divisor, in the last pass that backward reached."""
        self.has_reached_backward = False
        """Whether backward has reached any loss that passed through here."""

    def begin_batch(self, batch: Batch) -> None:
        is_due = batch.position.phase.enabled or batch.ends_calibration
        if is_due and not self._has_teacher():
            distributed.reshard(self._wrapper)
            self._snapshot = teacher.take_snapshot(self._model, self._device)

    def end_batch(self, ends_step: bool) -> None:
        self.recorder.clear()

    def mix(self, loss: Any, share: float = 1) -> Any:
        """The same value as `loss`, with the gradient of its mixture with the teacher's term.

        It may be whatever a trainer's step returns: a tensor, or a mapping with a "loss". `share`
        is what the trainer has multiplied it by so far, which only a cross-entropy would show.
        """
        if isinstance(loss, Mapping) and "loss" in loss:
            return {**loss, "loss": self.mix(loss["loss"], share)}
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            return loss
        recorder, used = self.recorder, list[calls.Call]()
        for call in () if self._imitates else reversed(recorder.calls):  # the outermost first
            is_student = recorder.student in (None, call.module)
            if is_student and (taught := self._teach(loss, call)) is not None:
                loss = taught
                used.append(call)
        if recorder.student is None or self._imitates:
            used = [call for call in self._without_logits(loss) if features.used_places(loss, call)]
            if used and self._has_teacher():
                error = self._squared_error(loss, used)
                loss = loss + (error - error.detach()).to(loss.dtype) * (share * losses.OVER_USERS)
        # Another loss may yet come from the others. If none does, they were evaluations.
        others = (call for call in recorder.calls if all(call is not taught for taught in used))
        recorder.calls = [call for call in others if call.module is recorder.student]
        if used and self._has_teacher():
            loss = loss.detach() + (loss - loss.detach()) * (1 - losses.TEACHERS_WEIGHT)
        return self._watched(loss) if used else loss

    def alone(self) -> Tensor:
        """The teacher's term as the whole loss of the model's last call."""
        if not self._has_teacher():
            raise RuntimeError(
                "distill=True has no teacher until the model is pruned, so a dense step needs a "
                "loss of your own. Pass the dense model as `distill`."
            )
        heard = self.recorder.calls
        named = [call for call in heard if member(call.output, "logits") is not None]
        latest = named or (heard and self._without_logits(None))
        self.recorder.clear()
        modes = [(call.module, call.is_training) for call in latest]
        if not modes or modes.count(modes[-1]) > 1:
            raise RuntimeError(
                "`divergence()` needs exactly one call of the model before it, with gradients on. "
                "Give that call no labels, or its own loss takes the teacher's term, and evaluate "
                "under torch.no_grad()."
            )
        call, logits = latest[-1], member(latest[-1].output, "logits")
        if logits is None:
            return self._watched(self._squared_error(None, [call]))
        calls.check_classes(call.module, logits)
        self.recorder.student, counted = call.module, calls.counted_tokens(call, logits)
        if calls.is_decoder(call.module) and call.argument("attention_mask") is not None:
            counted = counted & F.pad(counted[:, 1:], (0, 1))  # the next token is real too
        targets = teacher.predict(self._teacher_for(call), call, logits)
        total = losses.divergence(logits, targets, counted, self._backend)
        return self._watched(self._mean(total, counted.sum().clamp(min=1)))

    def statistics(self) -> dict[str, float]:
        total, count = self._ranks.sum(self._latest.tolist())
        return {"sp24/divergence": total / (count or 1)}

    def save(self) -> dict[str, Any]:
        return {"teacher": tree_map_only(Tensor, Tensor.cpu, self._snapshot)}

    def load(self, saved: SavedRun) -> None:
        if not self._is_given:
            copy = partial(Tensor.to, device=self._device, copy=True)
            self._teacher, self._snapshot = None, tree_map_only(Tensor, copy, saved.teacher)

    def finish(self, remember: bool) -> None:
        self._undo.close()
        self.recorder.clear()
        self._snapshot, self._teacher = self.save()["teacher"] if remember else None, None

    def _has_teacher(self) -> bool:
        return self._is_given or self._snapshot is not None

    def _watched(self, loss: Tensor) -> Tensor:
        if not self.has_reached_backward:
            loss.register_hook(lambda _: setattr(self, "has_reached_backward", True))
        return loss

    def _mean(self, total: Tensor, divisor: Tensor) -> Tensor:
        total.register_hook(partial(self._report, divisor, total.detach()))
        return total / divisor

    def _report(self, divisor: Tensor, total: Tensor, *_: object) -> None:
        self._latest = torch.stack([total, divisor])

    def _teach(self, loss: Tensor, call: calls.Call) -> Tensor | None:
        """The loss with this call's term in its backward pass, or None if it uses no logits."""
        if call.scoring and weighting.edges_down_to(loss, call.scoring.node):
            self.recorder.student = call.module
            if self._has_teacher():
                model = self._teacher_for(call)
                call.scoring.node.term = fused.Term(model, call, self._backend, self._report)
            return loss
        found = []
        for logits in calls.candidates(call.output):
            readers = weighting.find_readers(loss, call, logits)
            if readers or (readers == [] and logits is member(call.output, "logits")):
                found.append((logits, readers))
        if len(found) > 1:
            raise ValueError(
                f"The loss has a cross-entropy of several outputs of {type(call.module).__name__}. "
                "Return a mapping in which the one that `distill` is to teach is named 'logits'."
            )
        return self._teach_logits(loss, call, *found[0]) if found else None

    def _teach_logits(
        self, loss: Tensor, call: calls.Call, logits: Tensor, readers: weighting.Readers
    ) -> Tensor:
        calls.check_classes(call.module, logits)
        if not readers:
            raise ValueError(
                "`distill` takes the tokens that count from the loss's cross-entropy over the "
                f"logits of {type(call.module).__name__}, and finds none. Use torch's "
                "`cross_entropy` or `log_softmax`, and compile the blocks but not the loss."
            )
        self.recorder.student = call.module
        if not self._has_teacher():
            return loss
        real = calls.real_tokens(call, logits)
        is_mean = call.kwargs.get("num_items_in_batch") is None
        targets = teacher.predict(self._teacher_for(call), call, logits)

        def teach(student: Tensor, weights: Tensor) -> Term:
            weights = weights.view(targets.shape[:-1])
            counted, factor = losses.weigh(labelled := weights != 0, real, is_mean)
            weights = weights * (factor * labelled.sum())
            total, term = losses.term(student, targets, counted, weights, self._backend)
            self._report(counted.sum(), total)
            return term

        if (node := weighting.fused_reader(readers, logits)) is not None:
            node.teach = teach  # so one kernel writes the sum of both gradients
            return loss
        student = logits.detach()

        def gradient(weights: Tensor) -> Tensor:
            return losses.gradient(student, teach(student, weights), self._backend)

        return weighting.add_gradient(loss, logits, readers, gradient)

    def _without_logits(self, loss: Tensor | None) -> list[calls.Call]:
        """The calls of a student that has no logits: the outermost module that the loss uses."""
        recorder = self.recorder
        if not self._imitates:
            used = [call for call in recorder.calls if features.is_used(loss, call.output)]
            has_logits = any(features.names_logits(call.output) for call in recorder.calls)
            if has_logits or not used or not features.used_places(loss, used[-1]):
                raise _unreadable(used or recorder.calls)
            recorder.student, self._imitates = used[-1].module, True
            if self._ranks.index == 0:
                print(f"{type(recorder.student).__name__} {_BY_SQUARED_ERROR}", flush=True)
        return [call for call in recorder.calls if call.module is recorder.student]

    def _squared_error(self, loss: Tensor | None, used: Sequence[calls.Call]) -> Tensor:
        """The relative squared error of each call's first output that the loss uses."""
        pairs = []
        for call in used:
            place = features.used_places(loss, call)[0]
            own, model = features.of(call.output)[place], self._teacher_for(call)
            if not self._teacher_repeats:
                teacher.check_repeats(model, call, own)
                self._teacher_repeats = True
            pairs.append(features.pair(call, place, teacher.answer(model, call, own)))
        return self._mean(*features.squared_error(pairs))

    def _teacher_for(self, call: calls.Call) -> nn.Module:
        if self._teacher is None:
            assert self._snapshot is not None
            self._teacher = teacher.frozen_copy(call.module, self._model, self._snapshot)
        return self._teacher


def _unreadable(heard: list[calls.Call]) -> ValueError:
    found = f"{type(heard[-1].module).__name__} gave none" if heard else "no call was heard"
    return ValueError(
        f"`distill` needs logits, or another output that the loss is computed from, and {found}. "
        "Call a module that returns one. Of the losses that make no logits, it knows only Liger's "
        "and that of TRL's SFTTrainer."
    )
