"""One run's distillation: when there is a teacher, and how its term joins the user's loss."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import distributed
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing
from lightning_sp24.internals import sharding
from lightning_sp24.internals.pytorch import tree_map_only
from lightning_sp24.pruning.padding import member
from lightning_sp24.training.checkpoint.format import START_AFRESH, CheckpointError, SavedRun
from lightning_sp24.training.distillation import calls, losses, teacher, weighting
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.setup import Setup
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.store import WeightStore

# As in Adaptive Sparse Training (arXiv:2407.20584).
TEACHERS_WEIGHT, TEMPERATURE = 2 / 3, 2.0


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
        """The sum of the divergences, and their number, in the last pass that backward reached."""
        self.has_reached_backward = False
        """Whether backward has reached any loss that passed through here."""

    def begin_batch(self, batch: Batch) -> None:
        is_due = batch.position.phase.enabled or batch.ends_calibration
        if is_due and not self._has_teacher():
            distributed.reshard(self._wrapper)
            self._snapshot = teacher.take_snapshot(self._model, self._device)

    def end_batch(self, ends_step: bool) -> None:
        self.recorder.calls.clear()

    def mix(self, loss: Any) -> Any:
        """The same value as `loss`, with the gradient of its mixture with the teacher's term.

        It may be whatever a trainer's step returns: a tensor, or a mapping with a "loss".
        """
        if isinstance(loss, Mapping) and "loss" in loss:
            return {**loss, "loss": self.mix(loss["loss"])}
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            return loss
        recorder, used = self.recorder, list[calls.Call]()
        for call in reversed(recorder.calls):  # so the outermost module comes first
            for logits in calls.candidates(call.output):
                if recorder.student not in (None, call.module):
                    break
                readers = weighting.find_readers(loss, call, logits)
                if readers or (readers == [] and logits is member(call.output, "logits")):
                    loss = self._teach(loss, call, logits, readers)
                    used.append(call)
                    break
        if recorder.student is None:
            raise _without_logits(recorder.calls)
        # Another loss may yet come from the others. If none does, they were evaluations.
        others = (call for call in recorder.calls if all(call is not taught for taught in used))
        recorder.calls = [call for call in others if call.module is recorder.student]
        if used and self._has_teacher():
            loss = loss.detach() + (loss - loss.detach()) * (1 - TEACHERS_WEIGHT)
        return self._watched(loss) if used else loss

    def alone(self) -> Tensor:
        """The teacher's term as the whole loss of the model's last call."""
        if not self._has_teacher():
            raise RuntimeError(
                "distill=True has no teacher until the model is pruned, so a dense step needs a "
                "loss of your own. Pass the dense model as `distill`."
            )
        heard, self.recorder.calls = self.recorder.calls, []
        named = [call for call in heard if member(call.output, "logits") is not None]
        if heard and not named:
            raise _without_logits(heard)
        modes = [(call.module, call.is_training) for call in named]
        if not modes or modes.count(modes[-1]) > 1:
            raise RuntimeError(
                "`divergence()` needs exactly one call of the model before it, with gradients on. "
                "Give that call no labels, or its own loss takes the teacher's term, and evaluate "
                "under torch.no_grad()."
            )
        call, logits = named[-1], member(named[-1].output, "logits")
        calls.check_classes(call.module, logits)
        self.recorder.student = call.module
        if (counted := calls.real_tokens(call, logits)) is None:
            raise ValueError(
                "`divergence()` cannot tell which tokens are padding, as the attention mask does "
                f"not line up with logits of the shape {tuple(logits.shape)}. Give the model "
                "batches without padding, or labels and train on its loss."
            )
        if calls.is_decoder(call.module) and call.argument("attention_mask") is not None:
            counted = counted & F.pad(counted[:, 1:], (0, 1))  # the next token is real too
        total = losses.divergence(logits, self._predict(call, logits), counted, 1, self._backend)
        latest = torch.stack([total.detach(), counted.sum()])
        total.register_hook(lambda _: setattr(self, "_latest", latest))
        return self._watched(total / counted.sum().clamp(min=1))

    def statistics(self) -> dict[str, float]:
        total, count = self._ranks.sum(self._latest.tolist())
        return {"sp24/divergence": total / max(count, 1)}

    def save(self) -> dict[str, Any]:
        return {"teacher": tree_map_only(Tensor, Tensor.cpu, self._snapshot)}

    def load(self, saved: SavedRun) -> None:
        if not self._is_given:
            copy = partial(Tensor.to, device=self._device, copy=True)
            self._teacher, self._snapshot = None, tree_map_only(Tensor, copy, saved.teacher)

    def finish(self, remember: bool) -> None:
        self._undo.close()
        self.recorder.calls.clear()
        self._snapshot, self._teacher = self.save()["teacher"] if remember else None, None

    def _has_teacher(self) -> bool:
        return self._is_given or self._snapshot is not None

    def _watched(self, loss: Tensor) -> Tensor:
        if not self.has_reached_backward:
            loss.register_hook(lambda _: setattr(self, "has_reached_backward", True))
        return loss

    def _teach(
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
        both = logits.detach(), self._predict(call, logits)
        term = partial(self._gradient, both, real, is_mean)
        return weighting.add_gradient(loss, logits, readers, term)

    def _gradient(
        self,
        logits: tuple[Tensor, Tensor],
        real: Tensor | None,
        is_mean: bool,
        labelled: Tensor,
        weight: Tensor,
    ) -> Tensor:
        """The teacher's term's gradient, if the user's share gives its `labelled` rows `weight`."""
        counted = labelled if real is None else labelled & real
        total, gradient = losses.with_gradient(*logits, counted, TEMPERATURE, self._backend)
        self._latest = torch.stack([total, counted.sum()])
        per_token = weight / (counted if is_mean else labelled).sum().clamp(min=1)
        return gradient.mul_(per_token * TEMPERATURE * TEACHERS_WEIGHT / (1 - TEACHERS_WEIGHT))

    def _predict(self, call: calls.Call, students: Tensor) -> Tensor:
        if self._teacher is None:
            assert self._snapshot is not None
            self._teacher = teacher.frozen_copy(call.module, self._model, self._snapshot)
        return teacher.predict(self._teacher, call, students)


def _without_logits(heard: list[calls.Call]) -> ValueError:
    found = f"{type(heard[-1].module).__name__} gave none" if heard else "no call was heard"
    return ValueError(
        f"`distill` needs the logits of a language model or a classifier, and {found}. Call a "
        "module that returns them under the name 'logits', or as the tensor that goes into the "
        "cross-entropy. A fused loss, such as Liger's or that of TRL's SFTTrainer, gives none."
    )
