"""An exact forward pass, with only wgrad sparse, or dgrad too."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import backends
from tests import oracle
from tests.core.test_mlp import (
    Gated,
    Plain,
    compiled_with_checkpointing,
    data,
    is_fused,
    relative_error,
    results,
)
from tests.core.test_mvue_and_fp8 import gradients, rounded

GEMMS = ["wgrad", "dgrad+wgrad"]
LAYERS = {
    "linear": lambda: nn.Linear(48, 32),
    "bf16": lambda: nn.Linear(48, 32).bfloat16(),
    "conv1d": lambda: Conv1D(32, 48),
}


def layer_and_data(device, kind="linear", tokens=38):
    x, upstream = (torch.randn(tokens, n, device=device).bfloat16() for n in (48, 32))
    return LAYERS[kind]().to(device), x.requires_grad_(), upstream


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("fp8", [False, "all"])
@pytest.mark.parametrize("gemms", GEMMS)
def test_each_gemm_multiplies_what_it_says(device, in_a_run, gemms, fp8, kind):
    """With every other token's gradient zero, the estimate has nothing to drop."""
    layer, x, upstream = layer_and_data(device, kind)
    upstream[1::2] = 0
    (report,) = in_a_run(layer, gemms=gemms, fp8=fp8).report
    weight, inputs, grad = (matrix.detach().double() for matrix in (layer.matrix, x, upstream))
    for_dgrad = oracle.rowwise_mask(weight.t()).t() if "dgrad" in gemms else 1
    if fp8:
        weight, inputs = (rounded(matrix, torch.float8_e4m3fn) for matrix in (weight, inputs))
        grad = rounded(grad, torch.float8_e5m2, 2)
    expected = inputs @ weight.t() + layer.bias, grad @ (weight * for_dgrad), grad.t() @ inputs
    ours = gradients(layer, layer, x, upstream)
    for result, exact in zip(ours, (*expected, upstream.double().sum(0)), strict=True):
        assert relative_error(result, exact) < 0.006
    assert (report.calls, report.backend) == (1, "native" if device == "cuda" else "reference")


@pytest.mark.parametrize("fp8", [False, "all"])
def test_wgrad_is_a_noisy_estimate_with_the_right_mean(device, in_a_run, fp8):
    layer, x, upstream = layer_and_data(device)
    in_a_run(layer, gemms="wgrad", fp8=fp8)
    draws = torch.stack([gradients(layer, layer, x, upstream)[2] for _ in range(200)])
    exact = upstream.double().t() @ x.double()
    assert relative_error(draws[0], exact) > 0.5
    assert relative_error(draws.mean(0), exact) < (0.11 if fp8 else 0.07)  # the noise leaves 0.05


@pytest.mark.parametrize("kind", [Plain, Gated])
@pytest.mark.parametrize("fp8", [False, "all"])
@pytest.mark.parametrize("gemms", GEMMS)
def test_a_fused_mlp_agrees_with_its_layers_and_the_dense_model(device, in_a_run, gemms, fp8, kind):
    model, (x, upstream) = kind("relu", bias=False).to(device), data(device, 3, 44)
    upstream[:, 1::2] = x.data[:, 1::2] = 0  # which makes the estimate of either operand exact
    exact = copy.deepcopy(model).double()
    in_a_run(model, gemms=gemms, fp8=fp8)
    fused = results(model, model, x, upstream)
    one_by_one = results(lambda x: kind.forward(model, x), model, x, upstream)
    expected = results(exact, exact, x.double(), upstream, autocast=False)
    assert is_fused(fused[0])
    assert max(map(relative_error, fused, one_by_one)) < (0.08 if fp8 else 0.01)
    assert relative_error(fused[0], expected[0]) < (0.08 if fp8 else 0.01)
    if gemms == "wgrad":  # rounding moves some inputs of the ReLU across zero
        assert max(map(relative_error, fused, expected)) < (0.3 if fp8 else 0.1)


@pytest.mark.parametrize(
    ("kind", "gemms", "fp8"),
    [
        (Gated, "wgrad", False),
        (Plain, "dgrad+wgrad", "all"),
        (lambda: nn.Linear(48, 48).bfloat16(), "wgrad", False),
        (lambda: Conv1D(48, 48), "wgrad", False),
    ],
)
def test_compiled_with_any_token_count_and_checkpointing(device, in_a_run, kind, gemms, fp8):
    torch.compiler.reset()
    report = in_a_run(model := kind().to(device), gemms=gemms, fp8=fp8).report
    compiled = compiled_with_checkpointing(model, device)
    for tokens in (43, 70):
        x, upstream = data(device, 3, tokens)
        ours = results(compiled, model, x, upstream)
        assert all(layer.calls for layer in report)
        assert max(map(relative_error, ours, results(model, model, x, upstream))) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("gemms", GEMMS)
def test_a_layer_that_is_too_small_stays_exact_and_says_so(in_a_run, gemms, monkeypatch, undecided):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 1 << 30)
    layer, x, upstream = layer_and_data("cuda")
    (report,) = in_a_run(layer, gemms=gemms).report
    with pytest.warns(Warning, match="no speed-up"):
        _, grad_x, grad_weight, _ = gradients(layer, layer, x, upstream)
    assert relative_error(grad_x, upstream.double() @ layer.weight.double()) < 0.006
    assert relative_error(grad_weight, upstream.double().t() @ x.double()) < 0.006
    assert report.backend == "dense"
