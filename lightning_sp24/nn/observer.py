"""Showing a dense layer's inputs to Python code, from inside compiled graphs too."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

_BY_TOKEN: weakref.WeakValueDictionary[int, "Observer"] = weakref.WeakValueDictionary()


class Observer:
    """Calls `see(input, real_tokens)`. A graph finds it by a token, as it does a `Usage`."""

    def __init__(self, see: Callable[[Tensor, Tensor | None], None], device: torch.device) -> None:
        self.see = see
        self.real_tokens: Tensor | None = None
        """False for padding. Whoever knows of it sets this before the layer is called."""
        self.token = torch.zeros(1, dtype=torch.uint8, device=device)
        _BY_TOKEN[id(self.token)] = self

    def __call__(self, input: Tensor, output: Tensor) -> Tensor:
        """Gives `output` back."""
        if not torch.compiler.is_compiling():
            self.see(input.detach(), self.real_tokens)
            return output
        # The compiler would remove an operator whose result is not used.
        return output + _observe(input.detach(), self.real_tokens, self.token).to(output.dtype)


@torch.library.custom_op(
    "lightning_sp24::observe", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _observe(input: Tensor, real_tokens: Tensor | None, token: Tensor) -> Tensor:
    observer = _BY_TOKEN.get(id(token))
    if observer is not None and observer.token is token:
        observer.see(input, real_tokens)
    return input.new_zeros(())


_observe.register_fake(lambda input, real_tokens, token: input.new_zeros(()))
