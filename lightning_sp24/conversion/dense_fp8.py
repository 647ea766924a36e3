"""Which of the layers that stay dense `fp8="all"` runs in FP8."""

from collections.abc import Iterable

from torch import nn

from lightning_sp24.backends.base import FP8_LINE
from lightning_sp24.conversion.selection import FIRST_BLOCK, NOT_SELECTED, Decision
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights.store import features


def eligible(model: nn.Module, decisions: Iterable[Decision]) -> list[nn.Module]:
    """Heads, routers, and whatever is excluded or cannot be converted keep their precision.

    So do stacks that were never selected, as nothing has checked that we can run them.
    """
    return [
        decision.module
        for decision in decisions
        if decision.reason == FIRST_BLOCK or (decision.reason == NOT_SELECTED and decision.is_spare)
        if not isinstance(decision.module, SparseLayer)
        and not any(size % FP8_LINE for size in features(decision.module))
    ]
