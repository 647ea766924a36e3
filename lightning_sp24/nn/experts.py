"""Modules of stacked experts, of which one projection or both are sparse."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from lightning_sp24 import ops
from lightning_sp24.autograd import grouped, portable
from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.nn import routing
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.routing import Groups
from lightning_sp24.nn.state_dict import is_masking_state_dict
from lightning_sp24.weights.sparse_weight import SparseWeight
from lightning_sp24.weights.stack import Stack, has_bias
from lightning_sp24.weights.watch import unwatched


class SparseExperts(nn.Module):
    """Mixed in ahead of the module's class. While no GEMM is sparse, its own forward runs."""

    dense_class: ClassVar[type[nn.Module]]
    sp24_stacks: dict[str, SparseWeight]
    """The owner of each converted parameter, by its name."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owners = self.sp24_stacks.values()
        if not any(it.observer is not None or _runs_sparse(it) for it in owners):
            return super().forward(*args, **kwargs)
        if portable.is_needed():
            raise RuntimeError(
                "torch.func, torch.jit.trace and ONNX export cannot pass through 2:4 stacked "
                "experts. Call lightning_sp24.restore() on a copy of the model, and use that."
            )
        return routing.forward(self, self._mlp, *args, **kwargs)

    def _mlp(self, rows: Tensor, groups: Groups) -> Tensor:
        inner = self._project(routing.first_projection(self), rows, groups)
        return self._project(routing.LAST_PROJECTION, routing.gate(self, inner), groups)

    def _project(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        owner, stack = self.sp24_stacks.get(name), getattr(self, name)
        if owner is not None and _runs_sparse(owner):
            y = _sparse_linear(owner, rows, stack, groups.ends)
        else:
            config = next(iter(self.sp24_stacks.values())).config
            dense = config._replace(enabled=False, fp8=False, sparse_backward="")
            y = grouped.linear(
                grouped.plan_for(dense, rows, stack), rows, stack, groups.ends, None, None
            )
        if has_bias(self):
            y = routing.add_bias(y, getattr(self, f"{name}_bias"), groups)
        return y if owner is None or owner.observer is None else owner.observer(rows, y, groups)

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
        # pickle cannot find a generated class by name.
        return _blank_experts, (self.dense_class,), self.__getstate__()


class SparseStack(SparseLayer, Stack):
    """Its holder has our class for as long as one of its stacks has an owner."""

    dense_class = Stack

    @property  # type: ignore[override]
    def sp24(self) -> SparseWeight:
        return self.holder.sp24_stacks[self.attribute]

    @sp24.setter
    def sp24(self, owner: SparseWeight) -> None:
        if not isinstance(self.holder, SparseExperts):
            self.holder.__class__ = _sparse_class(self.holder.__class__)
            self.holder.sp24_stacks = {}
        self.holder.sp24_stacks[self.attribute] = owner

    @sp24.deleter
    def sp24(self) -> None:
        del self.holder.sp24_stacks[self.attribute]
        # If FSDP has derived a class from ours, ours has to stay, with nothing to do.
        if not self.holder.sp24_stacks and "dense_class" in vars(type(self.holder)):
            del self.holder.sp24_stacks
            self.holder.__class__ = self.holder.dense_class


def stack_of(holder: nn.Module, attribute: str) -> Stack:
    is_converted = attribute in vars(holder).get("sp24_stacks", ())
    return (SparseStack if is_converted else Stack)(holder, attribute)


def make_sparse_stack(stack: Any, config: LayerConfig) -> None:
    if isinstance(stack, SparseStack):
        stack.sp24.release()
    stack.__class__ = SparseStack
    stack._start(config)


def _runs_sparse(owner: SparseWeight) -> bool:
    return not owner.rests and owner.config.has_sparse_gemm


def _sparse_linear(owner: SparseWeight, rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    if not ops.all_eager(rows, stack):
        plan = grouped.plan_for(owner.config, rows, stack)
        return grouped.linear(plan, rows, stack, ends, *owner.for_graph())
    with unwatched():
        plan = grouped.plan_for(owner.config, rows, stack)
        mask = owner.lend(plan, stack)[0][2] if plan.prunes else None
        return grouped.linear(plan, rows, stack, ends, mask, owner.usage.token)


@functools.cache
def _sparse_class(dense_class: type) -> type[SparseExperts]:
    members = {"dense_class": dense_class}
    return type(f"Sparse24{dense_class.__name__}", (SparseExperts, dense_class), members)


def _blank_experts(dense_class: type) -> SparseExperts:
    return object.__new__(_sparse_class(dense_class))
