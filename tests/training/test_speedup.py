"""The "speedup" and "dense" recipes, whose model is the plain dense one."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_sp24 import Phase, Sparse24Session
from lightning_sp24.training import sparse_operands
from tests import models, oracle
from tests.callbacks import runs
from tests.core.test_mlp import Gated, Plain, relative_error
from tests.training import loops


def session_for(model, steps=4, **options):
    optimizer = models.standing_still(model.parameters())
    options = {"recipe": "speedup", "log_every_n_steps": 1} | options
    return Sparse24Session(model, optimizer, total_steps=steps, **options), optimizer


def step(model, optimizer, x, upstream, call=None):
    """The output, and the input's gradient."""
    x = x.detach().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        y = (call or model)(x)
    y.backward(upstream.to(y.dtype))
    optimizer.step()
    optimizer.zero_grad()
    return y.detach(), x.grad


def data(device):
    return torch.randn(2, 256, 48, device=device).bfloat16().float()


def top(matrix):
    return matrix * oracle.rowwise_mask(matrix)


def dropped(*matrices):
    whole = sum(matrix.square().sum() for matrix in matrices)
    return float(1 - sum(top(matrix).square().sum() for matrix in matrices) / whole)


@pytest.mark.parametrize("how", ["fused", "layers", "compiled"])
def test_a_gated_mlp_prunes_its_inner_gradients(device, how):
    model, (x, upstream) = Gated().to(device), data(device)
    gate, up = model.gate(x), model.up(x)
    y = model.down(F.silu(gate) * up)
    slopes = torch.autograd.grad(y, (gate, up), upstream)
    expected = top(slopes[0]) @ model.gate.weight + top(slopes[1]) @ model.up.weight

    session, optimizer = session_for(model, backend="native" if device == "cuda" else "auto")
    if how == "layers":
        model.act.register_forward_hook(lambda *_: None)
    elif how == "compiled":
        torch.compiler.reset()
        model.compile(backend="aot_eager")
    with session:
        found = step(
            model, optimizer, x, upstream, lambda x: checkpoint(model, x, use_reentrant=False)
        )
    assert relative_error(found[0], y) < (0.01 if device == "cuda" else 1e-6)
    assert relative_error(found[1], expected) < (0.05 if device == "cuda" else 1e-3)
    assert session.stats["sp24/sparse_flops"] == pytest.approx(5 / 9)
    stat = session.stats["sp24/gradient_dropped_energy"]
    assert stat == pytest.approx(dropped(*slopes), rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "fraction"), [(512, 0), (1024, 1 / 3)])
def test_a_narrow_layer_does_not_repay_packing_its_gradient(inputs, fraction):
    layer = nn.Linear(inputs, 64, device="cuda")
    session, optimizer = session_for(layer)
    with session:
        step(layer, optimizer, *(torch.randn(256, n, device="cuda") for n in (inputs, 64)))
    assert session.stats["sp24/sparse_flops"] == pytest.approx(fraction)


def test_gradients_that_are_not_sparse_become_exact(device):
    model, (x, upstream) = Plain("gelu").to(device), data(device)
    x /= 10  # where GELU is a straight line, so the gradient is Gaussian
    exact = step(model, models.standing_still(model.parameters()), x, upstream)
    session, optimizer = session_for(model)
    with session:
        first, second = (step(model, optimizer, x, upstream) for _ in range(2))
    assert relative_error(first[1], exact[1]) > 0.2
    assert relative_error(second[1], exact[1]) < 0.01
    assert session.stats["sp24/sparse_flops"] == pytest.approx(2 / 6)
    assert session.stats["sp24/gradient_dropped_energy"] == 0


def test_relu_prunes_its_hidden_values_only_while_they_are_sparse(device, monkeypatch):
    monkeypatch.setattr(sparse_operands, "_CHECK_INTERVAL", 2)
    model, (x, upstream) = Plain("relu2").to(device), data(device)
    plain, pruned = copy.deepcopy(model), []
    session, optimizer = session_for(model, steps=6)
    with session:
        for bias in (-0.2, -0.2, 2.0, 2.0, -0.2, -0.2):
            for network in (model, plain):
                nn.init.constant_(network.up.bias, bias)
            hidden = plain.act(plain.up(x))
            y = step(model, optimizer, x, upstream)[0]
            errors = [relative_error(y, plain.down(kept)) for kept in (top(hidden), hidden)]
            pruned.append(bool(errors[0] < errors[1]))
            assert session.stats["sp24/sparse_flops"] >= (4 / 6 if pruned[-1] else 2 / 6)
            with torch.no_grad():
                oracle.assert_same(model(x), plain(x))
    assert pruned == [False, True, True, False, False, True]


def test_a_few_large_tokens_do_not_hide_dense_hidden_values():
    model, (x, upstream) = Plain("relu"), data("cpu")
    nn.init.constant_(model.up.bias, 1.0)
    x[:, 0], model.up.weight.data[:, 0], model.up.weight.data[3, 0] = 0, 0, 1e4
    x[0, 0], (session, optimizer) = 1, session_for(model)
    with session:
        first, second = (step(model, optimizer, x, upstream)[0] for _ in range(2))
    oracle.assert_same(second, first)


def test_mlps_of_one_shape_decide_together():
    model, (x, upstream) = nn.Sequential(Plain("relu2"), Plain("relu2")), data("cpu")
    nn.init.constant_(model[1].up.bias, 2.0)
    session, optimizer = session_for(model)
    with session:
        first, second = (step(model, optimizer, x, upstream)[0] for _ in range(2))
    oracle.assert_same(second, first)
    assert len(session.state_dict()["sparse_operands"]) == 2


@pytest.mark.parametrize("kind", ["squared ReLU", "experts"])
def test_an_evaluation_inside_a_step_is_plain(kind):
    model = decoder(kind)
    expected, (session, optimizer) = runs.logits(model.eval()), session_for(model, fp8="all")
    with session:
        for _ in range(2):
            model.train()(**runs.probe()).loss.backward()
            oracle.assert_same(runs.logits(model.eval()), expected)
            optimizer.step()


def decoder(kind):
    torch.manual_seed(0)
    if kind == "SwiGLU":
        return models.llama(intermediate_size=64)
    sizes = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_size": 64, "intermediate_size": 128, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "experts":
        config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=4)
        return transformers.MixtralForCausalLM(config)
    return transformers.ArceeForCausalLM(transformers.ArceeConfig(**sizes))


@pytest.mark.parametrize("make_run", runs.RUNS.values())
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SwiGLU", {"recipe": "speedup"}),
        ("SwiGLU", {"recipe": "dense", "fp8": "all", "layers": "mlp"}),
        ("squared ReLU", {"recipe": "speedup", "fp8": "all"}),
        ("experts", {"recipe": "speedup", "fp8": "all"}),
    ],
    ids=str,
)
def test_a_run_is_plain_between_steps_and_resumes_exactly(
    make_run, kind, options, device, tmp_path
):
    model, plain = decoder(kind), decoder(kind).to(device)

    def check(_):
        plain.load_state_dict(model.state_dict())
        oracle.assert_same(runs.logits(model), runs.logits(plain))
        assert all(weight.all() for weight in model.parameters())

    is_wrapped = device == "cuda" and make_run is runs.HuggingFaceRun  # in autocast
    whole = make_run(model, tmp_path / "whole", 10, device, not is_wrapped and check, **options)
    whole.fit()
    resumed = make_run(decoder(kind), tmp_path / "resumed", 10, device, **options)
    resumed.fit(whole.checkpoint(4))
    oracle.assert_same(runs.weights(resumed.model), runs.weights(model))
    runs.assert_same_state(*(run.state(run.checkpoint(10)) for run in (resumed, whole)))
    assert not whole.callback.summary().is_sparse
    assert (whole.callback.stats["sp24/sparse_flops"] > 0.33) == (options["recipe"] == "speedup")
    assert "Sparse24" not in repr(model)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("fp8", [False, "all"])
def test_experts_get_gradients_near_the_exact_ones(device, activation, fp8):
    experts = decoder("experts").model.layers[0].mlp.experts.to(device)
    experts.act_fn = transformers.activations.ACT2FN[activation]
    x, upstream = torch.randn(2, 700, 64, device=device)
    routing = torch.rand(700, 4, device=device).topk(2)[::-1]

    def gradients():
        leaves = x.requires_grad_(), *experts.parameters()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            y = experts(x, *routing)
        return y, *torch.autograd.grad(y, leaves, upstream)

    exact, (session, optimizer) = gradients(), session_for(experts, fp8=fp8)
    with session:
        for _ in range(2):
            found = gradients()
            for weight, gradient in zip(experts.parameters(), found[2:], strict=True):
                weight.grad = gradient
            optimizer.step()
    assert session.stats["sp24/sparse_flops"] == pytest.approx((5 + (activation == "relu2")) / 9)
    errors = list(map(relative_error, found, exact))
    assert errors[0] < 0.12
    assert 0.01 < min(errors[1:]) < max(errors) < 0.55


def test_dense_has_the_exact_gradients_through_fused_blocks():
    exact, model = decoder("SwiGLU"), decoder("SwiGLU")
    exact(**runs.probe()).loss.backward()
    with session_for(model, recipe="dense")[0] as session:
        model(**runs.probe()).loss.backward()
    assert {layer.fusion for layer in session.report() if ".mlp." in layer.name} == {"fused"}
    torch.testing.assert_close(*([it.grad for it in net.parameters()] for net in (model, exact)))


@pytest.mark.parametrize("options", [{"schedule": [Phase(0)]}, {"weight_grad": "mvue"}], ids=str)
def test_dense_refuses_what_asks_for_sparsity(options):
    with pytest.raises(ValueError, match="has no sparse GEMM"):
        session_for(loops.network(), recipe="dense", **options)
