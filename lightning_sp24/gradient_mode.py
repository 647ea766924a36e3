"""What flows back through a sparsified tensor."""

from enum import StrEnum
from typing import Self

from lightning_sp24.errors import check_choice

_SPELLINGS = {
    "ste": "ste",
    "dense": "dense",
    "sparse": "sparse",
    "24dense": "dense",
    "24sparse": "sparse",
}


class GradientMode(StrEnum):
    """With M the mask and G the gradient that arrives at the sparsified tensor."""

    STE = "ste"
    """G, so pruned entries keep learning and can return."""
    DENSE = "dense"
    """M * G in an ordinary tensor."""
    SPARSE = "sparse"
    """M * G packed under the same mask. A parameter receives it as an ordinary tensor."""

    @classmethod
    def parse(cls, value: str) -> Self:
        check_choice("gradient", value, _SPELLINGS)
        return cls(_SPELLINGS[value])
