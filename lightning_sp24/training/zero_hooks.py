"""Hearing about DeepSpeed ZeRO's steps and saves, none of which has a hook."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_sp24.distributed import zero
from lightning_sp24.training.optimizer_hooks import OptimizerHooks, StepListener, parameter_ids
from lightning_sp24.weights.state import WeightState

# The first writes the masters that zero_to_fp32 reads. The second bypasses `state_dict()`.
_SAVES = "save_checkpoint", "_zero3_consolidated_16bit_state_dict"


class ZeroHooks(OptimizerHooks):
    """ZeRO's step runs the inner optimizer on one flat partition after another."""

    def __init__(
        self,
        listener: StepListener,
        model: nn.Module,
        engine: Any,
        weights: Iterable[WeightState],
    ) -> None:
        super().__init__(listener, model)
        self._zero, self._optimized = engine.optimizer, zero.optimized_ids(engine)
        self._weights = [it for it in weights if isinstance(it.store, zero.ZeroStore)]
        self._by_master: dict[int, set[int]] = defaultdict(set)
        for store in (it.store for it in self._weights):
            assert isinstance(store, zero.ZeroStore)
            self._by_master[id(store.master)].add(id(store.parameter))

        inner = self._zero.optimizer, getattr(self._zero, "backup_optimizer", None)
        self._handles += (it.register_step_pre_hook(self._before_partition) for it in inner if it)
        self._handles += (_StandIn(engine, name, self._masked) for name in _SAVES)
        self._handles.append(_StandIn(self._zero, "step", self._stepping))

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """A step that overflows counts too."""
        if (listener := self._listener()) is not None:
            listener.expose()
            listener.before_update(None, self._optimized)
        yield
        if listener is not None:
            listener.after_update()
            listener.cover(for_views_too=True)
            if self.on_step:
                self.on_step(self._zero)

    def _before_partition(self, optimizer: Optimizer, _: object, kwargs: dict[str, Any]) -> None:
        if (listener := self._listener()) is not None:
            owned = set[int]().union(*(self._by_master[it] for it in parameter_ids(optimizer)))
            # CPUAdam may be told to unscale and clip as it goes.
            listener.add_masked_decay(optimizer, owned, 1 / (kwargs.get("grad_scale") or 1))

    @contextlib.contextmanager
    def _masked(self) -> Iterator[None]:
        """The hidden values of this rank's partitions wait in CPU memory."""
        is_stage_3 = zero.is_stage_3(self._zero)
        if is_stage_3:
            self._zero.checkpoint_event_prologue()
        parts = [
            (it, part)
            for it in self._weights
            if it.is_masked and it.mask() is not None
            for part in (it.store.local(), *(it.store.copies() if is_stage_3 else ()))
        ]
        unmasked = [part.to("cpu", copy=True) for _, part in parts]
        try:
            for weight, part in parts:
                weight.zero_part_(part)
            yield
        finally:
            with torch.no_grad():
                for (_, part), values in zip(parts, unmasked, strict=True):
                    part.copy_(values)
            if is_stage_3:  # whose small weights stay gathered, and would stay masked
                self._zero.checkpoint_event_prologue()
                self._zero.checkpoint_event_epilogue()


class _StandIn:
    """Runs an object's method in a context, until it is removed."""

    def __init__(
        self,
        owner: object,
        name: str,
        context: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._owner, self._name, self._earlier = owner, name, vars(owner).get(name)
        self._context: Callable[[], contextlib.AbstractContextManager[None]] = context
        self._method = getattr(owner, name)
        functools.update_wrapper(self, self._method, updated=())
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context():
            return self._method(*args, **kwargs)

    def remove(self) -> None:
        self._context = contextlib.nullcontext  # for whoever has wrapped it since
        attributes = vars(self._owner)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._earlier is not None:
                attributes[self._name] = self._earlier
