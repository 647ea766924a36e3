"""Measuring the sparsity of the converted layers. Only steps that log pay for it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.nn.linear import SparseLayer


class Tally(NamedTuple):
    """Sums over one weight or several."""

    entries: float = 0
    pruned: float = 0
    flipped: float = 0
    kept_energy: float = 0
    energy: float = 0

    def ratios(self) -> dict[str, float]:
        entries = max(self.entries, 1)
        return {
            "sparsity": self.pruned / entries,
            "kept_energy": self.kept_energy / self.energy if self.energy else 1.0,
            "flip_rate": self.flipped / entries,
        }


class Statistics(NamedTuple):
    overall: dict[str, float]
    by_layer: dict[str, dict[str, float]]


def measure(
    layers: Mapping[str, SparseLayer], previous_masks: Mapping[str, Tensor], model_parameters: int
) -> Statistics:
    """`layers` are those that run sparse; `previous_masks` are from before the last refresh."""
    tallies = {}
    weights = {name: layer for name, layer in layers.items() if layer.sp24.mask is not None}
    # Every layer's work is queued before the first result is read, so the GPU is stalled once.
    queued = [_queue_sums(layer, previous_masks.get(name)) for name, layer in weights.items()]
    for (name, layer), (counts, energies) in zip(weights.items(), queued, strict=True):
        kept, flipped = counts.tolist()
        entries = layer.weight.numel()
        tallies[name] = Tally(entries, entries - kept, flipped, *energies.tolist())
    total = Tally(*map(sum, zip(*tallies.values(), strict=True)))

    by_layer = {name: tally.ratios() for name, tally in tallies.items()}
    overall = {**total.ratios(), "model_sparsity": total.pruned / max(model_parameters, 1)}

    activations = {
        name: layer.sp24.usage.energy.tolist()
        for name, layer in layers.items()
        if layer.sp24.usage.energy is not None
    }
    for name, energy in activations.items():
        by_layer[name] = _dropped([energy])
    if activations:
        overall |= _dropped(activations.values())
    return Statistics({f"sp24/{key}": value for key, value in overall.items()}, by_layer)


def _queue_sums(layer: SparseLayer, previous: Tensor | None) -> tuple[Tensor, Tensor]:
    mask = layer.sp24.mask
    assert mask is not None
    kept = masks.count(mask)
    flipped = torch.zeros_like(kept) if previous is None else masks.count(mask ^ previous)
    return torch.stack((kept, flipped)), ops.energy(layer.matrix, mask, layer.sp24.backend)


def _dropped(energies: Iterable[list[float]]) -> dict[str, float]:
    kept, whole = map(sum, zip(*energies, strict=True))
    return {"activation_dropped_energy": 1 - kept / whole if whole else 0.0}
