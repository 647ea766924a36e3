"""What flows back through a sparsified tensor."""

from enum import StrEnum
from typing import Self

from lightning_sp24.errors import check_choice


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
        check_choice("gradient", value, ("ste", "dense", "sparse", "24dense", "24sparse"))
        return cls(value.removeprefix("24"))  # as xformers spells them
