"""Measuring the sparsity of the converted layers. Only steps that log pay for it."""

import math
from collections.abc import Iterable, Mapping

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.state import WeightState

Statistics = tuple[dict[str, float], dict[str, dict[str, float]]]
"""The statistics of the whole model, and those of each layer by its name."""


def measure(
    weights: Mapping[str, WeightState],
    groups: Iterable[WeightGroup],
    model_parameters: int,
    ranks: Ranks,
) -> Statistics:
    """The statistics of the layers that run sparse. Every rank calls it, and gets the same."""
    # All the work is queued before the first result is read, so the GPU is stalled once.
    used = {group: [weight for weight in group.masked() if weight.is_used] for group in groups}
    queued = [(members, group.tally(members)) for group, members in used.items() if members]
    local = {
        weight: [value * weight.store.parts / ranks.count for value in row]
        for members, rows in queued
        for weight, row in zip(members, rows.tolist(), strict=True)
    }
    for layer in weights.values():
        if not layer.prunes_weight and layer.phase_gemms.is_sparse and layer.is_used:
            energy = layer.usage.energy
            local[layer] = [0, 0, *([0, 0] if energy is None else energy.tolist())]
    names = [name for name, layer in weights.items() if layer in local]
    sums = ranks.sum([local[weights[name]] for name in names]) if names else []

    by_layer, masked, activations = {}, [], []
    for name, (kept, flipped, kept_energy, energy) in zip(names, sums, strict=True):
        if weights[name].prunes_weight:
            entries = math.prod(weights[name].store.shape)
            masked.append((entries, entries - round(kept), round(flipped), kept_energy, energy))
            by_layer[name] = _of_weights(masked[-1:])
        elif energy:
            activations.append((kept_energy, energy))
            by_layer[name] = _of_activations(activations[-1:])
    model_sparsity = sum(pruned for _, pruned, *_ in masked) / max(model_parameters, 1)
    overall = {**_of_weights(masked), "model_sparsity": model_sparsity}
    overall |= _of_activations(activations) if activations else {}
    return {f"sp24/{key}": value for key, value in overall.items()}, by_layer


def _of_weights(tallies: Iterable[tuple[float, ...]]) -> dict[str, float]:
    entries, pruned, flipped, kept_energy, energy = map(sum, zip([0] * 5, *tallies, strict=True))
    return {
        "sparsity": pruned / max(entries, 1),
        "kept_energy": kept_energy / energy if energy else 1.0,
        "flip_rate": flipped / max(entries, 1),
    }


def _of_activations(energies: Iterable[tuple[float, float]]) -> dict[str, float]:
    kept, whole = map(sum, zip(*energies, strict=True))
    return {"activation_dropped_energy": 1 - kept / whole}
