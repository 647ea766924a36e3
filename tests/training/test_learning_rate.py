"""The warning of a learning rate at which pruned weights cannot recover."""

import pytest
import torch

from lightning_sp24 import Sparse24Session
from tests import models


@pytest.mark.parametrize(
    ("kind", "rate", "recipe", "warns"),
    [
        (torch.optim.AdamW, 1e-7, "prune", True),
        (torch.optim.AdamW, 2e-5, "prune", False),
        (torch.optim.SGD, 1e-7, "prune", False),
        (torch.optim.AdamW, 1e-7, "sparse", False),
    ],
)
def test_only_a_peak_rate_far_below_the_weights_size_warns(kind, rate, recipe, warns, recwarn):
    optimizer = kind((model := models.llama()).parameters(), rate)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # it starts at 0
    with Sparse24Session(model, optimizer, total_steps=100, recipe=recipe):
        messages = [str(warning.message) for warning in recwarn]
    assert any("far too low" in text and "about 4e-05" in text for text in messages) == warns
