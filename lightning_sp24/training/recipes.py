"""Named sets of defaults, which scale with the length of the run."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_sp24.training.schedule import Phase, step_at

LONGEST_WARM_UP = 1000
"""In steps. A run that counts on early stopping can name a length that it will never reach."""

ASSUMED_STEPS = 10_000
"""What a run of unknown length takes its masked decay from."""


@dataclass(frozen=True)
class Recipe:
    """A sparse phase between two dense ones, either of which may get no step.

    They start at fractions of the run. A run of unknown length is sparse throughout.
    """

    sparse_from: float = 0.0
    dense_from: float | None = None
    is_frozen: bool = False
    """Whether the first mask stays. Otherwise a new one is chosen at every step."""
    masked_decay: Callable[[int], float] = lambda total_steps: 0.0
    pattern: str = "transposable"
    calibrates: bool = False
    """Whether the first mask is calibrated on the steps before it."""
    forgets_pruned: bool = False
    """Whether a dense phase goes on from the masked weights, which spares it a jump in the loss."""

    def phases(self, total_steps: int | None, sparse_since: int | None = None) -> tuple[Phase, ...]:
        """A resumed run that is `sparse_since` a step stays so, whatever its new length."""
        if total_steps is None and self.dense_from is not None:
            raise ValueError(
                f"This recipe turns dense at {self.dense_from:.0%} of the run, but the run's "
                "length is unknown. Set the trainer's max_steps or the session's total_steps, or "
                "give a schedule whose starts are steps."
            )
        steps = ASSUMED_STEPS if total_steps is None else max(total_steps, 1)
        warm_up = min(step_at(self.sparse_from, steps), LONGEST_WARM_UP)
        start = 0 if total_steps is None else warm_up
        if sparse_since is not None:
            start = min(start, sparse_since)
        if self.is_frozen:
            sparse = Phase(start, "dense", mask_interval=None)
        else:
            sparse = Phase(start, masked_decay=self.masked_decay(steps))
        end = steps if self.dense_from is None else max(step_at(self.dense_from, steps), start + 1)
        return (sparse, Phase(end, enabled=False)) if end < steps else (sparse,)


def _growing_decay(total_steps: int) -> float:
    """Measured: it costs a run of 900 steps, and helps one of 10,000."""
    return 2e-4 * min(max(total_steps - 2000, 0) / 8000, 1)


DEFAULT_RECIPE = "sparse"
RECIPES = {
    "sparse": Recipe(sparse_from=0.15, masked_decay=_growing_decay),
    "speedup": Recipe(
        sparse_from=0.2, dense_from=0.85, masked_decay=_growing_decay, forgets_pruned=True
    ),
    "prune": Recipe(sparse_from=0.1, is_frozen=True, pattern="rowwise", calibrates=True),
    "keep": Recipe(is_frozen=True),
}
