"""Stopping PEFT from merging an adapter into a layer that is still sparse.

The layer would choose a new mask from the merged weight, and the outputs would change silently. An
adapter of stacked experts is merged in every call, so those cannot stay converted under one.
"""

import functools
from typing import Any

from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.errors import warn
from lightning_sp24.nn.experts import SparseExperts
from lightning_sp24.nn.linear import SparseLayer, make_dense


def guard_merges(model: nn.Module) -> None:
    """Guard the merging of the adapters that `model` has, and those that it gets later."""
    _watch_for_wrappers()
    for module in model.modules():
        _guard(module, "base_layer", structure.adapted_layer(module))


@functools.cache
def _watch_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_guard)


def _guard(wrapper: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_layer" and isinstance(child, SparseLayer) and hasattr(type(wrapper), "merge"):
        vars(wrapper)["merge"] = functools.partial(_merge_unless_sparse, wrapper)
    elif name == "base_layer" and isinstance(child, SparseExperts) and child.sp24_stacks:
        warn(
            "Stacked experts that get an adapter are no longer converted. Their pruned weights are "
            "now zeros. To keep those, call lightning_sp24.restore(model, masked=False) first."
        )
        for stack in child.sparse_stacks():
            stack.prune_()
            make_dense(stack)


def unguard_merges(model: nn.Module) -> None:
    """Remove the guards of layers that are dense again, so that a pickle needs nothing of ours."""
    for module in model.modules():
        is_guard = getattr(vars(module).get("merge"), "func", None) is _merge_unless_sparse
        if is_guard and not isinstance(structure.adapted_layer(module), SparseLayer):
            del vars(module)["merge"]


def _merge_unless_sparse(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    base = structure.adapted_layer(wrapper)
    if isinstance(base, SparseLayer) and base.sp24.gemms.masks_weight:
        raise RuntimeError(
            "This adapter sits on a layer that is still 2:4, which would prune the merged weight "
            "afresh. Use lightning_sp24.merge_lora(model) for a 2:4 result, or call "
            "lightning_sp24.restore(model) first for an exact, dense one."
        )
    return type(wrapper).merge(wrapper, *args, **kwargs)
