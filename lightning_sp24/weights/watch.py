"""Hearing when other code is about to use a parameter's values.

A watched parameter is the same object with another class. Questions about its shape, dtype or
gradient cost a Python call, and tell nobody.
"""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import repeat
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from lightning_sp24.ops.registry import count_as_plain

unwatched = torch._C.DisableTorchFunctionSubclass
"""A context for our own uses."""

_ATTRIBUTES = (
    "_backward_hooks _post_accumulate_grad_hooks _version device dtype grad_fn is_cpu is_cuda "
    "is_leaf is_meta is_nested is_sparse layout ndim requires_grad shape"
)
_METHODS = (
    "__len__ dim element_size get_device is_complex is_contiguous is_floating_point is_inference "
    "nelement numel register_hook register_post_accumulate_grad_hook requires_grad_ size stride"
)
_BLIND_TO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    *(torch.autograd.backward, torch.autograd.grad, torch.empty_like, torch.zeros_like),
}
_NEW_PARAMETER = nn.Parameter.__new__.__code__
_GRAD: Any = Tensor.grad


class Watcher(Protocol):
    def conceal(self, for_graph: bool) -> None:
        """With `for_graph`, a backward pass may use the values again."""


_WATCHERS: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()


@count_as_plain
class WatchedParameter(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # which is how a parameter copies itself

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and function not in _BLIND_TO_VALUES:
            _announce(function, (args, kwargs))
            if function is Tensor.detach and sys._getframe(1).f_code is _NEW_PARAMETER:
                return Tensor._make_subclass(cls, args[0].data)  # which insists on this class
        with unwatched():
            return function(*args, **kwargs or {})

    # Every step asks for it several times, and this way is five times as fast.
    @property
    def grad(self) -> Tensor | None:
        with unwatched():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with unwatched():
            _GRAD.__set__(self, value)


PARAMETERS = nn.Parameter, WatchedParameter


def _announce(function: Any, arguments: Any) -> None:
    if getattr(function, "namespace", None) != "lightning_sp24":  # which apply the mask themselves
        # Attributes such as `.data` and `.T` all arrive as `__get__`.
        name = getattr(getattr(function, "__self__", function), "__name__", None)
        for_graph = torch.is_grad_enabled() and name not in ("data", "detach")
        for it in tree_leaves(arguments):
            if type(it) is WatchedParameter and (watcher := _WATCHERS.get(id(it))):
                watcher.conceal(for_graph)


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Leaves whatever modes the code that has touched a weight runs under."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def assign(parameter: Tensor, watcher: Watcher) -> None:
    _WATCHERS[id(parameter)] = watcher


def set_watched(parameters: Iterable[Tensor], watched: bool) -> None:
    cls = WatchedParameter if watched else nn.Parameter
    deque(map(setattr, parameters, repeat("__class__"), repeat(cls)), 0)


def have_views(parameters: Iterable[Tensor]) -> Iterator[bool]:
    """Whether another tensor reads each one's memory, which no watch would hear of."""
    storages = list(map(Tensor.untyped_storage, parameters))
    counts = map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), storages))
    return map((2).__lt__, counts)  # the parameter, and the storage's Python object
