"""Hearing when a hand-written loop calls its model, before any of the model's hooks run."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_sp24.internals.deepspeed import is_engine
from lightning_sp24.internals.pytorch import (
    COMPILED_CALL,
    COMPILED_MODULE,
    FABRIC_MODULE,
    is_jit_tracing,
)
from lightning_sp24.ops import is_in_backward


class ModelCall:
    """Takes the place of a module's call, as `Module.compile` does. Unlike a hook it is not copied,
    and stays outside that graph. It is not heard inside a compiled function.
    """

    def __init__(
        self, module: nn.Module, before: Callable[[], None], after: Callable[[Any], None]
    ) -> None:
        self._module, self._before, self._after = module, before, after
        self._compiled = vars(module).get(COMPILED_CALL)
        self._listens = True
        vars(module)[COMPILED_CALL] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._compiled or self._module._call_impl
        is_traced = torch.compiler.is_compiling() or is_jit_tracing()
        if is_traced or not self._listens or is_in_backward():
            return call(*args, **kwargs)
        self._before()
        output = None
        try:
            return (output := call(*args, **kwargs))
        finally:
            self._after(output)

    def remove(self) -> None:
        self._listens = False
        if vars(self._module).get(COMPILED_CALL) is self:
            vars(self._module)[COMPILED_CALL] = self._compiled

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
    for name in (*names, FABRIC_MODULE, COMPILED_MODULE):
        if (inner := model._modules.get(name, vars(model).get(name))) is not None:
            return unwrapped(inner)
    return model
