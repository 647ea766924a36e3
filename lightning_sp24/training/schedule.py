"""Which phase a run is in, as a pure function of the optimizer step."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from itertools import pairwise
from typing import Any

from lightning_sp24.core.config import TRAINING_ONLY, UNDER_ROWWISE_MASK
from lightning_sp24.errors import check_choice, is_positive_int, plain_number, warn
from lightning_sp24.gradient_mode import GradientMode

GEMMS: tuple[str, ...] = ("forward+dgrad+wgrad", "forward+dgrad", "dgrad+wgrad", "dgrad", "wgrad")
GEMMS += *TRAINING_ONLY, *UNDER_ROWWISE_MASK


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Phase:
    """A stretch of training, which lasts until the next phase starts.

    Args:
        start: An int is an optimizer step. A float in [0, 1) is a fraction of the run.
        gradient: "ste" lets pruned weights keep learning; "dense" and "sparse" mask the gradient.
        enabled: False trains dense.
        mask_interval: Optimizer steps between choices of the mask. None freezes it.
        masked_decay: Adds `masked_decay * (1 - M) * W` to the unscaled, clipped gradient, once per
            optimizer step.
        gemms: Which GEMMs are sparse: "forward+dgrad+wgrad", "forward+dgrad", "dgrad+wgrad",
            "dgrad" or "wgrad". Without "forward" there is no mask, and the model stays dense.
            "auto+wgrad" and "auto" are those of the "speedup" recipe, and "none" those of "dense".
            "forward+auto+wgrad" and "forward+auto" add that backward pass to a row-wise mask.
            A mapping from the strings of `layers` to these leaves the layers that it does not name
            dense. By default, forward and dgrad are sparse, and wgrad follows `weight_grad`.
    """

    start: int | float
    gradient: str = "ste"
    _: KW_ONLY
    enabled: bool = True
    mask_interval: int | None = 1
    masked_decay: float = 0.0
    gemms: str | Mapping[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name in ("start", "mask_interval", "masked_decay"):
            object.__setattr__(self, name, plain_number(getattr(self, name)))
        end = math.inf if isinstance(self.start, int) else 1
        if not (_is_number(self.start) and 0 <= self.start < end):
            raise ValueError(
                f"A Phase starts at an optimizer step (an int from 0) or at a fraction of the run "
                f"(a float from 0 up to, but not including, 1), not at {self.start!r}."
            )
        # A plain string, so that a saved Phase loads with weights_only=True.
        object.__setattr__(self, "gradient", GradientMode.parse(self.gradient).value)
        if not isinstance(self.enabled, bool):
            raise ValueError(f"`enabled` must be True or False, not {self.enabled!r}.")
        if not (self.mask_interval is None or is_positive_int(self.mask_interval)):
            raise ValueError(
                "`mask_interval` must be a positive number of steps, or None to freeze the mask, "
                f"not {self.mask_interval!r}."
            )
        if not (_is_number(self.masked_decay) and 0 <= self.masked_decay < math.inf):
            raise ValueError(f"`masked_decay` must be a number from 0, not {self.masked_decay!r}.")
        if self.masked_decay and not self.enabled:
            raise ValueError("`masked_decay` needs a mask. Remove it, or set enabled=True.")
        if self.gemms is not None:
            _check_gemms(self)


def _check_gemms(phase: Phase) -> None:
    if isinstance(phase.gemms, Mapping):
        object.__setattr__(phase, "gemms", dict(phase.gemms))
        if not phase.gemms or not all(isinstance(key, str) for key in phase.gemms):
            raise ValueError(
                f"`gemms` must map 'mlp', 'all' or glob patterns to GEMMs, not be {phase.gemms!r}."
            )
    for gemms in named_gemms(phase):
        if gemms in ("forward", "forward+wgrad"):
            raise ValueError(
                f"gemms={gemms!r}: dgrad has to multiply by the weight that forward pruned. Add "
                "'dgrad'. With pattern='rowwise' it does so on dense kernels."
            )
        check_choice("gemms", gemms, GEMMS)
    if not phase.enabled:
        raise ValueError("A phase with enabled=False has no sparse GEMM. Remove one of the two.")
    tunes_mask = phase.masked_decay or phase.mask_interval != 1 or phase.gradient != "ste"
    if tunes_mask and not has_masks(phase):
        raise ValueError(
            f"With gemms={phase.gemms!r} there is no mask, so `gradient`, `mask_interval` and "
            "`masked_decay` would do nothing. Remove them, or add 'forward'."
        )


def named_gemms(phase: Phase) -> list[str]:
    if phase.gemms is None:
        return []
    return list(phase.gemms.values()) if isinstance(phase.gemms, Mapping) else [phase.gemms]


def has_masks(phase: Phase) -> bool:
    """Whether the forward pass of any layer is sparse."""
    if phase.gemms is None:
        return phase.enabled
    return any("forward" in gemms for gemms in named_gemms(phase))


Schedule = Sequence[Phase | Mapping[str, Any]]

BEFORE_FIRST_PHASE = Phase(0, enabled=False)


def parse_schedule(schedule: Schedule) -> tuple[Phase, ...]:
    """Check all that can be checked before the run's length is known."""
    if not isinstance(schedule, Sequence) or isinstance(schedule, str):
        raise TypeError(f"`schedule` must be a list of Phase, not {schedule!r}.")
    phases = tuple(map(_as_phase, schedule))
    if not any(phase.enabled for phase in phases):
        raise ValueError("The schedule never turns sparsity on. Add a Phase with enabled=True.")
    for kind in (int, float):
        starts = [phase.start for phase in phases if isinstance(phase.start, kind)]
        if any(early >= late for early, late in pairwise(starts)):
            raise ValueError(f"Each phase must start after the one before, but got {starts}.")
    return phases


@dataclass(frozen=True)
class Position:
    """Where a step lies in a schedule."""

    index: int
    """The phase's place in the schedule, or -1 before the first one."""
    phase: Phase
    mask_step: int | None
    """The step that chose the masks in force, or None if there are none."""


@dataclass(frozen=True)
class Timeline:
    """A schedule with every start as a step."""

    phases: tuple[Phase, ...]
    starts: tuple[int, ...]

    @classmethod
    def for_trial(cls, phases: tuple[Phase, ...]) -> "Timeline":
        """For a run of a few steps that only tries the code: the first sparse phase, at once."""
        return cls((next(phase for phase in phases if phase.enabled),), (0,))

    @classmethod
    def resolve(cls, phases: tuple[Phase, ...], total_steps: int | None) -> "Timeline":
        starts = tuple(_start_step(phase, total_steps) for phase in phases)
        if any(early > late for early, late in pairwise(starts)):
            raise ValueError(
                f"In a run of {total_steps} optimizer steps the phases would start out of order, "
                f"at steps {list(starts)}. Give every start in steps, or every start as a fraction."
            )
        end = math.inf if total_steps is None else total_steps
        stops = (*starts[1:], end)
        runs = [start < min(stop, end) for start, stop in zip(starts, stops, strict=True)]
        if not any(phase.enabled and ran for phase, ran in zip(phases, runs, strict=True)):
            raise ValueError(
                f"Sparsity would never start: the run has {total_steps} optimizer steps, and the "
                f"phases start at steps {list(starts)}. Start a sparse phase earlier, or train "
                "for longer."
            )
        if not all(runs):
            warn(
                f"Phase {runs.index(False)} of the schedule will never run: the run has "
                f"{total_steps} optimizer steps, and the phases start at steps {list(starts)}."
            )
        return cls(phases, starts)

    @property
    def first_sparse_step(self) -> int:
        return next(start for start in self.starts if self.position(start).phase.enabled)

    def shares(self, total_steps: int) -> list[tuple[Phase, float]]:
        """Each phase that gets a step, the dense start included, with its fraction of the run."""
        bounds = pairwise(min(step, total_steps) for step in (0, *self.starts, total_steps))
        lengths = (end - start for start, end in bounds)
        stretches = zip((BEFORE_FIRST_PHASE, *self.phases), lengths, strict=True)
        return [(phase, steps / total_steps) for phase, steps in stretches if steps > 0]

    def position(self, step: int) -> Position:
        """Where `step` lies. A frozen phase inherits the mask of a sparse phase before it."""
        phases, chosen = (*self.phases, BEFORE_FIRST_PHASE), None
        index = place = bisect_right(self.starts, step) - 1
        while has_masks(phase := phases[place]):
            chosen = self.starts[place]
            if phase.mask_interval is not None:
                chosen = step - (step - chosen) % phase.mask_interval
                break
            step = chosen - 1
            place = bisect_right(self.starts, step) - 1
        return Position(index, phases[index], chosen)


def step_at(fraction: float, total_steps: int) -> int:
    return math.floor(round(fraction * total_steps, 6))  # 0.29 * 100 is 28.999...


def _as_phase(entry: Phase | Mapping[str, Any]) -> Phase:
    if isinstance(entry, Phase):
        return entry
    if not isinstance(entry, Mapping) or "start" not in entry:
        raise TypeError(
            f"A schedule holds Phase objects or mappings with a 'start', not {entry!r}."
        )
    for key in entry:
        check_choice("phase key", key, (known.name for known in fields(Phase)))
    return Phase(**entry)


def _start_step(phase: Phase, total_steps: int | None) -> int:
    if isinstance(phase.start, int) or phase.start == 0:
        return int(phase.start)
    if total_steps is None:
        raise ValueError(
            f"A phase starts at {phase.start:.0%} of the run, but the run's length is unknown. "
            "Set the trainer's max_steps or the session's total_steps, or give a schedule whose "
            "starts are steps."
        )
    return step_at(phase.start, total_steps)
