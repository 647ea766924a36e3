"""What `layers="auto"` takes under the recipes that are there for speed."""

from dataclasses import replace
from enum import Enum

from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.selection import FIRST_BLOCK, NOT_SELECTED, Decision


class Reach(Enum):
    MLPS = "MLPs"
    BLOCKS = "MLPs and attention"
    LATER_BLOCKS = "MLPs and attention, but for the first block"

    def apply(self, model: nn.Module, decisions: list[Decision]) -> list[Decision]:
        """`decisions` are those of "auto". Whatever is excluded or cannot be converted stays so."""
        if self is Reach.MLPS:
            return decisions
        attention = structure.find_attention_projections(model) - structure.find_routers(model)
        wider = [
            replace(it, target="weight", reason="")
            if it.reason == NOT_SELECTED and it.module in attention
            else it
            for it in decisions
        ]
        first = structure.find_first_blocks(model) if self is Reach.LATER_BLOCKS else set()
        later = [
            replace(it, target=None, reason=FIRST_BLOCK) if it.target and it.module in first else it
            for it in wider
        ]
        return later if any(it.target for it in later) else wider
