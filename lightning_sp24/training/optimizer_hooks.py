"""Hearing about every step of a model's optimizers.

The trainers' own hooks fall on opposite sides of gradient clipping, and miss optimizers that the
user steps by hand. torch's global hooks see the same moment in all of them.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any

from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lightning_sp24.distributed import zero
from lightning_sp24.internals import deepspeed
from lightning_sp24.patches import Patch
from lightning_sp24.training.masking import Masking
from lightning_sp24.training.support import parameter_ids
from lightning_sp24.weights.state import WeightState

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerHooks:
    """Merges the pruned values in for each step. A run that fails may never remove the hooks, so
    they hold it weakly.
    """

    has_updated = False

    def __init__(self, masking: Masking) -> None:
        self._masking = weakref.ref(masking)
        self._handles: list[Any] = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self.known = weakref.WeakKeyDictionary[Optimizer, tuple[list[int], Set[int]]]()
        """The sizes of each optimizer's groups, and which of the model's parameters they hold."""
        self._outermost: Optimizer | None = None
        self.on_step: Callable[[Optimizer], None] | None = None
        """Is told of each finished step, after the run."""

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def watch_modes(self, masking: Masking, optimizers: Iterable[Optimizer]) -> None:
        """A schedule-free optimizer also moves the whole weights as it changes its mode."""

        def switch(optimizer: Optimizer, mode: bool, method: Callable[[], object]) -> None:
            if optimizer.param_groups[0]["train_mode"] != mode:
                masking.merge()
            method()
            masking.split()

        for optimizer in optimizers:
            inner = getattr(optimizer, "optimizer", optimizer)  # inside a trainer's wrapper
            if "train_mode" in inner.param_groups[0]:
                for name, mode in (("train", True), ("eval", False)):
                    self._handles.append(Patch(inner, name, partial(switch, inner, mode)))

    def forget_failed_step(self) -> None:
        self._outermost = None

    def _stepped(self, model: nn.Module, optimizer: Optimizer) -> Set[int]:
        """The ids of its parameters, if it trains the model. Listing those takes a millisecond."""
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if (entry := self.known.get(optimizer)) is None or entry[0] != sizes:
            stepped = parameter_ids(optimizer)
            is_ours = not stepped.isdisjoint(map(id, model.parameters()))
            entry = self.known[optimizer] = sizes, stepped if is_ours else frozenset()
        return entry[1]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call | None:
        masking = self._masking()
        if masking is None or not (stepped := self._stepped(masking.setup.model, optimizer)):
            return None

        def before_update() -> None:
            self._outermost = self._outermost or optimizer
            masking.before_update(stepped)
            masking.add_masked_decay(optimizer, stepped)

        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return before_update()  # type: ignore[func-returns-value]
        self._outermost = self._outermost or optimizer
        # torch's own optimizers call the closure first. Another may use the weights before it.
        if not type(optimizer).step.__module__.startswith("torch.optim."):
            masking.merge(stepped)

        # Lightning runs the forward and backward passes inside the closure.
        def closure_on_masked_weights() -> Any:
            masking.split()
            loss = closure()
            before_update()
            return loss

        if len(args) > 1:
            return (args[0], closure_on_masked_weights, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_on_masked_weights}

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # One that wraps another still has work to do when that has stepped.
        if (masking := self._masking()) is not None and optimizer is self._outermost:
            self._outermost = None
            self._end_step(masking, optimizer)

    def _end_step(self, masking: Masking, optimizer: Optimizer) -> None:
        masking.split()
        self.has_updated = True
        if self.on_step:
            self.on_step(optimizer)


class ZeroHooks(OptimizerHooks):
    """ZeRO's step has no hook, and runs the inner optimizer on one flat partition after another."""

    def __init__(self, masking: Masking, engine: Any, weights: Mapping[str, WeightState]) -> None:
        super().__init__(masking)
        self._zero, self._optimized = engine.optimizer, deepspeed.optimized_ids(engine)
        self._by_master: dict[int, set[int]] = defaultdict(set)
        for store in (weight.store for weight in weights.values()):
            if isinstance(store, zero.ZeroStore):
                self._by_master[id(store.master)].add(id(store.parameter))
        for inner in filter(None, deepspeed.inner_optimizers(engine)):
            self._handles.append(inner.register_step_pre_hook(self._before_partition))
        self._handles.append(Patch(self._zero, "step", self._step))

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps ZeRO's step. One that overflows counts too."""
        if (masking := self._masking()) is None:
            return step(*args, **kwargs)
        masking.before_update(self._optimized)
        result = step(*args, **kwargs)
        self._end_step(masking, self._zero)
        return result

    def _before_partition(self, optimizer: Optimizer, _: object, kwargs: dict[str, Any]) -> None:
        if (masking := self._masking()) is not None:
            stepped = set[int]().union(*(self._by_master[key] for key in parameter_ids(optimizer)))
            # CPUAdam may be told to unscale and clip as it goes.
            masking.add_masked_decay(optimizer, stepped, 1 / (kwargs.get("grad_scale") or 1))
