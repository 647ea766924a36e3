"""What `layers="auto"` takes in a run from scratch that ends dense.

Sparsity costs little in attention, and several times more in the first block than in any other.
"""

from dataclasses import replace

from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.selection import FIRST_BLOCK, NOT_SELECTED, Decision


def select_later_blocks(model: nn.Module, decisions: list[Decision]) -> list[Decision]:
    """`decisions` are those of "auto". Whatever is excluded or cannot be converted stays so."""
    attention = structure.find_attention_projections(model) - structure.find_routers(model)
    wider = [
        replace(it, target="weight", reason="")
        if it.reason == NOT_SELECTED and it.module in attention
        else it
        for it in decisions
    ]
    first = structure.find_first_blocks(model)
    later = [
        replace(it, target=None, reason=FIRST_BLOCK) if it.target and it.module in first else it
        for it in wider
    ]
    return later if any(it.target for it in later) else wider
