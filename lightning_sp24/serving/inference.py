"""Packing a model's 2:4 weights for inference."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals import huggingface
from lightning_sp24.nn.linear import SparseLayer, is_users_subclass, make_dense
from lightning_sp24.serving import joining, packed_experts
from lightning_sp24.serving.packed import DTYPES, PackedLayer, make_packed
from lightning_sp24.weights.stack import Stack, parent_of
from lightning_sp24.weights.store import oriented

_NOT_24 = "not 2:4"
_SPARE_BITS = 0.16  # of each weight, which padding may take without a warning


@dataclass(frozen=True, repr=False)
class PackingReport:
    """What `pack_for_inference` did. Print it for a table."""

    packed: tuple[str, ...]
    skipped: dict[str, str]
    """The other linear layers, each with its reason."""
    dense_bytes: int
    """The bytes that the packed layers' weights took before."""
    packed_bytes: int

    def __repr__(self) -> str:
        statuses = dict.fromkeys(self.packed, "packed")
        statuses |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        rows = tables.grouped(statuses.items(), tuple)
        fraction = self.packed_bytes / max(self.dense_bytes, 1)
        return (
            f"lightning_sp24: {len(self.packed)} of {len(statuses)} linear layers are packed, into "
            f"{self.packed_bytes / 1e6:,.1f} MB, {fraction:.1%} of "
            f"their dense bytes\n{tables.as_text([('layer', 'count', 'status'), *rows])}"
        )


def pack_for_inference(
    model: nn.Module, layers: Layers | None = None, *, exclude: Patterns = None, fp8: bool = False
) -> PackingReport:
    """Replace 2:4 weights by their packed form only, in place, and return what was done.

    The weights must be bf16 or fp16. A layer that is still converted is packed with the weights
    that it keeps. `restore(model)` makes the layers dense again.

    Args:
        layers: By default, every linear layer and stack of experts that is 2:4. Otherwise as for
            `convert`, and a selected weight that is not 2:4 is an error.
        exclude: Glob patterns of layers to leave as they are.
        fp8: Round the weights to e4m3 for good, and each call's input too, with a scale for each
            output and each token. That takes 5 bits a weight instead of 9.
    """
    if not isinstance(fp8, bool):
        raise TypeError(f"`fp8` must be True or False, not {fp8!r}.")
    if any(isinstance(module, PackedLayer) for module in model.modules()):
        raise ValueError("The model is packed already. To pack other layers, restore(model) first.")
    chosen, skipped = choose(decide(model, layers, exclude))
    left = {name: skipped.get(name, NOT_SELECTED) for name in _sparse_stacks(model)}
    left = {name: reason for name, reason in left.items() if reason not in (EXCLUDED, NOT_SELECTED)}
    note = f"These 2:4 experts take their full memory and time, zeros included: {explain(left)}."
    # Experts that stay converted do compute in 2:4, so with those there may be nothing to pack.
    if chosen or layers is not None or left.keys().isdisjoint(sparse_layers(model)):
        if left and not chosen:
            raise ValueError(f"No layer can be packed. {note}")
        check_packable(chosen, skipped, must_be_24=layers is not None)
    if wide := [name for name, layer in chosen.items() if layer.weight.dtype not in DTYPES]:
        raise ValueError(
            f"Sparse tensor cores need bf16 or fp16, but these weights are "
            f"{chosen[wide[0]].weight.dtype}: {_names(wide)}. Call model.to(torch.bfloat16) first, "
            "or `exclude` them."
        )
    if fp8 and (broken := [name for name in chosen if not chosen[name].weight.isfinite().all()]):
        raise ValueError(f"FP8 cannot hold inf or NaN, which these weights have: {_names(broken)}.")
    if left:
        warn(note)

    dense_bytes = sum(layer.weight.nbytes for layer in chosen.values())
    for layer in chosen.values():
        if isinstance(layer, SparseLayer):
            layer.prune_()
            make_dense(layer)
    for module in dict.fromkeys(map(parent_of, chosen.values())):
        pack_module(module, fp8)
    fusion.unfuse(model)
    fusion.fuse(model)  # any MLP that is still converted
    joining.join(model)
    unguard_merges(model)
    disable_fused_evaluation(model)

    modules = model.named_modules()
    matrices = {name: module for name, module in modules if isinstance(module, PackedLayer)}
    stored_bytes = sum(matrix.packed.nbytes for matrix in matrices.values())
    packed_bytes = sum(held.nbytes for matrix in matrices.values() for held in matrix.buffers())
    bits, line = (5, 128) if fp8 else (9, 64)
    if 16 * stored_bytes > (bits + _SPARE_BITS) * dense_bytes:
        shapes = {name: matrix.matrix_shape for name, matrix in matrices.items()}
        padded = [name for name, (rows, cols) in shapes.items() if rows % 64 or cols % line]
        warn(
            f"The packed weights take {packed_bytes / dense_bytes:.0%} of their dense bytes, not "
            f"{bits / 16:.0%}, as these layers are padded to multiples of 64 outputs and {line} "
            f"inputs: {_names(padded)}."
        )
    return PackingReport(tuple(chosen), skipped, dense_bytes, packed_bytes)


def pack_module(module: nn.Module, fp8: bool) -> None:
    """Pack a dense linear layer, or both stacks of a module of experts, in place."""
    if stacks := experts.stacks_of(module):
        packed_experts.make_packed(stacks, fp8)
    else:
        make_packed(module, fp8)


def decide(
    model: nn.Module, layers: Layers | None = None, exclude: Patterns = None
) -> list[Decision]:
    """A decision for each linear layer and stack of experts, without a look at its weights."""
    selection = Selection("*" if layers is None else layers, exclude)
    if "activation" in selection.targets.values():
        raise ValueError("Only weights can be packed, but `layers` asks for 'activation'.")
    rescaled = {layer for layer, _ in huggingface.divisors(model)}
    reason = "the model rescales its weight in place"
    return [
        replace(decision, target=None, reason=reason) if decision.module in rescaled else decision
        for decision in selection.decide(model)
    ]


def choose(decisions: Sequence[Decision]) -> tuple[dict[str, Any], dict[str, str]]:
    """The selected layers that are 2:4, in whatever dtype, and a reason for each of the others."""
    layers: dict[str, Any] = {decision.name: decision.module for decision in decisions}
    reasons = {decision.name: decision.reason for decision in decisions}
    if absent := [name for name in layers if not reasons[name] and layers[name].weight.is_meta]:
        raise ValueError(f"These weights are on the meta device; load them: {_names(absent)}.")
    converted = [layer for layer in layers.values() if isinstance(layer, SparseLayer)]
    has_run = any(layer.sp24.usage.calls for layer in converted)
    skipped = {name: reasons[name] or _obstacle(layer, has_run) for name, layer in layers.items()}
    left = {parent_of(layer) for name, layer in layers.items() if skipped[name]}
    for name, layer in layers.items():
        if parent_of(layer) in left and not skipped[name]:
            skipped[name] = "the other stack of its module is not packed"
    chosen = {name: layer for name, layer in layers.items() if not skipped[name]}
    return chosen, {name: reason for name, reason in skipped.items() if reason}


def _sparse_stacks(model: nn.Module) -> Iterable[str]:
    """The names of the stacks that are 2:4, or that are converted and compute as if they were."""
    yield from experts.sparse_stacks(model)
    for name, layer in sparse_layers(model).items():
        if isinstance(layer, Stack) and layer.sp24.gemms.masks_weight:
            yield name


def _obstacle(layer: Any, has_run: bool) -> str:
    """Why a layer that could be converted cannot be packed, or "" if it can."""
    if isinstance(layer, Stack):
        if len({stack.weight.dtype for stack in experts.stacks_of(layer.parent)}) > 1:
            return "the stacks of its module differ in their dtypes"
        if layer.in_features % SIDE_MULTIPLE or layer.out_features % SIDE_MULTIPLE:
            return f"an expert's sides are not multiples of {SIDE_MULTIPLE}"
    if isinstance(layer, SparseLayer):
        if is_users_subclass(layer):
            return f"{type(layer).__name__} has its own behaviour"
        if layer.sp24.gemms.forward.sparse and not layer.sp24.gemms.masks_weight:
            return "it prunes its input"
        if layer.sp24.gemms.masks_weight:
            # Its weight may be read directly, and then pruning it would change the model.
            return "never called" if has_run and not layer.sp24.usage.calls else ""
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
        raise ValueError(f"No layer can be packed: {explain(skipped)}.")


def explain(reasons: Mapping[str, str]) -> str:
    return listing((f"{name or 'the model'} ({reason})" for name, reason in reasons.items()), 4)


def _names(names: list[str]) -> str:
    return listing(name or "the model" for name in names)
