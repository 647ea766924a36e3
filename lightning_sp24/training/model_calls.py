"""Hearing when a hand-written loop calls its model, before any of the model's hooks run."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_sp24.distributed.zero import is_engine
from lightning_sp24.ops import is_in_backward

# Where `Module.compile` puts its own call. Unlike a hook it is not copied, and is outside a graph.
_SLOT = "_compiled_call_impl"


class ModelCall:
    """Takes the place of a module's call. It is not heard inside a compiled function."""

    def __init__(
        self, module: nn.Module, before: Callable[[], None], after: Callable[[Any], None]
    ) -> None:
        self._module, self._before, self._after = module, before, after
        self._compiled = vars(module).get(_SLOT)
        self._listens = True
        vars(module)[_SLOT] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._compiled or self._module._call_impl
        if torch.compiler.is_compiling() or not self._listens or is_in_backward():
            return call(*args, **kwargs)
        self._before()
        self._after(output := call(*args, **kwargs))
        return output

    def remove(self) -> None:
        self._listens = False
        if vars(self._module).get(_SLOT) is self:
            vars(self._module)[_SLOT] = self._compiled

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for the wrappers that do copy it


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or the networks in one that only holds them."""
    if type(model).forward is not nn.Module.forward or "forward" in vars(model):
        yield model
    else:
        for child in model.children():
            yield from entry_points(child)


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, from which the names of layers start."""
    names = ["module"] if is_engine(model) or isinstance(model, DistributedDataParallel) else []
    for name in (*names, "_original_module", "_orig_mod"):  # Fabric's, and torch.compile's
        if (inner := model._modules.get(name, vars(model).get(name))) is not None:
            return unwrapped(inner)
    return model
