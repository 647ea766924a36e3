"""Showing a dense layer's inputs and output gradients to Python, from compiled graphs too."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.nn.routing import Groups

_BY_TOKEN: weakref.WeakValueDictionary[int, "Observer"] = weakref.WeakValueDictionary()
_TOKENS = itertools.count()

See = Callable[[Tensor, Tensor | None], None]
"""Takes a tensor and which of its tokens are real."""


class Observer:
    """A graph finds it by its token's value, which survives being saved for the backward pass."""

    def __init__(self, see_input: See, see_gradient: See) -> None:
        self.see_input, self.see_gradient = see_input, see_gradient
        self.real_tokens: Tensor | None = None
        """False for padding. Whoever knows of it sets this before the layer is called."""
        self.is_wanted = False
        """Eager calls skip the work until it is. A graph stays the same throughout."""
        self.token = torch.tensor([next(_TOKENS)], device="cpu")
        _BY_TOKEN[int(self.token)] = self

    def __call__(self, input: Tensor, output: Tensor) -> Tensor:
        """Gives the values of `output` back."""
        if not (torch.compiler.is_compiling() or self.is_wanted):
            return output
        if input.is_nested:
            self.see_input(torch.cat(input.detach().unbind()), None)
            return output
        return _Observed.apply(output, input.detach(), self.real_tokens, self.token)


class StackObserver(Observer):
    """In place of which tokens are real, it shows each row's expert, or -1 for padding."""

    def __call__(self, input: Tensor, output: Tensor, groups: Groups) -> Tensor:  # type: ignore[override]
        if not (torch.compiler.is_compiling() or self.is_wanted):
            return output
        is_real = real_among(self.real_tokens, groups.tokens, groups.batch_tokens)
        experts = groups.experts if is_real is None else groups.experts.where(is_real, -1)
        return _Observed.apply(output, input.detach(), experts, self.token)


def real_among(real_tokens: Tensor | None, chosen: Tensor, batch_tokens: int) -> Tensor | None:
    """Which of the `chosen` tokens are no padding."""
    if real_tokens is None or real_tokens.numel() != batch_tokens:
        return None
    return real_tokens.flatten().to(chosen.device)[chosen]


class _Observed(torch.autograd.Function):
    """Adds the operator's zero to each result, or a compiler would remove the operator."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, input: Tensor, real_tokens: Tensor | None, token: Tensor
    ) -> Tensor:
        ctx.token = token
        return output + _observe(input, real_tokens, token, False).to(output.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad + _observe(grad.detach(), None, ctx.token, True), None, None, None


@torch.library.custom_op(
    "lightning_sp24::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe(seen: Tensor, real_tokens: Tensor | None, token: Tensor, is_gradient: bool) -> Tensor:
    if (observer := _BY_TOKEN.get(int(token))) is not None:
        (observer.see_gradient if is_gradient else observer.see_input)(seen, real_tokens)
    return seen.new_zeros(())


_observe.register_fake(lambda seen, *_: seen.new_zeros(()))
