"""What `layers="auto"` takes in a run from scratch that ends dense.

Sparsity costs little in attention, and several times more in the first block than in any other.
"""

from dataclasses import replace

from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.selection import FIRST_BLOCK, NOT_SELECTED, Decision


def select_later_blocks(model: nn.Module, decisions: list[Decision]) -> list[Decision]:
    """The decisions of "auto", with attention added and the first block left dense."""
    attention = structure.find_attention_projections(model)
    first = structure.find_first_blocks(model)
    wider, later = [], []
    for old in decisions:
        is_added = old.reason == NOT_SELECTED and old.module in attention
        wider.append(new := replace(old, target="weight", reason="") if is_added else old)
        is_first = new.target and new.module in first
        later.append(replace(new, target=None, reason=FIRST_BLOCK) if is_first else new)
    return later if any(decision.target for decision in later) else wider
