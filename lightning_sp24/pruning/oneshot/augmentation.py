"""Varying token ids, [sequences, length], so that a fit to little text holds on other text too.

The dense model supplies the targets, so the result need not make sense.
"""

import torch
from torch import Tensor


def vary_starts(sequences: Tensor, seed: int = 0) -> Tensor:
    """Rotates every other sequence, since a model treats its first token apart."""
    count, length = sequences.shape
    draws = torch.Generator().manual_seed(seed)
    shifts = torch.randint(length, (count, 1), generator=draws, device="cpu").to(sequences.device)
    shifts[(seed + 1) % 2 :: 2] = 0
    return sequences.gather(1, (torch.arange(length, device=shifts.device) + shifts) % length)


def distinct_tokens(sequences: Tensor) -> Tensor:
    return sequences.flatten().bincount().nonzero()[:, 0].to(sequences.dtype)


def replace_some(sequences: Tensor, tokens: Tensor, share: float, seed: int = 0) -> Tensor:
    """Draws a share of the places evenly from `tokens`, as text says little about rare ones."""
    draws, shape = torch.Generator().manual_seed(seed), sequences.shape
    is_kept = torch.rand(shape, generator=draws, device="cpu") >= share
    others = tokens[torch.randint(len(tokens), shape, generator=draws, device="cpu")]
    return sequences.where(is_kept, others)
