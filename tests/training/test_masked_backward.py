"""The backward pass under a frozen row-wise mask, which has the operands of "speedup"."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F

from lightning_sp24.backends import devices
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.plan import make_plan
from lightning_sp24.rules import Rule
from tests import oracle
from tests.core.test_mlp import Gated, Plain, relative_error
from tests.training.test_speedup import data, decoder, dropped, session_for, step, top


def pruned(model):
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data = top(weight.data.flatten(0, -2)).view(weight.shape)
    return model


def gradients(model, *inputs, upstream):
    """The output, and the gradients of the input and of the trained parameters."""
    x = inputs[0].detach().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        y = model(x, *inputs[1:])
    leaves = [weight for weight in model.parameters() if weight.requires_grad]
    return y, *torch.autograd.grad(y, (x, *leaves), upstream.to(y.dtype))


@pytest.mark.parametrize("how", ["fused", "layers", "compiled", "adapted"])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_gated_mlp_prunes_its_inner_gradients(device, how, fp8):
    model, (x, upstream) = pruned(Gated()).to(device), data(device)
    gate, up = model.gate(x), model.up(x)
    y = model.down(F.silu(gate) * up)
    slopes = torch.autograd.grad(y, (gate, up), upstream)
    exact = slopes[0] @ model.gate.weight + slopes[1] @ model.up.weight
    expected = top(slopes[0]) @ model.gate.weight + top(slopes[1]) @ model.up.weight

    if how == "layers":
        model.act.register_forward_hook(lambda *_: None)
    elif how == "compiled":
        torch.compiler.reset()
        model.compile(backend="aot_eager")
    elif how == "adapted":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["gate", "down"]))
    backend = "native" if device == "cuda" else "auto"
    session, optimizer = session_for(model, recipe="keep", backend=backend, fp8=fp8)
    with session:
        found = step(model, optimizer, x, upstream)
    assert relative_error(found[0], y) < (0.1 if fp8 else 0.01 if device == "cuda" else 1e-6)
    assert relative_error(found[1], expected) < (0.17 if fp8 else 0.05 if x.is_cuda else 1e-3)
    assert relative_error(found[1], expected) < 0.8 * relative_error(found[1], exact)
    assert session.stats["sp24/sparse_flops"] == pytest.approx(5 / 6 if how == "adapted" else 8 / 9)
    stat = session.stats["sp24/gradient_dropped_energy"]
    assert stat == pytest.approx(dropped(*slopes), rel=0.1 if fp8 else 0.02)


@pytest.mark.parametrize(("activation", "weight_grad"), [("gelu", None), ("relu2", "exact")])
def test_forward_is_the_models_and_wgrad_is_unbiased(device, activation, weight_grad):
    model, (x, upstream) = pruned(Plain(activation, bias=False)).to(device), data(device)
    x /= 10  # where GELU is a straight line, so the gradient is Gaussian
    y, grad_x, *exact = gradients(copy.deepcopy(model), x, upstream=upstream)
    session, optimizer = session_for(model, recipe="keep", weight_grad=weight_grad)
    with session:
        step(model, optimizer, x, upstream)  # which brings the verdicts
        draws = [gradients(model, x, upstream=upstream) for _ in range(16)]
    assert relative_error(draws[0][0], y) < 0.01
    assert (relative_error(draws[0][1], grad_x) < 0.02) == (activation == "gelu")
    for place, (weight, whole) in enumerate(zip(model.parameters(), exact, strict=True), 2):
        found, expected = torch.stack([draw[place] for draw in draws]), whole * (weight != 0)
        oracle.assert_same(found[0] != 0, weight != 0)
        once, mean = (relative_error(part, expected) for part in (found[0], found.mean(0)))
        assert once < 0.02 if weight_grad else mean < 0.4 * once


@pytest.mark.parametrize("fp8", [False, True])
def test_experts_get_gradients_near_the_exact_ones(device, fp8):
    experts = pruned(decoder("experts").model.layers[0].mlp.experts).to(device)
    x, upstream = torch.randn(2, 700, 64, device=device)
    inputs = x, *torch.rand(700, 4, device=device).topk(2)[::-1]
    y, grad_x, *exact = gradients(experts, *inputs, upstream=upstream)
    exact = map(torch.mul, exact, (weight != 0 for weight in experts.parameters()))
    with session_for(experts, recipe="keep", fp8=fp8)[0]:
        found = gradients(experts, *inputs, upstream=upstream)
    errors = list(map(relative_error, found, (y, grad_x, *exact)))
    assert errors[0] < 0.12
    assert 0.05 < min(errors[1:]) < max(errors) < 0.55


@pytest.mark.parametrize(
    ("entry", "inputs", "tokens", "estimates"),
    [
        (devices.HOPPER, 1024, 2048, True),
        (devices.HOPPER, 768, 2048, False),
        (devices.HOPPER, 1024, 64, False),
        (devices.AMPERE, 1024, 2048, False),
    ],
    ids=["large", "narrow", "small", "not Hopper"],
)
def test_wgrad_is_estimated_only_where_that_is_faster(
    entry, inputs, tokens, estimates, c_calls, force
):
    force(entry)
    x = torch.Size((tokens, inputs)), torch.bfloat16, torch.device("cpu"), True
    gemms = LayerConfig.parse("weight", Rule.ROWWISE_ABS, "dense", "auto").gemms(
        True, "forward+auto+wgrad"
    )
    request = gemms, "auto", False, False, False, (torch.Size((1024, inputs)), *x[1:]), None
    planned = make_plan(x, None, True, None, False, None, (), request).layers[0].gemms
    assert planned.masks_gradient_of("weight")
    assert bool(planned.wgrad.sparse) == estimates
