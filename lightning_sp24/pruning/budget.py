"""How many steps and tokens calibration and refitting take."""

CALIBRATION_STEPS = 8
CALIBRATION_STEPS_TO_REFIT = 32
"""Refitting an MLP wants more tokens than a Gram matrix does."""
CALIBRATION_TOKENS = 131_072
"""For each layer and rank. It bounds what calibration adds to steps with a large batch."""
REFIT_STEPS = 400


def calibration_steps(total_steps: int | None, refits: bool) -> int:
    """A short run keeps most of its steps for recovering."""
    if total_steps is None:
        return CALIBRATION_STEPS
    fewest = min(CALIBRATION_STEPS, max(total_steps // 4, 1))
    return max(fewest, min(total_steps // 10, CALIBRATION_STEPS_TO_REFIT)) if refits else fewest


def refit_steps(total_steps: int | None) -> int:
    """No more than the run has, so that a short run is not spent on them."""
    return REFIT_STEPS if total_steps is None else min(total_steps, REFIT_STEPS)
