"""Applying a saved run to what no controller drives: averaged weights, and evaluation alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor, nn

from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn import structure
from lightning_sp24.nn.convert import Converter, listing
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.selection import Decision
from lightning_sp24.training.checkpoint import (
    CheckpointError,
    SavedRun,
    pruned_values,
    with_pruned_values,
)
from lightning_sp24.training.shards import part_of


def mask_average(model: nn.Module, average: dict[str, Tensor], saved: SavedRun) -> SavedRun:
    """Replace the entries of an averaged state dict by masked ones. Returns what undoes that."""
    layers = dict(saved.layers)
    for key, name, layer, mask in _masked_entries(model, average, saved):
        average[key] = average[key].clone()  # it aliases the average itself
        matrix = part_of(layer, average[key]).local
        layers[name] = replace(layers[name], pruned_average=pruned_values(matrix, mask))
        matrix.copy_(with_pruned_values(matrix, mask, None))
    return replace(saved, layers=layers)


def unmask_average(model: nn.Module, average: dict[str, Tensor], saved: SavedRun) -> None:
    for key, name, layer, mask in _masked_entries(model, average, saved):
        average[key] = average[key].clone()
        matrix = part_of(layer, average[key]).local
        matrix.copy_(with_pruned_values(matrix, mask, saved.layers[name].pruned_average))


def prune_swapped_in_average(model: nn.Module, saved: SavedRun) -> None:
    weights = model.state_dict()
    for key, _, layer, mask in _masked_entries(model, weights, saved):
        matrix = part_of(layer, weights[key]).local
        matrix.copy_(with_pruned_values(matrix, mask, None))


def restore_sparse_activations(model: nn.Module, saved: SavedRun, converter: Converter) -> None:
    """Masked weights need nothing in order to be evaluated, but sparse activations do."""
    wanted = {name: it for name, it in saved.layers.items() if it.target == "activation"}
    modules = {structure.clean_name(name): module for name, module in model.named_modules()}
    if missing := [name for name in wanted if name not in modules]:
        raise CheckpointError(
            f"This checkpoint prunes the inputs of layers that the model lacks: {listing(missing)}."
        )
    decisions = [Decision(name, modules[name], "activation") for name in wanted]
    if decisions:
        converter.apply(model, decisions, GradientMode.STE)
    for decision in decisions:
        assert isinstance(decision.module, SparseLayer)
        decision.module.sp24.enabled = wanted[decision.name].enabled


def _masked_entries(
    model: nn.Module, state_dict: Mapping[str, Tensor], saved: SavedRun
) -> Iterator[tuple[str, str, nn.Module, Tensor]]:
    """The key, layer name, layer and mask of each masked weight, under every name that it has."""
    keys = {structure.clean_name(key): key for key in state_dict}
    first_names: dict[nn.Module, str] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        name = first_names.setdefault(layer, structure.clean_name(path))
        entry, key = saved.layers.get(name), keys.get(structure.clean_name(f"{path}.weight"))
        if key and entry and entry.used and entry.mask is not None:
            yield key, name, layer, entry.mask
