"""Showing a dense layer's inputs and output gradients to Python, from compiled graphs too."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.nn.routing import Groups
from lightning_sp24.pruning.padding import Marks

_BY_TOKEN: weakref.WeakValueDictionary[int, "Observer"] = weakref.WeakValueDictionary()
_TOKENS = itertools.count()

See = Callable[[Tensor, Tensor | None, bool], None]
"""Takes a tensor, its marks, and whether it is a gradient. The marks say which tokens are real, or
for a stack which expert each row is for, with -1 for padding."""


class Observer(Marks):
    """A graph finds it by its token's value, which survives being saved for the backward pass."""

    def __init__(self, see: See) -> None:
        self.see = see
        self.is_wanted = False
        """Eager calls skip the work until this is set. A graph stays the same throughout."""
        self.token = torch.tensor([next(_TOKENS)], device="cpu")
        _BY_TOKEN[int(self.token)] = self

    def __call__(self, input: Tensor, output: Tensor, groups: Groups | None = None) -> Tensor:
        """Gives the values of `output` back. A stack of experts passes the `groups` of its rows."""
        if not (torch.compiler.is_compiling() or self.is_wanted):
            return output
        if input.is_nested:
            self.see(torch.cat(input.detach().unbind()), None, False)
            return output
        if groups is None:
            return _Observed.apply(output, input.detach(), self.real_tokens, None, self.token)
        is_routed = input.any(1)  # Llama 4 gives an expert zeros for the other tokens
        if (is_real := self.real_among(groups.tokens, groups.batch_tokens)) is not None:
            is_routed &= is_real
        experts = groups.experts.where(is_routed, -1)
        return _Observed.apply(output, input.detach(), None, experts, self.token)


class _Observed(torch.autograd.Function):
    """Adds the operator's zero to each result, or a compiler would remove the operator."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, input: Tensor, real: Tensor, experts: Tensor | None, token: Tensor
    ) -> Tensor:
        ctx.experts, ctx.token = experts, token
        marks = real if experts is None else experts
        return output + _observe(input, marks, token, False).to(output.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad + _observe(grad.detach(), ctx.experts, ctx.token, True), None, None, None, None


@torch.library.custom_op(
    "lightning_sp24::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe(seen: Tensor, real_tokens: Tensor | None, token: Tensor, is_gradient: bool) -> Tensor:
    if (observer := _BY_TOKEN.get(int(token))) is not None:
        observer.see(seen, real_tokens, is_gradient)
    return seen.new_zeros(())


_observe.register_fake(lambda seen, *_: seen.new_zeros(()))
