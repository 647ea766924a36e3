"""Measuring the sparsity of the converted layers. Only steps that log pay for it."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.training.managed import ManagedLayer
from lightning_sp24.training.shards import Ranks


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


def measure(layers: Mapping[str, ManagedLayer], model_parameters: int, ranks: Ranks) -> Statistics:
    """`layers` are those that run sparse. A collective, with the same result on every rank."""
    # Every layer's work is queued before the first result is read, so the GPU is stalled once.
    counts = {name: _queue_counts(layer) for name, layer in layers.items() if layer.prunes_weight}
    queued = [_queue_energy(layer, ranks) for layer in layers.values()]
    own = [energy.tolist() for energy in queued]
    energies = dict(zip(layers, ranks.sum(own) if own else [], strict=True))

    tallies = {}
    for name, pair in counts.items():
        kept, flipped = pair.tolist()
        entries = math.prod(layers[name].part.shape)
        tallies[name] = Tally(entries, entries - kept, flipped, *energies.pop(name))
    total = Tally(*map(sum, zip(*tallies.values(), strict=True)))
    by_layer = {name: tally.ratios() for name, tally in tallies.items()}
    overall = {**total.ratios(), "model_sparsity": total.pruned / max(model_parameters, 1)}

    activations = {name: energy for name, energy in energies.items() if energy[1]}
    for name, energy in activations.items():
        by_layer[name] = _dropped([energy])
    if activations:
        overall |= _dropped(activations.values())
    return Statistics({f"sp24/{key}": value for key, value in overall.items()}, by_layer)


def _queue_counts(layer: ManagedLayer) -> Tensor:
    mask, previous = layer.ensure_mask(), layer.previous_mask
    assert mask is not None
    kept = masks.count(mask)
    flipped = torch.zeros_like(kept) if previous is None else masks.count(mask ^ previous)
    return torch.stack((kept, flipped))


def _queue_energy(layer: ManagedLayer, ranks: Ranks) -> Tensor:
    """This rank's share of the squared norms of the kept entries and of all entries."""
    state = layer.state
    if state.mask is None:
        return torch.zeros(2) if state.usage.energy is None else state.usage.energy
    part = layer.part
    energy = ops.energy(part.local, part.cut_mask(state.mask), state.backend)
    return energy * (part.count / ranks.count)


def _dropped(energies: Iterable[list[float]]) -> dict[str, float]:
    kept, whole = map(sum, zip(*energies, strict=True))
    return {"activation_dropped_energy": 1 - kept / whole}
