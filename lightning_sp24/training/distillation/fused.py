"""The teacher's term beside a loss that makes no logits, as TRL's and Liger's do.

The scores in the model's output pass through one autograd node, which also reads the hidden states
and the head. Its backward pass learns from their gradient how heavily the loss counts a token. It
then makes both models' logits, a few rows at a time, while a sharded head is still gathered.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24.internals import pytorch
from lightning_sp24.pruning.padding import member
from lightning_sp24.training.distillation.head import Head

CHUNK_TOKENS = 1024
_SCORES = ("loss", "log_probs")


class Term(NamedTuple):
    """What the node needs to teach. Without one, it only passes gradients on."""

    teacher: Head
    hidden: Tensor
    """The teacher's hidden states, [sequences, tokens, width]."""
    counted: Tensor
    """Which of those tokens count."""
    dtype: torch.dtype | None
    """What the heads compute in, if not in their own dtype."""
    factors: Sequence[Tensor]
    """For each of the `_SCORES`, the factor by which its gradient sums to one token's weight."""
    divergence: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """From both models' logits and the rows that count, their sum and its gradient."""
    report: Callable[[Tensor], None]
    """Takes the sum over all chunks."""


def is_fused(output: object) -> bool:
    """Whether it is an output of TRL's or Liger's, whose `loss` means what transformers' does."""
    is_known = type(output).__module__.startswith(("trl.", "liger_kernel."))
    return is_known and member(output, "logits") is None and member(output, "loss") is not None


def join(output: Any, hidden: Tensor, head: Head) -> Any:
    """Routes the output's scores through a new node, and gives that. Set its `term` to teach."""
    names = [name for name in _SCORES if member(output, name) is not None]
    scores = _Node.apply(head, len(names), *map(output.get, names), hidden, *head.weights)
    for name, score in zip(names, scores, strict=True):
        output[name] = score
    return scores[0].grad_fn


def labelled(labels: Tensor | None, shifted: Tensor | None) -> Tensor | None:
    """Which tokens have a label to predict."""
    if shifted is None and labels is not None:
        shifted = F.pad(labels[..., 1:], (0, 1), value=-100)
    return None if shifted is None else shifted != -100


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, scores: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[scores:])
        ctx.head, ctx.term = head, None
        return tuple(score.clone() for score in tensors[:scores])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        head, term, inputs = ctx.head, ctx.term, ctx.saved_tensors
        if not pytorch.keeps_graph():  # the user's loss may live on, and this node with it
            ctx.head = ctx.term = None
        if term is None:
            return None, None, *upstream, *(None for _ in inputs)
        pairs = zip(upstream, term.factors, strict=False)
        weight = sum((part.abs() * factor).sum() for part, factor in pairs if part is not None)
        needed = ctx.needs_input_grad[-len(inputs) :]
        return None, None, *upstream, *_gradients(term, head, inputs, needed, weight)


def _gradients(
    term: Term, head: Head, inputs: Sequence[Tensor], needed: Sequence[bool], weight: Tensor | int
) -> list[Tensor | None]:
    """The term's gradients for the student's hidden states, and then for its head's weights."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.detach().to(term.dtype if tensor.is_floating_point() else None)

    hidden, own, theirs = inputs[0], [*map(cast, inputs[1:])], [*map(cast, term.teacher.weights)]
    trained = {
        place: own[place - 1].requires_grad_() for place in range(1, len(inputs)) if needed[place]
    }
    sums, total = {0: torch.zeros_like(hidden)}, hidden.new_zeros((), dtype=torch.float32)
    for chunk in term.counted.nonzero().split(CHUNK_TOKENS):
        tokens = chunk.unbind(1)
        rows = hidden[tokens].requires_grad_()
        with torch.autocast(rows.device.type, term.dtype, enabled=term.dtype is not None):
            targets = term.teacher(term.hidden[tokens], theirs)
            with torch.enable_grad():
                logits = head(rows, own)
        divergence, gradient = term.divergence(logits, targets, term.counted[tokens])
        total += divergence
        sums[0][tokens], *parts = torch.autograd.grad(
            logits, [rows, *trained.values()], gradient.mul_(weight), allow_unused=True
        )
        for place, part in zip(trained, parts, strict=True):
            if part is not None:
                sums[place] = sums[place].add_(part) if place in sums else part.float()
    term.report(total)
    return [sums.get(place) for place in range(len(inputs))]
