"""Which code is run as a fused MLP, and that nothing else is."""

import copy
import functools
import importlib
import pickle
import re
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from lightning_sp24 import convert, pack_for_inference, restore
from lightning_sp24.activations import Activation
from lightning_sp24.conversion import blocks
from lightning_sp24.nn.guards import Guards
from lightning_sp24.nn.known_activations import identify
from tests import models, oracle
from tests.core.test_mlp import Gated, Joined, Plain, is_fused, masked_copy

SCALES = [1.0]


def plans(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return [node.plan for node in seen if hasattr(node, "plan")]


def fused_nodes(loss):
    return sum(len(plan.layers) > 1 for plan in plans(loss))


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=models.VOCABULARY, num_hidden_layers=2, **sizes)
    return transformers.BertForMaskedLM(config)


def phi3():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"vocab_size": models.VOCABULARY, "num_hidden_layers": 2, "pad_token_id": 0}
    return transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes))


@pytest.mark.parametrize("make", [models.llama, models.gpt2, bert, phi3])
def test_real_models_are_fused_and_compute_the_same(device, in_a_run, make):
    model, ids = make().to(device), torch.randint(models.VOCABULARY, (4, 12), device=device)
    session = in_a_run(model)
    restore(masked := copy.deepcopy(model))
    losses = []
    for network in (model, masked):
        torch.manual_seed(1)  # dropout stays in its place
        losses.append(network(ids, labels=ids).loss)
        losses[-1].backward()
    assert list(map(fused_nodes, losses)) == [2, 0]
    assert {layer.calls for layer in session.report.converted} == {1}
    torch.testing.assert_close(*losses)
    for ours, expected in zip(model.parameters(), masked.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.down(self.act((both := self.up(x).chunk(2, -1))[1]) * both[0]),
        lambda self, x: self.down(self.act((both := self.up(x).chunk(2, -1))[0]) * both[0]),
        lambda self, x: self.down(
            self.act(self.up(x).chunk(2, -1)[0]) * self.up(2 * x).chunk(2, -1)[1]
        ),
        lambda self, x: (
            self.down(self.act((both := self.up(x).chunk(2, -1))[0]) * both[1]) + self.down(both[1])
        ),
    ],
    ids=["the right gates", "one half", "two calls", "read again"],
)
def test_halves_that_are_used_otherwise_run_the_models_own_code(in_a_run, forward):
    model, x = type("Other", (Joined,), {"forward": forward})(), torch.randn(8, 48)
    expected = masked_copy(model)(x)
    in_a_run(model, layers="*")
    y = model(x)
    assert fused_nodes(y) == 0
    torch.testing.assert_close(y, expected)


class ReadsAList(Plain):
    def forward(self, x):
        return self.down(self.act(self.up(x))) * SCALES[0]


def in_sequence(*middle):
    return lambda: nn.Sequential(nn.Linear(48, 80), *middle, nn.Linear(80, 48))


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (in_sequence(nn.ReLU(inplace=True), nn.Dropout(0.0), nn.Identity()), 1),
        (lambda: nn.Sequential(*in_sequence(nn.GELU())(), nn.GELU(), *in_sequence(nn.SiLU())()), 2),
        (lambda: nn.Sequential(Plain(), nn.GELU(), nn.Linear(48, 48), nn.GELU(), Gated()), 2),
    ],
)
def test_each_mlp_in_a_sequence_is_fused(in_a_run, make, count):
    model, x = make(), torch.randn(8, 48)
    expected = masked_copy(model)(x)
    in_a_run(model, layers=lambda name, module: True)
    y = model(x)
    assert fused_nodes(y) == count
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("name", ACT2FN)
def test_the_table_of_activations_agrees_with_their_values(name):
    magnitudes = torch.logspace(-3, 6, 64, dtype=torch.float64)
    x, module = torch.cat((-magnitudes, magnitudes)), ACT2FN[name].double()
    matches = [kind for kind in Activation if module(x).allclose(kind.of(x), 1e-8, 1e-8)]
    assert [identify(module, Guards())] == (matches or [None])


def known_class(name):
    library, _, name = name.partition(".")
    if library == "diffusers":
        return pytest.importorskip("diffusers.models.attention").FeedForward(32)
    family = name.removesuffix("MLP")
    config = getattr(transformers, family + "Text" * (family == "Gemma3") + "Config")
    code = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    return getattr(code, name)(config(hidden_size=32, intermediate_size=48, num_attention_heads=4))


@pytest.mark.parametrize("name", [name for name in blocks._BLOCKS if "liger" not in name])
def test_a_description_computes_what_its_class_does(name):
    module, x = known_class(name), torch.randn(2, 8, 32)
    described = blocks.description(type(module).forward)
    assert described.__module__ == blocks.__name__
    oracle.assert_same(described(module, x), module(x))


def test_a_known_class_whose_library_has_changed_it_is_read_as_it_is(monkeypatch):
    def forward(self, x):
        return x + self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    model, x = known_class("transformers.LlamaMLP"), torch.randn(8, 32)
    code = forward.__code__.replace(co_qualname="LlamaMLP.forward")
    monkeypatch.setattr(type(model).forward, "__code__", code)
    convert(model)
    assert fused_nodes(model(x)) == 1
    torch.testing.assert_close(model(x), forward(model, x))


@pytest.mark.parametrize("is_bound", [False, True], ids=["class", "instance"])
@pytest.mark.parametrize(
    ("name", "product", "activation"),
    [
        ("LigerSwiGLUMLP", "_swiglu_dispatch", "silu"),
        ("LigerGEGLUMLP", "LigerGELUMulFunction.apply", "gelu_pytorch_tanh"),
    ],
)
def test_an_mlp_that_liger_has_patched_is_fused(name, product, activation, is_bound):
    """Liger's kernels need a GPU, so this has its classes' outline around torch's functions."""
    calls = []

    def kernel(gate, up):
        calls.append(1)
        return ACT2FN[activation](gate) * up

    liger = {"__name__": "liger_kernel.transformers", "nn": nn, "_swiglu_dispatch": kernel}
    liger["LigerGELUMulFunction"] = SimpleNamespace(apply=kernel)
    body = f"return self.down_proj({product}(self.gate_proj(x), self.up_proj(x)))"
    exec(f"class {name}(nn.Module):\n def forward(self, x): {body}", liger)
    model, x = known_class("transformers.LlamaMLP"), torch.randn(8, 32)
    if is_bound:
        model.forward = liger[name].forward.__get__(model)
    else:
        model.__class__ = liger[name]
    convert(model)
    outputs = [model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)]
    assert (fused_nodes(outputs[0]), calls) == (1, [])
    outputs.append(copy.deepcopy(model)(x))
    with model.up_proj.register_forward_hook(lambda *_: None):
        outputs.append(model(x))
    restore(model)
    torch.testing.assert_close(outputs, [model(x)] * 4)
    assert len(calls) == 3


def test_attention_is_known_while_it_runs_transformers_own_forward(monkeypatch):
    block = models.llama().model.layers[0]
    attention, cls = block.self_attn, type(block.self_attn)
    forward = cls.forward
    assert blocks.is_known_attention(attention)
    assert not blocks.is_known_attention(block.mlp)
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", functools.wraps(forward)(lambda *args: forward(*args)))
        assert not blocks.is_known_attention(attention)
    attention.forward = attention.forward
    assert not blocks.is_known_attention(attention)


def doubled(module, args, output):
    return 2 * output


def test_a_global_hook_sees_every_layer_for_as_long_as_it_is_there(in_a_run):
    in_a_run(model := Plain())
    x, seen = torch.randn(8, 48), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    assert seen == [model.up, model.act, model.down, model]
    assert is_fused(model(x))


def test_copies_and_the_finished_model_keep_no_trace_of_it(in_a_run):
    model, x = Gated(), torch.randn(8, 48)
    attributes = set(vars(model))
    session = in_a_run(model)
    expected = model(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    session.finish(prune=True)
    for network in (*copies, model):
        assert set(vars(network)) == attributes
        torch.testing.assert_close(network(x), expected)


class Graphs:
    """A compiler backend that counts the fused MLPs in each graph."""

    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        self.counts, self.backend = [], backend

    def __call__(self, graph, inputs):
        code = "".join(
            module.code for module in graph.modules() if isinstance(module, torch.fx.GraphModule)
        )
        plans = re.findall(r"block_forward\((.*)", code)
        self.counts.append(sum(plan.count("Layer(") > 1 for plan in plans))
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)


@pytest.mark.parametrize("make", [models.llama, bert])
def test_compiled_blocks_share_one_fused_graph(device, make):
    model, ids = make().to(device).eval(), torch.randint(models.VOCABULARY, (4, 12), device=device)
    report, graphs = convert(model, fp8="all"), Graphs()

    def results():
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    expected = results()
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.compile(backend=graphs, fullgraph=True)
    # The graph adds up an input's gradients in another order, and FP8 then rounds otherwise.
    for ours, eager in zip(results(), expected, strict=True):
        assert (ours - eager).norm() < 0.1 * eager.norm() + 1e-4
    assert graphs.counts == [1]
    assert {(layer.calls, layer.fusion) for layer in report.converted} == {(2, "fused")}


def with_lora():
    return peft.get_peft_model(Gated(), peft.LoraConfig(target_modules=["up"], use_dora=True))


def with_a_hook():
    (model := Gated()).act.register_forward_hook(doubled)
    return model


def patched():
    model = Plain()
    model.forward = model.forward
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_lora, "its adapters are not plain LoRA"),
        (with_a_hook, "a hook is registered inside it"),
        (patched, "Plain.forward is not a known MLP: another tool has replaced it"),
        (ReadsAList, "ReadsAList.forward is not a known MLP: it uses `SCALES`"),
        (in_sequence(nn.GELU(), nn.Dropout(0.5)), "more than a known activation"),
        (lambda: Plain(hidden=60), "the kernels do not take their sizes"),
    ],
)
def test_the_report_says_why_an_mlp_runs_layer_by_layer(make, reason):
    report = convert(model := make())
    model(torch.randn(8, 48))
    assert all(reason in layer.fusion for layer in report.converted)
    assert reason in str(report)


@pytest.mark.parametrize("activation", ["gelu", "gelu-approximate", "geglu", "linear-silu"])
def test_diffusers_feed_forward_is_fused_around_a_plain_activation(device, activation):
    attention = pytest.importorskip("diffusers.models.attention")
    model = attention.FeedForward(48, activation_fn=activation).to(device).bfloat16()
    report, x = convert(model, "*"), torch.randn(3, 8, 48, device=device).bfloat16()
    restore(masked := copy.deepcopy(model).double())
    torch.testing.assert_close(model(x).double(), masked(x.double()), rtol=0.02, atol=0.01)
    assert is_fused(model(x)) == (activation != "geglu")
    assert "ModuleList" not in str(report)
    model.net[1].p = 1.0
    assert model(x).equal(model.net[2].bias.expand_as(x))


def test_packing_unfuses_only_what_it_packs():
    convert(model := nn.Sequential(Gated(), Gated()).bfloat16())
    with pytest.warns(Warning, match="padded"):
        pack_for_inference(model, "0.*")
    assert "forward" not in vars(model[0])
    assert is_fused(model[1](torch.randn(8, 48).bfloat16()))


def test_restoring_a_converted_model_leaves_no_trace():
    attributes = set(vars(model := Gated()))
    convert(model)
    assert is_fused(model(torch.randn(8, 48)))
    assert set(vars(model._replicate_for_data_parallel())) == attributes | {"_is_replica"}
    restore(model)
    assert set(vars(model)) == attributes
