"""Packing a model's 2:4 weights for inference."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_sp24 import masks, tables
from lightning_sp24.backends.grouped import SIDE_MULTIPLE
from lightning_sp24.conversion import experts, fusion
from lightning_sp24.conversion.convert import disable_fused_evaluation, sparse_layers
from lightning_sp24.conversion.merge_guard import unguard_merges
from lightning_sp24.conversion.selection import (
    EXCLUDED,
    NOT_SELECTED,
    Decision,
    Layers,
    Patterns,
    Selection,
)
from lightning_sp24.errors import Sparse24Warning, listing, warn
from lightning_sp24.nn.linear import SparseLayer, is_users_subclass, make_dense
from lightning_sp24.serving import packed, packed_experts
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import oriented

_NOT_24 = "not 2:4"
ALONE = "the other stack of its module is not packed"
MIXED = "the stacks of its module differ in their dtypes"
_PROMISED_FRACTION = 0.57


@dataclass(frozen=True, repr=False)
class PackingReport:
    """What `pack_for_inference` did. Print it for a table."""

    packed: tuple[str, ...]
    skipped: dict[str, str]
    """The other linear layers, each with its reason."""
    dense_bytes: int
    """What the packed layers' weights took before."""
    packed_bytes: int

    def __repr__(self) -> str:
        statuses = dict.fromkeys(self.packed, "packed")
        statuses |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        groups = Counter((tables.without_indices(name), it) for name, it in statuses.items())
        rows = [(name or "(model)", str(count), it) for (name, it), count in groups.items()]
        fraction = self.packed_bytes / max(self.dense_bytes, 1)
        return (
            f"lightning_sp24: {len(self.packed)} of {len(statuses)} linear layers are packed, into "
            f"{self.packed_bytes / 1e6:,.1f} MB, {fraction:.1%} of "
            f"their dense bytes\n{tables.as_text([('layer', 'count', 'status'), *rows])}"
        )


def pack_for_inference(
    model: nn.Module, layers: Layers | None = None, *, exclude: Patterns = None
) -> PackingReport:
    """Replace 2:4 weights by their packed form only, in place, and return what was done.

    The weights must be bf16 or fp16. A layer that is still converted is packed with the weights
    that it keeps. `restore(model)` makes the layers dense again.

    Args:
        layers: By default, every linear layer and stack of experts that is 2:4. Otherwise as for
            `convert`, and a selected weight that is not 2:4 is an error.
        exclude: Glob patterns of layers to leave as they are.
    """
    if any(isinstance(module, packed.PackedLayer) for module in model.modules()):
        raise ValueError("The model is packed already. To pack other layers, restore(model) first.")
    chosen, skipped = packable_layers(model, layers, exclude)
    unpacked = {name: skipped[name] for name in _sparse_stacks(model) if name in skipped}
    unpacked = {name: it for name, it in unpacked.items() if it not in (EXCLUDED, NOT_SELECTED)}
    # "auto" once took a mixture's attention, and packing after it has to go on working.
    is_converted = layers is None and not unpacked.keys().isdisjoint(sparse_layers(model))
    if unpacked and not (chosen or is_converted):
        raise ValueError(f"No layer can be packed. {_describe_unpacked(unpacked)}")
    if chosen or not is_converted:
        check_packable(chosen, skipped, must_be_24=layers is not None)
    if wide := [name for name, it in chosen.items() if it.weight.dtype not in packed.DTYPES]:
        raise ValueError(
            f"Sparse tensor cores need bf16 or fp16, but these weights are "
            f"{chosen[wide[0]].weight.dtype}: {_names(wide)}. Call model.to(torch.bfloat16) first."
        )

    warn_of_unpacked_experts(unpacked)

    dense_bytes = sum(layer.weight.nbytes for layer in chosen.values())
    for layer in chosen.values():
        if isinstance(layer, SparseLayer):
            layer.prune_()
            make_dense(layer)
        if not isinstance(layer, Stack):
            packed.make_packed(layer)
    for parent in dict.fromkeys(it.parent for it in chosen.values() if isinstance(it, Stack)):
        pair = experts.stacks_of(parent)
        storages = {it: packed_experts.pack_stack(it, it.weight) for it in pair}
        packed_experts.adopt_packed(storages, pair[0].weight.dtype)
    for name, it in chosen.items():
        chosen[name] = it.parent.matrices()[it.attribute] if isinstance(it, Stack) else it
    fusion.unfuse(model)
    fusion.fuse(model)  # any MLP that is still converted
    unguard_merges(model)
    disable_fused_evaluation(model)

    packed_bytes = sum(layer.packed.nbytes for layer in chosen.values())
    if packed_bytes > _PROMISED_FRACTION * dense_bytes:
        padded = [name for name, it in chosen.items() if any(n % 64 for n in it.matrix_shape)]
        warnings.warn(
            f"The packed weights take {packed_bytes / dense_bytes:.0%} of their dense bytes, not "
            f"56%, as these layers are padded to multiples of 64 both ways: {_names(padded)}.",
            Sparse24Warning,
            stacklevel=2,
        )
    return PackingReport(tuple(chosen), skipped, dense_bytes, packed_bytes)


def packable_layers(
    model: nn.Module, layers: Layers | None = None, exclude: Patterns = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The selected layers that are 2:4, in whatever dtype, and a reason for each of the others."""
    selection = Selection("*" if layers is None else layers, exclude)
    if "activation" in selection.targets.values():
        raise ValueError("Only weights can be packed, but `layers` asks for 'activation'.")
    decisions = selection.decide(model)
    if absent := [d.name for d in decisions if d.target and d.module.weight.is_meta]:
        raise ValueError(f"These weights are on the meta device; load them: {_names(absent)}.")
    has_run = any(isinstance(d.module, SparseLayer) and d.module.sp24.is_used for d in decisions)
    skipped = {d.name: why for d in decisions if (why := d.reason or _obstacle(d, has_run))}
    left = {d.module.parent for d in decisions if isinstance(d.module, Stack) and d.name in skipped}
    for d in decisions:
        if isinstance(d.module, Stack) and d.module.parent in left:
            skipped.setdefault(d.name, ALONE)
    chosen: dict[str, Any] = {d.name: d.module for d in decisions if d.name not in skipped}
    return chosen, skipped


def stack_obstacle(stack: Stack) -> str:
    """Beyond what keeps it from being converted."""
    if len({it.weight.dtype for it in experts.stacks_of(stack.parent)}) > 1:
        return MIXED
    fits = not (stack.in_features % SIDE_MULTIPLE or stack.out_features % SIDE_MULTIPLE)
    return "" if fits else f"an expert's sides are not multiples of {SIDE_MULTIPLE}"


def warn_of_unpacked_experts(reasons: Mapping[str, str]) -> None:
    if reasons:
        warn(_describe_unpacked(reasons))


def _describe_unpacked(reasons: Mapping[str, str]) -> str:
    listed = listing((f"{name} ({reason})" for name, reason in reasons.items()), 3)
    return f"These 2:4 experts take their full memory and time, zeros included: {listed}."


def _sparse_stacks(model: nn.Module) -> Iterable[str]:
    """Those that are 2:4, or are converted and compute so."""
    yield from experts.sparse_stacks(model)
    for name, it in sparse_layers(model).items():
        if isinstance(it, Stack) and it.sp24.masks_weight and not it.sp24.rests:
            yield name


def _obstacle(decision: Decision, has_run: bool) -> str:
    layer: Any = decision.module
    if isinstance(layer, Stack) and (why := stack_obstacle(layer)):
        return why
    if isinstance(layer, SparseLayer):
        if is_users_subclass(layer):
            return f"{type(layer).__name__} has its own behaviour"
        if layer.sp24.config.enabled and not layer.sp24.masks_weight:
            return "it prunes its input"
        if layer.sp24.masks_weight:
            # Its weight may be read directly, and then pruning it would change the model.
            return "never called" if has_run and not layer.sp24.is_used else ""
    matrix = oriented(layer, layer.weight)
    if not masks.is_24(matrix):
        return _NOT_24
    return "" if matrix.shape[1] > 2 and matrix.numel() else "too narrow to be pruned"


def check_packable(chosen: dict[str, Any], skipped: dict[str, str], must_be_24: bool) -> None:
    dense = [name for name, reason in skipped.items() if reason == _NOT_24]
    if dense and (must_be_24 or not chosen):
        raise ValueError(
            f"{'These weights are not' if chosen or must_be_24 else 'No weight is'} 2:4, with two "
            f"zeros or more in every four inputs: {_names(dense)}. Packing never prunes. Call "
            "prune, train the model with a recipe that ends 2:4, or select only layers that are."
        )
    if not chosen:
        reasons = [f"{name or 'the model'} ({reason})" for name, reason in skipped.items()]
        raise ValueError(f"No layer can be packed: {listing(reasons)}.")


def _names(names: list[str]) -> str:
    return listing(name or "the model" for name in names)
