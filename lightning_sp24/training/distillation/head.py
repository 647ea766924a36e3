"""A language model's logits as a function of its hidden states, for a few tokens at a time."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning.isolation import bare_copy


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
