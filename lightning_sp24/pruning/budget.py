"""How many steps and tokens calibration and refitting take."""

from collections.abc import Sequence
from typing import TypeVar

_Batch = TypeVar("_Batch")

CALIBRATION_STEPS = 8
CALIBRATION_STEPS_TO_REFIT = 32
"""Refitting an MLP wants more tokens than a Gram matrix does."""
CALIBRATION_TOKENS = 131_072
"""The most that a layer counts on one rank, which bounds the cost with large batches."""
REFIT_STEPS = 400


def calibration_steps(total_steps: int | None, refits: bool) -> int:
    """How many steps to calibrate on. A short run keeps most of its steps for recovering."""
    if total_steps is None:
        return CALIBRATION_STEPS
    fewest = min(CALIBRATION_STEPS, max(total_steps // 4, 1))
    return max(fewest, min(total_steps // 10, CALIBRATION_STEPS_TO_REFIT)) if refits else fewest


def refit_steps(total_steps: int | None) -> int:
    """A refit takes no more steps than the run has, so that it cannot dominate a short run."""
    return REFIT_STEPS if total_steps is None else min(total_steps, REFIT_STEPS)


# ---- In one shot ----

MOST_TOKENS = 524_288
MOST_BATCHES = 1024
"""Reading stops at whichever comes first, so the batches may be endless."""
MOST_BYTES = 8 << 30
"""Recovery holds its batches in memory, and repeats them if there are more tokens to go."""
GRADIENT_TOKENS = 16_384
GRADIENT_BATCHES = 64
MOST_INPUTS = 32_768
"""A layer with that many has a Gram matrix of 4 GiB, and solving takes several times that."""
SAMPLE_LENGTH = 1024
_FEWEST_TOKENS, _USUAL_TOKENS = 4096, 262_144


def split_held_out(batches: Sequence[_Batch]) -> tuple[Sequence[_Batch], Sequence[_Batch]]:
    """The batches to fit on, and the last few to score on. A single one serves for both."""
    held_out = min(max(len(batches) // 16, 1), 8, len(batches) - 1)
    return batches[: len(batches) - held_out], batches[-held_out:]


def oneshot_tokens(most_inputs: int, device_type: str) -> int:
    """How much text to calibrate on when that is ours to choose. A CPU gets less work."""
    per_input = 8 if device_type == "cpu" else 64
    return min(max(per_input * most_inputs, _FEWEST_TOKENS), _USUAL_TOKENS)


def oneshot_refit_steps(device_type: str) -> int:
    return REFIT_STEPS // 4 if device_type == "cpu" else REFIT_STEPS
