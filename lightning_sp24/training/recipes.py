"""Named sets of defaults, which scale with the length of the run."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_sp24.training.schedule import Phase, step_at

CALIBRATION_STEPS = 8
CALIBRATION_TOKENS_PER_STEP = 16_384
"""For each layer and rank. It bounds what calibration adds to a step with a large batch."""

LONGEST_WARM_UP = 1000
"""In steps. A run that counts on early stopping can name a length that it will never reach."""

ASSUMED_STEPS = 10_000
"""What a run of unknown length takes its mask interval and masked decay from."""


@dataclass(frozen=True)
class Recipe:
    """Four stretches: dense, a moving mask, a frozen mask, and dense again.

    The last three start at shares of the run, and one that gets no step is left out. A run of
    unknown length is sparse from the start, and stays in its first sparse stretch.
    """

    sparse_from: float = 0.0
    frozen_from: float | None = None
    dense_from: float | None = None
    mask_interval: Callable[[int], int] = lambda total_steps: 1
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
                "length is unknown. Set the trainer's max_steps, or give a schedule whose starts "
                "are steps."
            )
        steps = ASSUMED_STEPS if total_steps is None else max(total_steps, 1)
        warm_up = min(step_at(self.sparse_from, steps), LONGEST_WARM_UP)
        sparse = 0 if total_steps is None else warm_up
        if sparse_since is not None:
            sparse = min(sparse, sparse_since)
        dense = steps if self.dense_from is None else step_at(self.dense_from, steps)
        dense = max(dense, sparse + 1)
        frozen = dense
        if self.frozen_from is not None and self.frozen_from <= self.sparse_from:
            frozen = sparse
        elif self.frozen_from is not None and total_steps is not None:
            frozen = min(step_at(self.frozen_from, steps), dense)

        interval, decay = self.mask_interval(steps), self.masked_decay(steps)
        stretches = (
            (Phase(sparse, mask_interval=interval, masked_decay=decay), frozen),
            (Phase(frozen, "dense", mask_interval=None), dense),
            (Phase(dense, enabled=False), steps),
        )
        return tuple(phase for phase, end in stretches if phase.start < end)


def calibration_steps(total_steps: int | None) -> int:
    """A short run keeps most of its steps for recovering."""
    if total_steps is None:
        return CALIBRATION_STEPS
    return min(CALIBRATION_STEPS, max(total_steps // 4, 1))


def _growing_decay(total_steps: int) -> float:
    """Measured: it costs a run of 900 steps, and helps one of 10,000."""
    return 2e-4 * min(max(total_steps - 2000, 0) / 8000, 1)


DEFAULT_RECIPE = "sparse"
RECIPES = {
    "sparse": Recipe(sparse_from=0.15, masked_decay=_growing_decay),
    "speedup": Recipe(
        sparse_from=0.2, dense_from=0.85, masked_decay=_growing_decay, forgets_pruned=True
    ),
    "prune": Recipe(sparse_from=0.1, frozen_from=0.1, pattern="rowwise", calibrates=True),
    "keep": Recipe(frozen_from=0.0),
}
