"""From a schedule's phases to the GEMMs of each layer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from lightning_sp24.conversion.selection import Decision, names_chosen_by
from lightning_sp24.conversion.structure import find_mlp_sides
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import DENSE, Gemms
from lightning_sp24.errors import listing, warn
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Phase
from lightning_sp24.weights.store import WeightStore


class Mlp(NamedTuple):
    """An MLP, by the names of its converted layers."""

    first_layers: Sequence[str]
    last_layer: str | None


def find_mlps(model: nn.Module, chosen: Iterable[Decision]) -> list[Mlp]:
    names = {layer.module: layer.name for layer in chosen}
    found = (
        Mlp([names[layer] for layer in firsts if layer in names], names.get(last))
        for firsts, last in find_mlp_sides(model)
    )
    return [mlp for mlp in found if mlp.first_layers]


def by_layer(
    model: nn.Module,
    configs: Mapping[str, LayerConfig],
    stores: Mapping[str, WeightStore],
    mlps: Iterable[Mlp],
    phases: Sequence[Phase],
) -> dict[str, list[Gemms]]:
    """Each layer's GEMMs in each phase, and last, at index -1, in the steps before the first."""
    result: dict[str, list[Gemms]] = {name: [] for name in configs}
    frozen, firsts = {}, {name for mlp in mlps for name in mlp.first_layers}
    for phase in (*phases, BEFORE_FIRST_PHASE):
        for name, named in _named_by_layer(model, configs, phase).items():
            is_enabled = phase.enabled and named != ""
            gemms = configs[name].gemms(is_enabled, named, phase.gradient, name in firsts)
            if phase is BEFORE_FIRST_PHASE and gemms != DENSE:  # in FP8
                gemms = gemms._replace(training_only=result[name][0].training_only)
            result[name].append(gemms)
            if named == "wgrad" and not stores[name].parameter.requires_grad:
                frozen[name] = True
    if frozen:
        warn(
            f"These layers are frozen, so they have no wgrad and gemms='wgrad' leaves them dense: "
            f"{listing(frozen)}. 'dgrad+wgrad' gives them a sparse GEMM."
        )
    return result


def _named_by_layer(
    model: nn.Module, layers: Mapping[str, object], phase: Phase
) -> Mapping[str, str | None]:
    """The `gemms` that the phase gives each layer, or "" where its mapping names none."""
    if not isinstance(phase.gemms, Mapping):
        return dict.fromkeys(layers, phase.gemms)
    gemms = dict.fromkeys(layers, "")
    for pattern, names in names_chosen_by(model, phase.gemms, "gemms").items():
        if names.isdisjoint(layers):
            raise ValueError(
                f"The `gemms` pattern {pattern!r} names none of the layers that the run converts. "
                "Widen `layers`, for example to 'all', or narrow `exclude`."
            )
        gemms |= dict.fromkeys(names & layers.keys(), phase.gemms[pattern])
    return gemms
