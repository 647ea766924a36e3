"""The teacher's term beside a loss that makes no logits, as TRL's and Liger's do.

The gradient of the model's scores tells how heavily the loss counts a token. Backward then makes
both models' logits, a few rows at a time, while a sharded head is still gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.pruning.padding import member
from lightning_sp24.training.distillation import calls, losses, teacher
from lightning_sp24.training.distillation.head import Head

CHUNK_TOKENS = 1024
_FOR_FUSED_LOSSES = ("labels", "shift_labels", "fused_lm_head", "skip_logits")


class Term:
    """The term of one call with a fused loss. `report` takes its number of tokens and its sum."""

    def __init__(
        self, model: nn.Module, call: calls.Call, backend: str, report: Callable[..., None]
    ) -> None:
        """Runs the backbone of the teacher, `model`."""
        assert call.scoring is not None
        inner, hidden, node = call.scoring
        self._backend, self._report = backend, report
        self._own, self._dtype = node.head, teacher.compute_dtype(call, hidden)
        self._theirs, self._hidden = _hidden_states(model, call, hidden)
        labels, items = inner.argument("shift_labels"), inner.argument("num_items_in_batch")
        if labels is None and (unshifted := inner.argument("labels")) is not None:
            labels = F.pad(unshifted[..., 1:], (0, 1), value=-100)
        is_whole = all(map(Tensor.numel, (*self._theirs.weights, *self._own.weights)))
        if labels is None or labels.shape != hidden.shape[:-1] or not is_whole:
            raise ValueError(
                "Beside a fused loss, `distill` needs a label for each hidden state, and heads "
                "that ZeRO 3 has not split. Use FSDP2, or the model's own loss."
            )
        labelled, real = labels.to(hidden.device) != -100, calls.real_tokens(inner, hidden)
        self._counted, factor = losses.weigh(labelled, real, items is None)
        # For each score, the factor by which its gradient sums to one token's weight.
        self._factors = [factor if items is None else factor * labelled.sum() / items]
        if (has_label := member(call.output, "label_mask")) is not None:
            self._factors.append(factor * has_label)  # the other `log_probs` are constant zeros

    def gradients(
        self, upstream: Sequence[Tensor | None], inputs: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """From the scores' gradients, those of the student's hidden states and then its head."""
        pairs = zip(upstream, self._factors, strict=False)
        shares = ((part.abs() * factor).sum() for part, factor in pairs if part is not None)
        weight = sum(shares, inputs[0].new_zeros((), dtype=torch.float32))
        hidden, own = inputs[0], [*map(self._cast, inputs[1:])]
        theirs = [*map(self._cast, self._theirs.weights)]
        trained = {
            place: own[place - 1].requires_grad_()
            for place in range(1, len(inputs))
            if needed[place]
        }
        sums, total = {0: torch.zeros_like(hidden)}, hidden.new_zeros((), dtype=torch.float32)
        for chunk in self._counted.nonzero().split(CHUNK_TOKENS):
            tokens = chunk.unbind(1)
            rows = hidden[tokens].requires_grad_()
            with torch.autocast(rows.device.type, self._dtype, enabled=self._dtype is not None):
                targets = self._theirs(self._hidden[tokens], theirs)
                with torch.enable_grad():
                    logits = self._own(rows, own)
            counted = self._counted[tokens]
            divergence, term = losses.term(logits, targets, counted, weight, self._backend)
            total += divergence
            gradient = losses.gradient(logits, term, self._backend)
            sums[0][tokens], *parts = torch.autograd.grad(
                logits, [rows, *trained.values()], gradient, allow_unused=True
            )
            for place, part in zip(trained, parts, strict=True):
                if part is not None:
                    sums[place] = sums[place].add_(part) if place in sums else part.float()
        self._report(self._counted.sum(), total)
        return [sums.get(place) for place in range(len(inputs))]

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._dtype if tensor.is_floating_point() else None)


def _hidden_states(model: nn.Module, call: calls.Call, students: Tensor) -> tuple[Head, Tensor]:
    """The teacher's head, and its input for the call that gave the `students` hidden states."""
    kwargs = {name: value for name, value in call.kwargs.items() if name not in _FOR_FUSED_LOSSES}
    decoder: Any = next(filter(calls.has_head, model.modules()), None)
    found: list[Any] = []
    if decoder is not None:
        with decoder.base_model.register_forward_hook(lambda *ended: found.append(ended[-1])):
            teacher.answer(model, call._replace(kwargs=kwargs | {"logits_to_keep": 1}), students)
    if len(found) != 1 or found[0][0].shape[:-1] != students.shape[:-1]:
        raise ValueError(
            "Beside a fused loss, the teacher has to be a causal language model of transformers "
            "with a hidden state for each of the student's. Use another, or the model's own loss."
        )
    return Head(decoder, found[0]), found[0][0]
