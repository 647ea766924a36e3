"""A fused MLP's values and gradients."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from lightning_sp24 import backends, convert, set_sparsity
from lightning_sp24.backends import noise
from tests import oracle

ACTIVATIONS = ["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "relu2"]


class Plain(nn.Module):
    def __init__(self, activation="gelu", bias=True, width=48, hidden=80):
        super().__init__()
        self.act = ACT2FN[activation]
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Gated(Plain):
    def __init__(self, activation="silu", bias=False, width=48, hidden=80):
        super().__init__(activation, bias, width, hidden)
        self.gate = nn.Linear(width, hidden, bias)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Joined(Plain):
    def __init__(self, activation="silu", bias=False, width=48, hidden=192):
        super().__init__(activation, bias, width, hidden)
        self.up = nn.Linear(width, 2 * hidden, bias)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


def compiled_with_checkpointing(model, device):
    return torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False),
        fullgraph=True,
        dynamic=True,
        backend="inductor" if device == "cuda" else "aot_eager",
    )


def is_fused(output):
    return len(getattr(getattr(output.grad_fn, "plan", None), "layers", ())) > 1


def results(run, model, x, upstream, autocast=True):
    noise.seek(x.device, 0, 0)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = run(x)
    leaves = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    return y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))


def data(device, *leading):
    x = torch.randn(*leading, 48, device=device).bfloat16().float()
    return x.requires_grad_(), torch.randn_like(x).bfloat16()


def masked_copy(model):
    copied = copy.deepcopy(model)
    for layer in copied.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= oracle.optimal_mask(layer.weight)
    return copied


def relative_error(actual, expected):
    return (actual.double() - expected.double()).norm() / expected.double().norm()


@pytest.mark.parametrize("fewest_outputs", [0, 1 << 30], ids=["native", "dense"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("kind", "bias"), [(Plain, True), (Gated, False), (Gated, True), (Joined, False)]
)
def test_it_is_as_accurate_as_masked_dense_layers(
    device, in_a_run, kind, bias, activation, fewest_outputs, monkeypatch, undecided
):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", fewest_outputs)
    model, (x, upstream) = kind(activation, bias).bfloat16().float().to(device), data(device, 3, 43)
    masked = masked_copy(model)
    in_a_run(model)
    fused, plain = (results(network, network, x, upstream) for network in (model, masked))
    exact = results(masked.double(), masked, x.double(), upstream, autocast=False)
    assert is_fused(fused[0])
    for ours, torchs, expected in zip(fused, plain, exact, strict=True):
        assert (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
        assert relative_error(ours, expected) <= 1.5 * relative_error(torchs, expected) + 1e-3


@pytest.mark.parametrize("kind", [Plain, Gated, Joined])
@pytest.mark.parametrize("leading", [(), (64,), (3, 43)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"pattern": "rowwise"},
        {"gradient": "dense"},
        {"weight_grad": "mvue"},
        {"fp8": True},
        {"weight_grad": "mvue", "fp8": True},
    ],
    ids=str,
)
def test_every_setting_agrees_with_the_layers(device, in_a_run, kind, leading, options):
    """With ReLU both draw the same noise, and only the layers round a product twice, for FP8."""
    model, (x, upstream) = kind("relu").to(device), data(device, *leading)
    in_a_run(model, **options)
    packing, cached = (results(model, model, x, upstream) for _ in range(2))
    one_by_one = results(lambda x: kind.forward(model, x), model, x, upstream)
    assert is_fused(packing[0])
    assert not is_fused(one_by_one[0])
    oracle.assert_same(cached, packing)
    if "weight_grad" in options:  # the block estimates the last layer's other operand
        down = 4 if kind is Plain else 3
        packing, one_by_one = (found[:down] + found[down + 1 :] for found in (packing, one_by_one))
    if kind is not Plain and "fp8" in options:
        limit = 0.2 if "weight_grad" in options else 0.05  # a few dice fall the other way
        assert max(map(relative_error, packing, one_by_one)) < limit
    else:
        oracle.assert_same(packing, one_by_one)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_new", "relu2"])
@pytest.mark.parametrize("kind", [Plain, Gated])
@pytest.mark.parametrize("is_sparse", [True, False], ids=["sparse", "dense"])
@pytest.mark.parametrize("outliers", ["tokens", "units", "gradients"])
def test_fp8_is_as_accurate_as_its_layers(device, kind, activation, is_sparse, outliers):
    model, (x, upstream) = kind(activation, bias=True).to(device), data(device, 3, 43)
    if outliers == "units":
        getattr(model, "gate", model.up).weight.data[0] *= 100
        model.up.weight.data[4] *= 100
        model.down.weight.data[:, 6] *= 100
    else:
        x.data[0, :2] *= 8
        upstream[1, 0] *= 1e6 if outliers == "gradients" else 1
    exact = (masked_copy if is_sparse else copy.deepcopy)(model).double()
    convert(model, fp8="all")
    set_sparsity(model, is_sparse)
    fused = results(model, model, x, upstream)
    one_by_one = results(lambda x: kind.forward(model, x), model, x, upstream)
    expected = results(exact, exact, x.double(), upstream, autocast=False)
    assert is_fused(fused[0])
    for ours, layers, wanted in zip(fused, one_by_one, expected, strict=True):
        part = (..., slice(8, None)) if ours.dim() < 3 else 2  # which the outliers would flush
        error, allowed = (relative_error(found[part], wanted[part]) for found in (ours, layers))
        assert error < 1.2 * allowed + 0.005


@pytest.mark.parametrize(
    ("kind", "gradient", "fp8", "compiled"),
    [
        *itertools.product([Plain, Gated], ["ste", "dense"], [False, "all"], [False]),
        (Plain, "ste", "all", True),
        (Gated, "dense", False, True),
    ],
)
def test_sparse_activations_are_packed_inside_the_block(device, kind, gradient, fp8, compiled):
    model, (x, upstream) = kind("relu2", bias=True).bfloat16().float().to(device), data(device, 130)
    exact = copy.deepcopy(model).double()

    def prune(_, inputs):
        dropped = inputs[0] * ~oracle.rowwise_mask(inputs[0])
        return inputs[0] - (dropped.detach() if gradient == "ste" else dropped)

    exact.down.register_forward_pre_hook(prune)
    convert(model, {"down": "activation"}, gradient=gradient, fp8=fp8)
    torch.compiler.reset()
    run = compiled_with_checkpointing(model, device) if compiled else model
    found = results(run, model, x, upstream)
    assert compiled or is_fused(found[0])
    assert fp8 or type(model.up) is nn.Linear
    for ours, wanted in zip(found, results(exact, exact, x.double(), upstream, False), strict=True):
        assert relative_error(ours, wanted) < (0.2 if fp8 else 0.05)


@pytest.mark.parametrize("layers", ["*", {"down": "activation"}], ids=str)
@pytest.mark.parametrize("fp8", [False, "all"])
def test_the_estimate_of_the_hidden_values_is_unbiased(device, layers, fp8):
    model, (x, upstream) = Gated().to(device), data(device, 64)

    def gradient():
        with torch.autocast(device, torch.bfloat16):
            return torch.autograd.grad(model(x), model.down.weight, upstream)[0]

    convert(model, layers, fp8=fp8)
    exact = gradient()
    convert(model, layers, fp8=fp8, weight_grad="mvue")
    draws = torch.stack([gradient() for _ in range(100)])
    assert 0.05 < relative_error(draws[0], exact) < 0.45  # a Gaussian gradient's would be 0.65
    assert relative_error(draws.mean(0), exact) < 0.05


@pytest.mark.parametrize("fp8", [False, True])
def test_the_pruned_values_are_not_saved(device, fp8):
    convert(model := Gated().to(device), fp8=fp8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results(model, model, *data(device, 256))
    assert sum(tensor.nbytes for tensor in saved if tensor.numel() == 256 * 80) == 2 * 2 * 256 * 80


@pytest.mark.parametrize("kind", [Plain, Gated, Joined])
@pytest.mark.parametrize("options", [{}, {"weight_grad": "mvue", "fp8": True}], ids=str)
def test_compiled_with_any_token_count_and_checkpointing(device, kind, options):
    torch.compiler.reset()
    convert(model := kind(bias=kind is not Joined).to(device), gradient="dense", **options)
    compiled = compiled_with_checkpointing(model, device)
    for tokens in (43, 70):
        x, upstream = data(device, 3, tokens)
        ours, eager = (results(network, model, x, upstream) for network in (compiled, model))
        assert max(map(relative_error, ours, eager)) < 2**-8


@pytest.mark.parametrize("frozen", ["x", "x gate up", "down", "gate up down", "gate"])
def test_only_what_learns_gets_a_gradient(device, in_a_run, frozen):
    model, (x, upstream) = Gated("relu").to(device), data(device, 40)
    for name in frozen.split():
        (x if name == "x" else getattr(model, name)).requires_grad_(False)
    in_a_run(model, layers=["*"])
    fused = results(model, model, x, upstream)
    assert is_fused(fused[0]) == (frozen != "gate")
    oracle.assert_same(fused, results(lambda x: Gated.forward(model, x), model, x, upstream))


def test_micro_batches_add_up(device, in_a_run):
    model, batches = Gated(bias=True).to(device), [data(device, 40) for _ in range(3)]
    in_a_run(model)
    apart = [results(model, model, *batch)[2:] for batch in batches]
    for x, upstream in batches:
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        y.backward(upstream)
    for parameter, parts in zip(model.parameters(), zip(*apart, strict=True), strict=True):
        torch.testing.assert_close(parameter.grad, sum(parts))


def test_activation_checkpointing_changes_nothing(device, in_a_run):
    model, (x, upstream) = Gated().to(device), data(device, 40)
    in_a_run(model)
    again = results(lambda x: checkpoint(model, x, use_reentrant=False), model, x, upstream)
    oracle.assert_same(again, results(model, model, x, upstream))


def test_fp32_without_autocast(device, in_a_run):
    model, (x, upstream) = Gated().to(device), data(device, 40)
    masked = masked_copy(model)
    in_a_run(model)
    fused, expected = (
        results(network, network, x, upstream, autocast=False) for network in (model, masked)
    )
    assert is_fused(fused[0])
    torch.testing.assert_close(fused, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "tokens", "options"),
    [
        (Gated, 0, {}),
        (Gated, 5, {"hidden": 36}),
        (Joined, 5, {"hidden": 80}),
        (Joined, 5, {"bias": True}),
    ],
)
def test_what_the_kernels_do_not_take_runs_layer_by_layer(device, in_a_run, kind, tokens, options):
    model = kind(**options).to(device)
    masked, x = masked_copy(model), torch.randn(tokens, 48, device=device)
    in_a_run(model)
    assert not is_fused(model(x))
    torch.testing.assert_close(model(x), masked(x), rtol=1e-4, atol=1e-4)


def test_the_checks_of_a_layer_still_apply(in_a_run):
    in_a_run(model := Plain())
    with pytest.raises(RuntimeError, match="48 input features"):
        model(torch.randn(4, 40))
    (twice_as_wide := Joined()).__class__ = Plain
    convert(twice_as_wide, "*")
    with pytest.raises(RuntimeError, match="192 input features"):
        twice_as_wide(torch.randn(4, 48))
    x = torch.randn(4, 48, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
