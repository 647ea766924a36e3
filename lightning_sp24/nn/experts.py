"""Modules of stacked experts, of which one projection or both are sparse."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.activations import Activation
from lightning_sp24.core import portable
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.errors import warn
from lightning_sp24.nn import block, routing, saving
from lightning_sp24.nn.known_experts import KnownExperts, recognise
from lightning_sp24.nn.linear import SparseLayer, mixed_class
from lightning_sp24.nn.routing import Call, Groups
from lightning_sp24.ops.usage import FUSED
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, as_matrix, has_bias

_NOT_FUSIBLE = "the experts have biases, a norm, or a gate or activation that the kernels lack"


class GroupedExperts(nn.Module):
    """Mixed in ahead of the module's class: its forward pass on grouped GEMMs."""

    dense_class: ClassVar[type[nn.Module]]
    sp24_mixin: ClassVar[type["GroupedExperts"]]
    sp24_prefix: ClassVar[str]
    """What the name of the mixed class starts with."""
    sp24_known: KnownExperts | str
    """What is known of its code, or why that is unknown."""

    @classmethod
    def mix_into(cls: Any, parent: Any) -> None:
        parent.__class__ = mixed_class(parent.__class__, cls, cls.sp24_prefix)
        parent.sp24_known = recognise(parent)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state = self.__getstate__() | {"sp24_known": ""}  # its guards watch this very module
        return _blank_experts, (self.dense_class, self.sp24_mixin), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("sp24_fusible", None)  # which older pickles hold in its place
        self.sp24_known = recognise(self)

    def _doubt(self) -> str:
        """Why the module may no longer compute what our GEMMs do, if it has changed."""
        known = self.sp24_known
        if isinstance(known, str) or not known.guards.hold():
            if torch.compiler.is_compiling():
                return "it has changed since it was last called outside a compiled graph"
            known = self.sp24_known = recognise(self)
        return known if isinstance(known, str) else ""

    def _forward_grouped(self, backend: str, fuses: bool, /, *args: Any, **kwargs: Any) -> Tensor:
        if portable.is_needed():
            raise RuntimeError(
                "torch.func, torch.jit.trace and ONNX export cannot pass through 2:4 stacked "
                "experts. Call lightning_sp24.restore() on a copy of the model, and use that."
            )
        call = routing.read_call(self, True, *args, **kwargs)
        names = routing.first_projection(self), LAST_PROJECTION
        activation = self._fusible_activation() if fuses else None
        if activation is not None and (y := self._multiply(names, call, activation)) is not None:
            return y
        backend = backends.for_masks(backend, call.x.device, call.x.dtype)
        return routing.run(self, self._mlp, call, backend)

    def _fusible_activation(self) -> Activation | None:
        known = self.sp24_known
        if isinstance(known, str) or not known.activation_guards.hold():
            return None
        return known.activation

    def _mlp(self, rows: Tensor, groups: Groups) -> Tensor:
        inner = self._project(routing.first_projection(self), rows, groups)
        return self._project(LAST_PROJECTION, routing.gate(self, inner), groups)

    def _project(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        call = Call(rows.to(ops.autocast_dtype(rows)), None, groups.routing, groups.batch_tokens)
        y: Any = self._multiply([name], call, None)
        return routing.add_bias(y, getattr(self, f"{name}_bias"), groups) if has_bias(self) else y

    def _multiply(
        self, names: Sequence[str], call: Call, activation: Activation | None
    ) -> Tensor | None:
        """Multiply by one projection, or run the whole block. None if that cannot run as one."""
        raise NotImplementedError


class SparseExperts(GroupedExperts, saving.ConvertedModule):
    """Converted experts. While no GEMM is sparse or in FP8, the module's own forward runs."""

    sp24_prefix = "Sparse24"
    sp24_stacks: dict[str, LayerState]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states = list(self.sp24_stacks.values())
        is_observed = any(state.observer is not None for state in states)
        are_ours = (state.gemms != DENSE and not state.rests(self.training) for state in states)
        if not (is_observed or any(are_ours)):
            return super().forward(*args, **kwargs)
        if doubt := self._doubt():
            return self._forward_as_written(doubt, *args, **kwargs)
        return self._forward_grouped(states[0].config.backend, not is_observed, *args, **kwargs)

    def _forward_as_written(self, doubt: str, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own code, on masked stacks."""
        stacks: dict[str, Any] = {name: self._parameters[name] for name in self.sp24_stacks}
        if not torch.compiler.is_compiling():
            warn(f"These 2:4 experts run on dense kernels, as {doubt}. Undo that change.")
        try:
            for name, state in self.sp24_stacks.items():
                if state.gemms.masks_weight:
                    masked = portable.masked(state.gemms, as_matrix(stacks[name], state.transposed))
                    stored: Any = masked.t() if state.transposed else masked
                    self._parameters[name] = stored.reshape_as(stacks[name])
                if not torch.compiler.is_compiling():
                    state.usage.calls, state.usage.backend = state.usage.calls + 1, "reference"
            return super().forward(*args, **kwargs)
        finally:
            self._parameters.update(stacks)

    def _project(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        y, state = super()._project(name, rows, groups), self.sp24_stacks.get(name)
        return y if state is None or state.observer is None else state.observer(rows, y, groups)

    def _multiply(
        self, names: Sequence[str], call: Call, activation: Activation | None
    ) -> Tensor | None:
        states = [self.sp24_stacks.get(name) or self._dense_state() for name in names]
        parameters: list[Any] = [tensor for name in names for tensor in (getattr(self, name), None)]
        x, scores, sorting, _ = call
        is_eager = ops.all_eager(x, *parameters[::2])
        return block.call(states, x, parameters, is_eager, activation, sorting, scores)

    def _dense_state(self) -> LayerState:
        """A state for a stack that is not converted, beside one that is."""
        other = next(iter(self.sp24_stacks.values()))
        return LayerState(other.config, DENSE, other.transposed, other.usage)

    def extra_repr(self) -> str:
        lines = (f"{stack.attribute}: {stack.extra_repr()}" for stack in self.sparse_stacks())
        return "\n".join(filter(None, (super().extra_repr(), *lines)))

    def sparse_stacks(self) -> list["SparseStack"]:
        return [SparseStack(self, name) for name in self.sp24_stacks]

    def sp24_states(self) -> dict[str, LayerState]:
        return self.sp24_stacks

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for stack in self.sparse_stacks():
            self.sp24_stacks[stack.attribute] = stack.sp24.unpickled_in(stack)


class SparseStack(SparseLayer, Stack):
    """A converted stack. Its parent has our class for as long as one of its stacks has a state."""

    dense_class = Stack

    @property  # type: ignore[override]
    def sp24(self) -> LayerState:
        return self.parent.sp24_stacks[self.attribute]

    @sp24.setter
    def sp24(self, state: LayerState) -> None:
        if not isinstance(self.parent, SparseExperts):
            SparseExperts.mix_into(self.parent)
            self.parent.sp24_stacks = {}
        self.parent.sp24_stacks[self.attribute] = state
        state.usage.fusion = _NOT_FUSIBLE if self.parent._fusible_activation() is None else FUSED

    @sp24.deleter
    def sp24(self) -> None:
        del self.parent.sp24_stacks[self.attribute]
        # If FSDP has derived a class from ours, ours has to stay, with nothing to do.
        if not self.parent.sp24_stacks and "dense_class" in vars(type(self.parent)):
            del self.parent.sp24_stacks, self.parent.sp24_known
            self.parent.__class__ = self.parent.dense_class


def stack_of(parent: nn.Module, attribute: str) -> Stack:
    is_converted = attribute in vars(parent).get("sp24_stacks", ())
    return (SparseStack if is_converted else Stack)(parent, attribute)


def make_sparse_stack(stack: Any, config: LayerConfig) -> None:
    if isinstance(stack, SparseStack):
        stack.sp24.release(masked=False)
    stack.__class__ = SparseStack
    stack._start(config)


def _blank_experts(dense_class: type, mixin: Any = SparseExperts) -> Any:
    return object.__new__(mixed_class(dense_class, mixin, mixin.sp24_prefix))
