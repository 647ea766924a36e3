"""A short run that passes through every phase of a long one."""

import contextlib
import io
import itertools
import warnings
from typing import NamedTuple

from benchmarks.models import adamw
from benchmarks.recipes.pretraining import Pretraining, Scale, build
from lightning_sp24 import Sparse24Session, Sparse24Warning

SHORTEST_RUN = 40
SHORTEST_PHASE = 4
"""Enough to compile, to be timed and to be profiled."""
_TINY = Scale(64, 2, vocabulary=64)


class Stretch(NamedTuple):
    """One phase: its steps in the short run, and its fraction of the long one."""

    steps: range
    share: float


class ShortRun(NamedTuple):
    steps: int
    stretches: list[Stretch]

    @classmethod
    def standing_for(cls, setting: Pretraining, total_steps: int) -> "ShortRun":
        """A phase that is too short to time even in the long run is left out."""
        lengths = {
            phase: len(steps)
            for phase, steps in steps_by_phase(setting, total_steps).items()
            if len(steps) >= SHORTEST_PHASE
        }
        steps = min(SHORTEST_RUN, total_steps)
        while True:
            with contextlib.suppress(ValueError):  # a schedule in steps may need a longer run
                short = steps_by_phase(setting, steps)
                if all(len(short.get(phase, ())) >= SHORTEST_PHASE for phase in lengths):
                    break
            steps = min(2 * steps, total_steps)
        whole = sum(lengths.values())
        return cls(steps, [Stretch(short[phase], lengths[phase] / whole) for phase in lengths])


def steps_by_phase(setting: Pretraining, total_steps: int) -> dict[int, range]:
    """The phases that a session plans for a tiny model. The one before the first has index -1."""
    if setting.options is None:
        return {0: range(total_steps)}
    model = build(_TINY, setting, 0)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore", Sparse24Warning)
        session = Sparse24Session(model, adamw(model), total_steps=total_steps, **setting.options)
        with session:
            assert session._run is not None
            starts = session._run.timeline.starts
    bounds = itertools.pairwise(min(step, total_steps) for step in (0, *starts, total_steps))
    return {phase: range(*ends) for phase, ends in enumerate(bounds, -1) if ends[0] < ends[1]}
