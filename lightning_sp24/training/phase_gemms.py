"""From a schedule's phases to the GEMMs of each layer."""

from collections.abc import Mapping, Sequence

from torch import nn

from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import names_chosen_by
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import Gemms
from lightning_sp24.errors import listing, warn
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Phase, named_gemms
from lightning_sp24.weights.store import WeightStore


def check_options(phases: Sequence[Phase], converter: Converter) -> None:
    for gemms in (named for phase in phases for named in named_gemms(phase)):
        if "activation" in converter.selection.targets.values():
            raise ValueError(
                "`gemms` applies to sparse weights only. Map `layers` to 'weight', or remove it."
            )
        if "wgrad" in gemms and converter.config.backend == "cusparselt":
            raise ValueError(
                f"gemms={gemms!r} needs our own kernels. Use backend='auto' or 'native'."
            )


def by_layer(
    model: nn.Module,
    configs: Mapping[str, LayerConfig],
    stores: Mapping[str, WeightStore],
    phases: Sequence[Phase],
) -> dict[str, list[Gemms]]:
    """Each layer's in each phase, and last, at index -1, in the steps before the first."""
    result: dict[str, list[Gemms]] = {name: [] for name in configs}
    frozen = {}
    for phase in (*phases, BEFORE_FIRST_PHASE):
        for name, named in _named_by_layer(model, configs, phase).items():
            result[name].append(
                configs[name].gemms(phase.enabled and named != "", named, phase.gradient)
            )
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
    """A layer that a mapping does not name has the empty string."""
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
