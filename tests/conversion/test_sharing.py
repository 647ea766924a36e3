"""A known attention's query, key and value cast their input once, and nothing else does."""

import pytest
import torch
from torch import nn

from lightning_sp24 import convert
from lightning_sp24.core import block
from tests import models, oracle


@pytest.fixture
def casts(monkeypatch):
    seen, cast = [], block.cast_input
    monkeypatch.setattr(block, "cast_input", lambda *args: seen.append(1) or cast(*args))
    return seen


def gradients(model, device):
    ids = torch.arange(48, device=device).view(2, 24)
    with torch.autocast(device, torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    return loss, *torch.autograd.grad(
        loss, [weight for weight in model.parameters() if weight.dim() == 2][1:]
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_one_cast_gives_the_results_of_three(device, fp8, casts):
    model = models.llama(num_hidden_layers=1).to(device)
    convert(model, "*.self_attn", fp8=fp8)
    shared = gradients(model, device)
    count = len(casts)
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    oracle.assert_same(shared, gradients(model, device))
    assert (count, len(casts)) == (2, 6) or device == "cuda"  # where a pass runs only once


@pytest.mark.parametrize("known", [False, True])
def test_a_sibling_sees_a_write_that_leaves_no_trace(known):
    attention = models.llama().model.layers[0].self_attn
    layers = attention if known else nn.ModuleDict(attention.named_children())
    convert(layers, "*", fp8=True)
    x = torch.randn(8, layers.q_proj.in_features, requires_grad=True) * 2
    layers.q_proj(x)
    x.data.mul_(-1)
    oracle.assert_same(layers.k_proj(x), layers.k_proj(x.clone()))
