"""Modules of stacked experts, of which one projection or both are sparse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.backends.grouped import Routing
from lightning_sp24.core import experts, portable
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.grouped import EagerExperts, TracedExperts
from lightning_sp24.nn import routing
from lightning_sp24.nn.known_experts import KnownExperts, recognise
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.routing import Groups
from lightning_sp24.nn.state_dict import is_masking_state_dict
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.ops.usage import FUSED
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, has_bias
from lightning_sp24.weights.watch import unwatched

_NOT_FUSIBLE = "the experts have biases, a norm, or a gate or activation that the kernels lack"


class GroupedExperts(nn.Module):
    """Mixed in ahead of the module's class: its forward pass on grouped GEMMs."""

    dense_class: ClassVar[type[nn.Module]]
    sp24_mixin: ClassVar[type["GroupedExperts"]]
    sp24_prefix: ClassVar[str]
    """Of the mixed class's name."""
    sp24_fusible: KnownExperts | None = None
    """While its guards hold, the whole block is one autograd node."""

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state = self.__getstate__() | {"sp24_fusible": None}  # its guards watch this very module
        # pickle cannot find a generated class by name.
        return _blank_experts, (self.dense_class, self.sp24_mixin), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.sp24_fusible = fusible(self)

    def _forward_grouped(self, backend: str, fuses: bool, /, *args: Any, **kwargs: Any) -> Tensor:
        if portable.is_needed():
            raise RuntimeError(
                "torch.func, torch.jit.trace and ONNX export cannot pass through 2:4 stacked "
                "experts. Call lightning_sp24.restore() on a copy of the model, and use that."
            )
        x, scores, sorting, _ = call = routing.read_call(self, True, *args, **kwargs)
        names = routing.first_projection(self), LAST_PROJECTION
        if (
            fuses
            and self._can_fuse()
            and (y := self._multiply(names, x, scores, sorting)) is not None
        ):
            return y
        return routing.run(self, self._mlp, call, backends.for_masks(backend, x.device, x.dtype))

    def _can_fuse(self) -> bool:
        known = self.sp24_fusible
        return known is not None and known.guards.hold() and known.activation_guards.hold()

    def _mlp(self, rows: Tensor, groups: Groups) -> Tensor:
        inner = self._project(routing.first_projection(self), rows, groups)
        return self._project(LAST_PROJECTION, routing.gate(self, inner), groups)

    def _project(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        y: Any = self._multiply([name], rows.to(ops.autocast_dtype(rows)), None, groups.routing)
        return routing.add_bias(y, getattr(self, f"{name}_bias"), groups) if has_bias(self) else y

    def _multiply(
        self, names: Sequence[str], x: Tensor, scores: Tensor | None, sorting: Routing
    ) -> Tensor | None:
        """By one projection, or through the whole block. None if that cannot run as one."""
        raise NotImplementedError

    def _plan(
        self, x: Tensor, scores: Tensor | None, is_eager: bool, layers: Sequence[Any]
    ) -> experts.ExpertsPlan | None:
        activation = self.sp24_fusible.activation if self.sp24_fusible and len(layers) > 1 else None
        facts = x.shape, x.dtype, x.device, x.requires_grad
        scores_learn, training = scores is not None and scores.requires_grad, self.training
        modes = autocast_on(x.device), torch.is_grad_enabled(), is_eager and training
        make = experts.plan_for if is_eager else experts.make_plan
        return make(activation, facts, scores_learn, *modes, *layers)


class SparseExperts(GroupedExperts):
    """While no GEMM is sparse or in FP8, the module's own forward runs."""

    sp24_prefix = "Sparse24"
    sp24_stacks: dict[str, LayerState]
    """The owner of each converted parameter, by its name."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owners = list(self.sp24_stacks.values())
        is_observed = any(it.observer is not None for it in owners)
        if not (is_observed or any(map(_runs_ours, owners))):
            return super().forward(*args, **kwargs)
        return self._forward_grouped(owners[0].config.backend, not is_observed, *args, **kwargs)

    def _project(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        y, owner = super()._project(name, rows, groups), self.sp24_stacks.get(name)
        return y if owner is None or owner.observer is None else owner.observer(rows, y, groups)

    def _multiply(
        self, names: Sequence[str], x: Tensor, scores: Tensor | None, sorting: Routing
    ) -> Tensor | None:
        stacks = [getattr(self, name) for name in names]
        if ops.all_eager(x, *stacks):
            with unwatched():
                plan, owners = self._plan_and_owners(names, stacks, x, scores, True)
                return plan and EagerExperts.apply(x, scores, plan, sorting, owners, *stacks)
        plan, owners = self._plan_and_owners(names, stacks, x, scores, False)
        if plan is None:
            return None
        held = [(None, None, None) if it is None else (*it.for_graph(), None) for it in owners]
        return TracedExperts.apply(x, scores, plan, sorting, tuple(held), *(*stacks, None)[:2])

    def _plan_and_owners(
        self, names: Sequence[str], stacks: Sequence[Tensor], x: Tensor, scores: Any, is_eager: bool
    ) -> tuple[Any, list[LayerState | None]]:
        owners: list[LayerState | None] = []
        layers = []
        for name, stack in zip(names, stacks, strict=True):
            facts = stack.shape, stack.dtype, stack.device, stack.requires_grad
            if (owner := self.sp24_stacks.get(name)) is not None and _runs_ours(owner):
                owners.append(owner)
                layers.append((owner.config, facts, is_eager and owner.caches(stack)))
            else:
                config = next(iter(self.sp24_stacks.values())).config
                owners.append(None)
                dense = config._replace(enabled=False, fp8=False, sparse_backward="")
                layers.append((dense, facts, False))
        return self._plan(x, scores, is_eager, layers), owners

    def extra_repr(self) -> str:
        own = (f"{it.attribute}: {it.extra_repr()}" for it in self.sparse_stacks())
        return "\n".join(filter(None, (super().extra_repr(), *own)))

    def sparse_stacks(self) -> list["SparseStack"]:
        return [SparseStack(self, name) for name in self.sp24_stacks]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for owner in self.sp24_stacks.values():
            owner.before_move()
        with unwatched():
            super()._apply(fn, recurse)
        for name, owner in self.sp24_stacks.items():
            owner.after_move(getattr(self, name).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for owner in self.sp24_stacks.values():
            owner.conceal()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and not is_masking_state_dict(self):
            for stack in self.sparse_stacks():
                if stack.sp24.masks_weight:
                    stack.sp24.check_unmasked_save(stack.matrix.detach())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, owner in self.sp24_stacks.items():
            if prefix + name in state_dict:
                owner.before_load()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        for owner in self.sp24_stacks.values():
            owner.conceal()
        return super().__reduce_ex__(protocol)


class SparseStack(SparseLayer, Stack):
    """Its parent has our class for as long as one of its stacks has an owner."""

    dense_class = Stack

    @property  # type: ignore[override]
    def sp24(self) -> LayerState:
        return self.parent.sp24_stacks[self.attribute]

    @sp24.setter
    def sp24(self, owner: LayerState) -> None:
        if not isinstance(self.parent, SparseExperts):
            self.parent.__class__ = mixed_class(self.parent.__class__, SparseExperts)
            self.parent.sp24_stacks = {}
            self.parent.sp24_fusible = fusible(self.parent)
        self.parent.sp24_stacks[self.attribute] = owner
        owner.usage.fusion = FUSED if self.parent.sp24_fusible else _NOT_FUSIBLE

    @sp24.deleter
    def sp24(self) -> None:
        del self.parent.sp24_stacks[self.attribute]
        # If FSDP has derived a class from ours, ours has to stay, with nothing to do.
        if not self.parent.sp24_stacks and "dense_class" in vars(type(self.parent)):
            del self.parent.sp24_stacks, self.parent.sp24_fusible
            self.parent.__class__ = self.parent.dense_class


def stack_of(parent: nn.Module, attribute: str) -> Stack:
    is_converted = attribute in vars(parent).get("sp24_stacks", ())
    return (SparseStack if is_converted else Stack)(parent, attribute)


def make_sparse_stack(stack: Any, config: LayerConfig) -> None:
    if isinstance(stack, SparseStack):
        stack.sp24.release()
    stack.__class__ = SparseStack
    stack._start(config)


def fusible(parent: nn.Module) -> KnownExperts | None:
    known = recognise(parent)
    return None if isinstance(known, str) or known.activation is None else known


def _runs_ours(owner: LayerState) -> bool:
    return not owner.rests and (owner.config.has_sparse_gemm or owner.config.dense_fp8)


@functools.cache
def mixed_class(dense_class: type, mixin: type[GroupedExperts]) -> type[GroupedExperts]:
    members = {"dense_class": dense_class, "sp24_mixin": mixin}
    return type(mixin.sp24_prefix + dense_class.__name__, (mixin, dense_class), members)


def _blank_experts(dense_class: type, mixin: Any = SparseExperts) -> Any:
    return object.__new__(mixed_class(dense_class, mixin))
