"""A language model's logits as a function of its hidden states, where a fused loss makes none."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.override import Override
from lightning_sp24.internals import pytorch
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning.isolation import bare_copy
from lightning_sp24.pruning.padding import member


class Head:
    """All that a transformers decoder computes after its backbone.

    It runs the model's own `forward` on a copy whose backbone answers with the given hidden states.
    So whatever scales, caps or trims the logits needs no code here.
    """

    def __init__(self, decoder: Any, backbone_output: Any) -> None:
        self._backbone = _Backbone(type(backbone_output))
        self._copy = bare_copy(decoder, {decoder.base_model: self._backbone})
        self._slots: list[tuple[nn.Module, str]] = []
        self.weights: list[Tensor] = []
        """The head's parameters and buffers, whole. Gradients flow from them to the model's own."""
        for path, part in self._copy.named_modules():
            original = decoder.get_submodule(path)
            if override := Override.of(part):  # which would call the original
                override.drop_from(vars(part))
            for name in (
                () if part is self._backbone else (*original._parameters, *original._buffers)
            ):
                vars(part)[name] = None
                if (tensor := getattr(original, name)) is not None:
                    self._slots.append((part, name))
                    self.weights.append(_whole(tensor))

    def __call__(self, hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The logits, [tokens, classes], of hidden states, [tokens, width]."""
        for (part, name), weight in zip(self._slots, weights, strict=True):
            vars(part)[name] = weight
        self._backbone.hidden = hidden[None]
        return type(self._copy).forward(self._copy, inputs_embeds=hidden[None])[0][0]


def is_fused(output: object) -> bool:
    """Whether it is an output of TRL's or Liger's, whose `loss` means what transformers' does."""
    is_known = type(output).__module__.startswith(("trl.", "liger_kernel."))
    return is_known and member(output, "logits") is None and member(output, "loss") is not None


def join(output: Any, hidden: Tensor, head: Head) -> Any:
    """Routes the output's scores through a node that also reads the hidden states and the head.

    It gives that node, which only passes gradients on until its `term` is set to a `fused.Term`.
    """
    names = [name for name in ("loss", "log_probs") if member(output, name) is not None]
    scores = _Node.apply(head, len(names), *map(output.get, names), hidden, *head.weights)
    for name, score in zip(names, scores, strict=True):
        output[name] = score
    return scores[0].grad_fn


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
        term, inputs = ctx.term, ctx.saved_tensors
        if not pytorch.keeps_graph():  # the user's loss may live on, and this node with it
            ctx.head = ctx.term = None
        needed = ctx.needs_input_grad[-len(inputs) :]
        added = term.gradients(upstream, inputs, needed) if term else [None] * len(inputs)
        return None, None, *upstream, *added


class _Backbone(nn.Module):
    hidden: Tensor

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    @property
    def decoder(self) -> Self:
        """OPT and its like call this part of their backbone."""
        return self

    def forward(self, *_: object, **__: object) -> object:
        return self._output_type(last_hidden_state=self.hidden)


def _whole(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    averaged = torch.distributed.tensor.Partial("avg")  # each rank has its own batch's gradient
    return tensor.full_tensor(grad_placements=[averaged] * tensor.device_mesh.ndim)
