"""Registering operators, and deciding when a call may skip them."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_LIBRARY = torch.library.Library("lightning_sp24", "DEF")
_Body = TypeVar("_Body", bound=Callable[..., object])


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor holds real data and nothing is tracing or watching the operations."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN
        and not torch._C._len_torch_dispatch_stack()
    )


def _without_gradients(body: Callable[..., object]) -> Callable[..., object]:
    """Compiled graphs run with gradients off, and switching them off again takes microseconds."""
    switching = torch.no_grad()(body)
    return lambda *args: (switching if torch.is_grad_enabled() else body)(*args)


def operator(schema: str, fake: Callable[..., object]) -> Callable[[_Body], _Body]:
    """Register the decorated function as an operator's body on every device."""

    def register(body: _Body) -> _Body:
        name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, _without_gradients(body), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"lightning_sp24::{name}", fake, lib=_LIBRARY)
        return body

    return register
