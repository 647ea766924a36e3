"""Hearing about every step of a model's optimizers.

The trainers' own hooks fall on opposite sides of gradient clipping, and miss optimizers that the
user steps by hand. torch's global hooks see the same moment in all of them.
"""

import weakref
from collections.abc import Callable, Set
from itertools import chain
from operator import itemgetter
from typing import Any, Protocol

from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class StepListener(Protocol):
    def expose(self) -> None:
        """An optimizer is about to use its parameters."""

    def cover(self, for_views_too: bool = False) -> None:
        """Other code is about to run."""

    def before_update(self, optimizer: Optimizer | None, owned: Set[int]) -> None:
        """The gradients of the `owned` parameters are final: accumulated, reduced and clipped.

        Without an `optimizer`, they are not until `add_masked_decay`.
        """

    def add_masked_decay(self, optimizer: Optimizer, owned: Set[int], scale: float = 1) -> None:
        """The gradients are still `scale` times too large."""

    def after_update(self) -> None:
        """Some weights may have changed."""


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, chain.from_iterable(map(itemgetter("params"), optimizer.param_groups))))


class OptimizerHooks:
    """Holds its listener weakly, because a run that fails may never remove the hooks."""

    def __init__(self, listener: StepListener, model: nn.Module) -> None:
        self._listener, self._model = weakref.ref(listener), model
        self._handles: list[Any] = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self.known: weakref.WeakKeyDictionary[Optimizer, tuple[list[int], Set[int]]]
        self.known = weakref.WeakKeyDictionary()
        """The sizes of each optimizer's groups, and which of the model's parameters they hold."""
        self._outermost: Optimizer | None = None
        self.on_step: Callable[[Optimizer], None] | None = None
        """Is told of each finished step, after the listener."""

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def forget_failed_step(self) -> None:
        self._outermost = None

    def _owned(self, optimizer: Optimizer) -> Set[int]:
        """Listing a model's parameters takes a millisecond, so it is not done at every step."""
        sizes = list(map(len, map(itemgetter("params"), optimizer.param_groups)))
        if (entry := self.known.get(optimizer)) is None or entry[0] != sizes:
            owned = parameter_ids(optimizer)
            is_ours = not owned.isdisjoint(map(id, self._model.parameters()))
            entry = self.known[optimizer] = sizes, owned if is_ours else frozenset()
        return entry[1]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call | None:
        listener = self._listener()
        if listener is None or not (owned := self._owned(optimizer)):
            return None
        if self._outermost is None:
            self._outermost = optimizer
        listener.expose()
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            listener.before_update(optimizer, owned)
            return None

        # Lightning runs the forward and backward passes inside the closure.
        def closure_then_listener() -> Any:
            listener.cover()
            loss = closure()
            if self._outermost is None:  # a batch has begun in the closure
                self._outermost = optimizer
            listener.expose()
            listener.before_update(optimizer, owned)
            return loss

        if len(args) > 1:
            return (args[0], closure_then_listener, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_listener}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if (listener := self._listener()) is not None and self._owned(optimizer):
            listener.after_update()
            if optimizer is self._outermost:  # one that wraps another still has work to do
                self._outermost = None
                listener.cover(for_views_too=True)
                if self.on_step:
                    self.on_step(optimizer)
