"""Measuring the sparsity of the converted layers. Only steps that log pay for it."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.state import WeightState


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
    weights: Mapping[str, WeightState],
    groups: Iterable[WeightGroup],
    model_parameters: int,
    ranks: Ranks,
) -> Statistics:
    """A collective, with the same result on every rank."""
    # All the work is queued before the first result is read, so the GPU is stalled once.
    used = {group: [own for own in group.masked() if own.is_used] for group in groups}
    queued = [(members, group.tally(members)) for group, members in used.items() if members]
    own = {
        weight: [value * weight.store.parts / ranks.count for value in row]
        for members, rows in queued
        for weight, row in zip(members, rows.tolist(), strict=True)
    }
    for it in weights.values():
        if not it.prunes_weight and it.phase_gemms.is_sparse and it.is_used:
            own[it] = [0, 0, *([0, 0] if it.usage.energy is None else it.usage.energy.tolist())]
    names = [name for name, it in weights.items() if it in own]
    sums = ranks.sum([own[weights[name]] for name in names]) if names else []

    tallies, activations = {}, {}
    for name, (kept, flipped, *energies) in zip(names, sums, strict=True):
        if weights[name].prunes_weight:
            entries = math.prod(weights[name].store.shape)
            tallies[name] = Tally(entries, entries - round(kept), round(flipped), *energies)
        elif energies[1]:
            activations[name] = energies
    total = Tally(*map(sum, zip(*tallies.values(), strict=True)))
    by_layer = {name: tally.ratios() for name, tally in tallies.items()}
    overall = {**total.ratios(), "model_sparsity": total.pruned / max(model_parameters, 1)}

    for name, energy in activations.items():
        by_layer[name] = _dropped([energy])
    if activations:
        overall |= _dropped(activations.values())
    return Statistics({f"sp24/{key}": value for key, value in overall.items()}, by_layer)


def _dropped(energies: Iterable[list[float]]) -> dict[str, float]:
    kept, whole = map(sum, zip(*energies, strict=True))
    return {"activation_dropped_energy": 1 - kept / whole}
