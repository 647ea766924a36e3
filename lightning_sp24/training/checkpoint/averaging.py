"""Masking the average that a weight-averaging callback keeps, by a saved run's masks."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.masks import pruned_values, with_pruned_values
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.weights.stack import weight_key
from lightning_sp24.weights.store import oriented


def mask_average(model: nn.Module, average: dict[str, Tensor], saved: SavedRun) -> SavedRun:
    """Replace the entries of an averaged state dict by masked ones. Returns what undoes that."""
    layers = dict(saved.layers)
    for name, matrix, mask in _masked_entries(model, average, saved, copies=True):
        layers[name] = replace(layers[name], pruned_average=pruned_values(matrix, mask))
        matrix.copy_(with_pruned_values(matrix, mask, None))
    return replace(saved, layers=layers)


def unmask_average(model: nn.Module, average: dict[str, Tensor], saved: SavedRun) -> None:
    for name, matrix, mask in _masked_entries(model, average, saved, copies=True):
        matrix.copy_(with_pruned_values(matrix, mask, saved.layers[name].pruned_average))


def prune_swapped_in_average(model: nn.Module, saved: SavedRun) -> None:
    for _, matrix, mask in _masked_entries(model, model.state_dict(), saved, copies=False):
        matrix.copy_(with_pruned_values(matrix, mask, None))


def _masked_entries(
    model: nn.Module, state_dict: dict[str, Tensor], saved: SavedRun, copies: bool
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The layer's name, [out, in] matrix and mask of each masked weight, under each of its keys."""
    keys = {structure.clean_name(key): key for key in state_dict}
    first_names: dict[nn.Module, str] = {}
    for path, layer in named_layers(model, remove_duplicate=False):
        name = first_names.setdefault(layer, structure.clean_name(path))
        entry, key = saved.layers.get(name), keys.get(structure.clean_name(weight_key(path, layer)))
        if key and entry and entry.mask is not None:
            if copies:  # the entry aliases the average itself
                state_dict[key] = state_dict[key].clone()
            yield name, oriented(layer, state_dict[key]), entry.mask
