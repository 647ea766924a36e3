"""Named sets of defaults, which scale with the length of the run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_sp24.training.schedule import Phase, step_at

ASSUMED_STEPS = 10_000
"""What a run of unknown length takes its masked decay from."""


@dataclass(frozen=True)
class Recipe:
    """A dense start, a main phase, and a tail without masks. Any may get no step.

    They start at fractions of the run. A run of unknown length has no dense start. A checkpoint
    stores these values, so a run ends under those that it began with.
    """

    name: str
    sparse_from: float = 0.0
    longest_start: int = 1000
    """The most steps of the dense start, as a run that stops early may be far shorter."""
    gemms: str | None = None
    """The sparse GEMMs of the main phase."""
    tail_from: float | None = None
    """Where the tail starts, if anywhere. With 0 it takes the place of the main phase."""
    tail_gemms: str | None = None
    """The sparse GEMMs of the tail. None makes it dense."""
    is_frozen: bool = False
    """Whether the first mask stays. Otherwise a new one is chosen at every step."""
    masked_decay: float = 0.0
    """The decay of a long run. Measured: it costs a run of 900 steps, and helps one of 10,000."""
    pattern: str = "transposable"
    calibrates: bool = False
    """Whether the first mask is calibrated on the steps before it."""
    forgets_pruned: bool = False
    """Whether the tail goes on from the masked weights, which spares it a jump in the loss."""
    takes_attention: bool = False
    """Whether layers="auto" takes attention too."""
    frozen_gemms: str | None = "forward+auto+wgrad"
    """The sparse GEMMs under a frozen mask, such as that of a weight that was 2:4 already."""

    def frozen_phase(self, start: int = 0) -> Phase:
        return Phase(start, "dense", mask_interval=None, gemms=self.frozen_gemms)

    def phases(self, total_steps: int | None, begun: Sequence[int] = ()) -> tuple[Phase, ...]:
        """A resumed run keeps the phases that have `begun` at these steps, whatever its length."""
        if total_steps is None and self.tail_from:
            raise ValueError(
                f"This recipe drops its masks at {self.tail_from:.0%} of the run, but the run's "
                "length is unknown. Set the trainer's max_steps or the session's total_steps, or "
                "give a schedule whose starts are steps."
            )
        steps = ASSUMED_STEPS if total_steps is None else max(total_steps, 1)
        start = min(step_at(self.sparse_from, steps), self.longest_start) if total_steps else 0
        start = min([start, *begun[:1]])
        if self.tail_from == 0:
            return (Phase(start, gemms=self.tail_gemms),)
        if self.is_frozen:
            main = self.frozen_phase(start)
        else:
            decay = self.masked_decay * min(max(steps - 2000, 0) / 8000, 1)
            main = Phase(start, masked_decay=decay, gemms=self.gemms)
        end = steps if self.tail_from is None else max(step_at(self.tail_from, steps), start + 1)
        end = min([end, *begun[1:2]]) if self.tail_from else end
        tail = Phase(end, enabled=self.tail_gemms is not None, gemms=self.tail_gemms)
        return (main, tail) if end < steps else (main,)

    def with_exact_wgrad(self) -> "Recipe":
        def exact(gemms: str | None) -> str | None:
            return "dgrad" if gemms == "wgrad" else gemms and gemms.removesuffix("+wgrad")

        main, tail, frozen = map(exact, (self.gemms, self.tail_gemms, self.frozen_gemms))
        return replace(self, gemms=main, tail_gemms=tail, frozen_gemms=frozen)


_DECAY = 2e-4
# Enough to tell whether sparse steps are faster, and too few to slow the run.
_TIMING_STEPS = 20

DEFAULT_RECIPE = "sparse"
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("sparse", 0.15, masked_decay=_DECAY),
        Recipe(
            "speedup", 0.1, _TIMING_STEPS, "auto+wgrad", forgets_pruned=True, takes_attention=True
        ),
        Recipe("dense", gemms="none", takes_attention=True),
        Recipe("prune", 0.1, is_frozen=True, pattern="rowwise", calibrates=True),
        Recipe("keep", is_frozen=True),
    )
}
SPARSE_IN_FP8 = replace(RECIPES["sparse"], longest_start=_TIMING_STEPS, gemms="forward+dgrad+wgrad")
ACTIVATION_SPEEDUP = Recipe("speedup", 0.2, gemms="auto", tail_from=0.85)
"""Activations that the user names are pruned however dense they are, so the model needs a tail."""
