"""Hearing about every optimizer step.

The trainers' own hooks fall on opposite sides of gradient clipping, and miss optimizers that the
user steps by hand. torch's global hooks see the same moment in all of them.
"""

import weakref
from collections.abc import Callable, Set
from itertools import chain
from operator import itemgetter
from typing import Any, Protocol

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class StepListener(Protocol):
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final: accumulated, reduced and clipped."""

    def after_update(self) -> None:
        """Some weights may have changed."""


_OWNED: weakref.WeakKeyDictionary[Optimizer, Set[int]] = weakref.WeakKeyDictionary()


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, chain.from_iterable(map(itemgetter("params"), optimizer.param_groups))))


def owned_by(optimizer: Optimizer, ids: set[int]) -> set[int]:
    """Those of the parameters' `ids` that it has held. Listing a model's takes a millisecond."""
    if ids <= _OWNED.get(optimizer, frozenset()):
        return ids
    _OWNED[optimizer] = owned = parameter_ids(optimizer)
    return ids & owned


class OptimizerHooks:
    """Holds its listener weakly, because a run that fails may never remove the hooks."""

    def __init__(self, listener: StepListener) -> None:
        self._listener = weakref.ref(listener)
        self._handles = (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call | None:
        listener = self._listener()
        if listener is None:
            return None
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            listener.before_update(optimizer)
            return None

        # Lightning runs the forward and backward passes inside the closure.
        def closure_then_listener() -> Any:
            loss = closure()
            listener.before_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_listener, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_listener}

    def _after_step(self, *_: object) -> None:
        if (listener := self._listener()) is not None:
            listener.after_update()
