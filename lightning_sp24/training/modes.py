"""From a schedule's phases to the GEMMs that are sparse in each layer."""

from collections.abc import Mapping, Sequence

from torch import nn

from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import names_chosen_by
from lightning_sp24.errors import listing, warn
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Phase, named_gemms
from lightning_sp24.weights.group import Mode
from lightning_sp24.weights.store import WeightStore

_DENSE = ""


def check_options(phases: Sequence[Phase], converter: Converter) -> None:
    for gemms in (it for phase in phases for it in named_gemms(phase)):
        if "activation" in converter.selection.targets.values():
            raise ValueError(
                "`gemms` applies to sparse weights only. Map `layers` to 'weight', or remove it."
            )
        if "wgrad" in gemms and converter.config.backend == "cusparselt":
            raise ValueError(
                f"gemms={gemms!r} needs our own kernels. Use backend='auto' or 'native'."
            )


def modes_by_layer(
    model: nn.Module, stores: Mapping[str, WeightStore], phases: Sequence[Phase], weight_grad: str
) -> dict[str, tuple[Mode, ...]]:
    """One for each phase, and a last one for the steps before the first."""
    phases = [*phases, BEFORE_FIRST_PHASE]
    by_phase = [_gemms_by_layer(model, stores, phase) for phase in phases]
    only_wgrad = [name for name in stores if any(it[name] == "wgrad" for it in by_phase)]
    if frozen := [name for name in only_wgrad if not stores[name].parameter.requires_grad]:
        warn(
            f"These layers are frozen, so they have no wgrad and gemms='wgrad' leaves them dense: "
            f"{listing(frozen)}. 'dgrad+wgrad' gives them a sparse GEMM."
        )
    return {
        name: tuple(
            mode_of(phase, gemms[name], weight_grad)
            for phase, gemms in zip(phases, by_phase, strict=True)
        )
        for name in stores
    }


def mode_of(phase: Phase, gemms: str | None, weight_grad: str) -> Mode:
    """`weight_grad` is the run's option, which holds unless the phase names the layer's `gemms`."""
    gradient = GradientMode(phase.gradient)
    if gemms is None:
        return Mode(phase.enabled, gradient, weight_grad, _DENSE)
    is_masked, weight_grad = "forward" in gemms, "mvue" if "wgrad" in gemms else "exact"
    return Mode(is_masked, gradient, weight_grad, _DENSE if is_masked else gemms)


def _gemms_by_layer(
    model: nn.Module, stores: Mapping[str, WeightStore], phase: Phase
) -> Mapping[str, str | None]:
    if not isinstance(phase.gemms, Mapping):
        return dict.fromkeys(stores, phase.gemms)
    gemms = dict.fromkeys(stores, _DENSE)
    for pattern, names in names_chosen_by(model, phase.gemms, "gemms").items():
        if names.isdisjoint(stores):
            raise ValueError(
                f"The `gemms` pattern {pattern!r} names none of the layers that the run converts. "
                "Widen `layers`, for example to 'all', or narrow `exclude`."
            )
        gemms |= dict.fromkeys(names & stores.keys(), phase.gemms[pattern])
    return gemms
