"""A cached plan is never used for a call that it does not fit."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import Sparse24Linear
from tests import oracle
from tests.strategies import LAYOUTS, lay_out


@pytest.fixture
def warm(device):
    """A layer and an input for which a plan has been made."""
    options = {"device": device, "dtype": torch.bfloat16}
    layer, x = Sparse24Linear(24, 40, **options), torch.randn(9, 24, **options)
    layer(x).sum().backward()
    return layer, x


def test_checks_still_run_after_a_call_that_passed_them(warm):
    layer, x = warm
    for bad, message in (
        (x[:, :20], "24 input features"),
        (x.half(), "dtype"),
        (x.to("meta"), "is on"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer(bad)
    layer.bias = nn.Parameter(layer.bias[:-1])
    with pytest.raises(RuntimeError, match="bias"):
        layer(x)


def test_the_same_shapes_in_another_layout(warm):
    layer, x = warm
    expected, weight = layer(x), layer.weight.detach()
    for layout in LAYOUTS:
        layer.weight = nn.Parameter(lay_out(weight, layout))
        layer.bias = nn.Parameter(lay_out(layer.bias.detach()[None], layout)[0])
        oracle.assert_same(layer(lay_out(x, layout)), expected)


def test_a_change_of_what_needs_a_gradient(warm):
    layer, x = warm
    masked = (layer.weight * oracle.optimal_mask(layer.weight)).detach().float().requires_grad_()
    wide = x.float().requires_grad_(), masked, layer.bias.detach().float().requires_grad_()
    exact = torch.autograd.grad(F.linear(*wide).sum(), wide)
    leaves = x, layer.weight, layer.bias
    for learner, expected in zip(leaves, exact, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is learner).grad = None
        layer(x).sum().backward()
        torch.testing.assert_close(learner.grad, expected.bfloat16())
        assert all(leaf.grad is None for leaf in leaves if leaf is not learner)


def test_a_change_of_autocast(warm):
    layer, x = warm
    with torch.autocast(x.device.type, torch.float16):
        assert layer(x).dtype == torch.float16
    assert layer(x).dtype == torch.bfloat16
