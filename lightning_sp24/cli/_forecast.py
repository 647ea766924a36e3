"""From the times of single layers to the step time of a whole run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from lightning_sp24.training.driver import Driver
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Phase, Timeline


@dataclass(frozen=True)
class Experts:
    """A module of stacked experts, which is timed whole."""

    shapes: tuple[tuple[int, ...], ...]
    active: int
    module: nn.Module = field(compare=False)
    """One of them, on the meta device."""


Shape = (
    tuple[int, int, bool] | Experts
)  # a linear layer's inputs, outputs, and whether it has a bias

RUN_STEPS = 3000
CPU_TIME_OVER_LINEAR = 2.5
"""An eager step's, over its dense linear layers'. BERT has 1.7 and Llama 2.4, without a trainer."""


class Setting(NamedTuple):
    options: Mapping[str, Any]
    """The callback's. With no recipe or schedule, the layers stay dense."""
    token_efficiency: float | None
    """From `benchmarks.equal_loss`."""


SETTINGS = (
    Setting({"fp8": "all"}, 0.95),
    Setting({"recipe": "speedup", "fp8": "all"}, 0.95),
    Setting({"recipe": "speedup"}, 0.95),
    Setting({"recipe": "sparse", "fp8": "all"}, 0.81),
    Setting({"recipe": "sparse"}, None),
)


class Work(NamedTuple):
    """What one layer does."""

    shape: Shape
    phase: Phase
    """Only its `enabled`, `gemms` and `gradient` count."""
    fp8: bool


class Cost(NamedTuple):
    """Milliseconds, forward and backward."""

    gpu: float
    cpu: float


DENSE = BEFORE_FIRST_PHASE
Shapes = Mapping[str, Counter[Shape]]
"""The layers that "auto" and "all" select, and the "later blocks" of "speedup"."""


def dense_layers(shapes: Shapes, fp8: bool = False) -> Counter[Work]:
    return Counter({Work(it, DENSE, fp8): n for it, n in (shapes["all"] | shapes["auto"]).items()})


def phases(options: Mapping[str, Any], shapes: Shapes) -> Iterator[tuple[Counter[Work], float]]:
    """Each phase's layers, with its fraction of a run from scratch."""
    checked, fp8 = Driver(**options)._options, "fp8" in options
    if checked.is_default:
        yield dense_layers(shapes, fp8), 1
        return
    recipe = checked.recipe_for(are_trained=False)
    selected = shapes["later blocks" if checked.takes_later_blocks(recipe) else "auto"]
    schedule = checked.phases(recipe, RUN_STEPS)
    for phase, share in Timeline.resolve(schedule, RUN_STEPS).shares(RUN_STEPS):
        assert not isinstance(phase.gemms, Mapping)
        layers, mode = (
            dense_layers(shapes, fp8),
            Phase(0, phase.gradient, enabled=phase.enabled, gemms=phase.gemms),
        )
        for shape, count in selected.items():
            layers[Work(shape, DENSE, fp8)] -= count
            layers[Work(shape, mode, fp8)] += count
        yield +layers, share


def total(layers: Counter[Work], cost_of: Callable[[Work], Cost]) -> Cost:
    return Cost(*(sum(n * cost_of(it)[side] for it, n in layers.items()) for side in (0, 1)))


def step(layers: Cost, dense: Cost, dense_step_ms: float) -> Cost:
    """With these linear layers in place of the `dense` ones. It takes the larger of the two."""
    dense_cpu = min(CPU_TIME_OVER_LINEAR * dense.cpu, dense_step_ms)
    return Cost(dense_step_ms - dense.gpu + layers.gpu, dense_cpu - dense.cpu + layers.cpu)
