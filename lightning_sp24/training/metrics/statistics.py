"""Measuring the sparsity of the converted layers. Only steps that log pay for it."""

import math
from collections.abc import Iterable, Mapping, Sequence

from lightning_sp24.core.gemms import DENSE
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
            local[layer] = [0, 0, *_energy(layer)]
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
    overall |= _of_gemms([weight for weight in weights.values() if weight.is_trained], ranks)
    return {f"sp24/{key}": value for key, value in overall.items()}, by_layer


def _energy(weight: WeightState) -> list[float]:
    energy = weight.usage.energy
    sums = [0.0, 0.0] if energy is None else energy.sum(0).tolist()
    return sums if math.isfinite(sum(sums)) else [0.0, 0.0]


def _of_gemms(weights: Sequence[WeightState], ranks: Ranks) -> dict[str, float]:
    """From each layer's latest training call. One that torch ran counts as many rows as any."""
    calls = {weight: call for weight in weights if (call := weight.usage.last_call)}
    most_rows = max((rows for _, rows in calls.values()), default=0)
    by_torch = (weight for weight in weights if weight not in calls and weight.phase_gemms == DENSE)
    dense_work = sum(3 * most_rows * math.prod(weight.store.shape) for weight in by_torch)
    work, gradients, hidden = [[0.0, dense_work]], [[0.0, 0.0]], [[0.0, 0.0]]
    for weight, (layer, rows) in calls.items():
        gemms = layer.gemms if weight.phase_gemms.is_sparse and layer.backend != "dense" else DENSE
        size = rows * layer.in_features * layer.out_features
        runs = zip(gemms[:3], (layer.dtype, layer.input_grad, layer.weight_grad), strict=True)
        work += [[size * bool(gemm.sparse), size] for gemm, result in runs if result is not None]
        prunes_hidden = gemms.forward.sparse == "input"
        if gemms.only_for_speed and (prunes_hidden or gemms.dgrad.sparse):
            (hidden if prunes_hidden else gradients).append(_energy(weight))
    local = [list(map(sum, zip(*pairs, strict=True))) for pairs in (work, gradients, hidden)]
    (sparse_work, all_work), (kept, whole), activations = ranks.sum(local)
    return {
        "sparse_flops": sparse_work / max(all_work, 1),
        "gradient_dropped_energy": 1 - kept / whole if whole else 0.0,
        **(_of_activations([activations]) if activations[1] else {}),
    }


def _of_weights(tallies: Iterable[tuple[float, ...]]) -> dict[str, float]:
    entries, pruned, flipped, kept_energy, energy = map(sum, zip([0] * 5, *tallies, strict=True))
    return {
        "sparsity": pruned / max(entries, 1),
        "kept_energy": kept_energy / energy if energy else 1.0,
        "flip_rate": flipped / max(entries, 1),
    }


def _of_activations(energies: Iterable[Sequence[float]]) -> dict[str, float]:
    kept, whole = map(sum, zip(*energies, strict=True))
    return {"activation_dropped_energy": 1 - kept / whole}
