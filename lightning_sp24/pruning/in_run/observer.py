"""Showing a dense layer's inputs and output gradients to Python, from compiled graphs too.

Both are shown in the backward pass, so that an evaluation shows nothing.
"""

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

See = Callable[[Tensor, Tensor | None, Tensor | None], None]
"""Takes a call's input, its output's gradient if it can have one, and its marks. Those say which
tokens are real, or for a stack which expert each row is for, with -1 for padding."""


class Observer(Marks):
    """Watches one layer. A graph finds it by a token, a tensor that can be saved for backward."""

    def __init__(self, see: See) -> None:
        self.see = see
        self.is_frozen = self.is_wanted = False
        """Eager calls skip the work until it is wanted. A graph stays the same throughout."""
        self.token = torch.tensor([next(_TOKENS)], device="cpu")
        _BY_TOKEN[int(self.token)] = self

    def __call__(self, input: Tensor, output: Tensor, groups: Groups | None = None) -> Tensor:
        """Gives the values of `output` back. A stack of experts passes the `groups` of its rows."""
        if not (torch.compiler.is_compiling() or self.is_wanted):
            return output
        marks = self.real_tokens
        if input.is_nested:
            input, marks = torch.cat(input.unbind()), None
        elif groups is not None:
            is_routed = input.any(1)  # Llama 4 gives an expert zeros for the other tokens
            if (is_real := self.real_among(groups.tokens, groups.batch_tokens)) is not None:
                is_routed &= is_real
            marks = groups.experts.where(is_routed, -1)
        if output.requires_grad:
            # Where the layer itself saves no input, the model is free to overwrite it.
            saved = input.detach().to(output.dtype, copy=self.is_frozen)
            return _Observed.apply(output, saved, marks, self.token)
        if self.is_frozen:
            return output + _observe(input.detach(), None, marks, self.token).to(output.dtype)
        return output


class _Observed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, marks: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(input, marks, token)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, marks, token = ctx.saved_tensors
        return grad + _observe(input, grad.detach(), marks, token), None, None, None


@torch.library.custom_op(
    "lightning_sp24::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe(input: Tensor, grad: Tensor | None, marks: Tensor | None, token: Tensor) -> Tensor:
    """Gives a zero, which has to be used, or a compiler would remove the call."""
    if (observer := _BY_TOKEN.get(int(token))) is not None:
        observer.see(input, grad, marks)
    return input.new_zeros(())


_observe.register_fake(lambda input, *_: input.new_zeros(()))
