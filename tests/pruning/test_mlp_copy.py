"""Which modules count as an MLP, and that a copy computes what the module does."""

import types

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from tests import models

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 1}


def find(model):
    names = {it: name for name, it in model.named_modules() if structure.is_linear(it)}
    samples = MlpSamples(model, names, Ranks(1, None), 1, torch.device("cpu"))
    return list(dict.fromkeys(samples.mlps.values()))


def family(kind, **extra):
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **SIZES, **extra)
    return transformers.AutoModel.from_config(config)


def t5():
    config = transformers.T5Config(d_model=16, d_ff=40, num_layers=1, dropout_rate=0.5)
    return transformers.T5EncoderModel(config)


@pytest.mark.parametrize(
    ("make_model", "last"),
    [
        (lambda: models.llama(mlp_bias=True), "down_proj"),
        (models.gpt2, "c_proj"),
        (lambda: family("gpt_neox"), "dense_4h_to_h"),
        (lambda: family("phi3", pad_token_id=0), "down_proj"),
        (t5, "wo"),
        (lambda: nn.Sequential(models.mlp()), "2"),
    ],
)
def test_a_copy_computes_what_the_module_does_without_dropout(make_model, last):
    model = make_model().train()
    random_state = torch.get_rng_state()
    mlp = find(model)[0]
    assert torch.get_rng_state().equal(random_state)
    assert all(module.training for module in model.modules())

    parent, _, name = mlp.last.rpartition(".")
    layers = {name: model.get_submodule(name) for name in mlp.shapes}
    weights = {
        name: it.weight if isinstance(it, nn.Linear) else it.weight.T for name, it in layers.items()
    }
    biases = {name: it.bias.data.normal_() for name, it in layers.items() if it.bias is not None}
    rows = torch.randn(5, mlp.width)
    hidden, output = mlp(rows, weights, biases)
    assert name == last
    torch.testing.assert_close(output, model.get_submodule(parent).eval()(rows))
    torch.testing.assert_close(output, layers[mlp.last](hidden))


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(16, 40), nn.Linear(40, 16), function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.down(m.up(x).relu() * x[..., :1]),
        lambda m, x: m.down(h := m.up(x).relu()) + h[..., :16],
        lambda m, x: m.down((h := m.up(x)) - h.mean(1, keepdim=True)),
        lambda m, x: m.down(m.up(x).cumsum(1)),
        lambda m, x: m.down(m.up(x) * m.up(x)),
        lambda m, x: m.down(m.up(x).detach()),
        lambda m, x: m.down(m.up(x.flatten(1, 2).mT.unflatten(2, (4, 4)))),
    ],
    ids=["reads its input", "leaks", "pools", "mixes tokens", "twice", "no gradient", "images"],
)
def test_a_module_that_does_something_else_is_left_out(function):
    assert find(Custom(lambda m, x: m.down(m.up(x).relu())))
    assert not find(Custom(function))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp[1].register_forward_hook(lambda _, __, output: -output),
        lambda mlp: mlp[2].register_forward_pre_hook(lambda _, args: -args[0]),
        lambda mlp: setattr(mlp[1], "forward", torch.tanh),
        lambda mlp: mlp.insert(1, nn.LayerNorm(40)),
    ],
    ids=["hook", "pre-hook", "patch", "other weights"],
)
def test_a_module_that_a_copy_would_not_match_is_left_out(change):
    mlp = models.mlp()
    change(mlp)
    assert not find(mlp)


def test_a_module_with_an_optional_argument_is_left_out():
    class Scaled(Custom):
        def forward(self, x, scale=1.0):
            return self.down(scale * self.up(x).relu())

    assert not find(Scaled(None))


def test_a_copy_leaves_the_modules_containers_alone():
    module = Custom(lambda m, x: m.seen.append(x) or m.down(m.up(x).relu()))
    module.seen = []
    assert find(module)
    assert not module.seen


def test_a_module_may_work_in_chunks_and_change_the_dtype():
    module = Custom(lambda m, x: torch.cat([m.down(m.up(it)) for it in x.split(8, 1)], 1).double())
    (mlp,) = find(module)
    rows, weights = torch.randn(20, 16), {"up": module.up.weight, "down": module.down.weight}
    hidden = rows @ weights["up"].T
    torch.testing.assert_close(mlp(rows, weights, {}), (hidden, hidden @ weights["down"].T))


def test_a_scripted_module_is_passed_over():
    assert len(find(nn.Sequential(models.mlp(), torch.jit.script(nn.LayerNorm(16))))) == 1


def assert_copies(model, run):
    """The copy must turn what the first layer sees in `run()` into what the last one gives."""
    mlp, seen = find(model.train())[0], {}
    layers = {name: model.get_submodule(name) for name in mlp.shapes}
    for name, layer in layers.items():
        layer.weight.data.normal_(std=0.5)
        layer.register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    model.eval()
    run()
    weights = {name: it.weight for name, it in layers.items()}
    biases = {name: it.bias for name, it in layers.items() if it.bias is not None}
    copied = mlp(seen[mlp.first][0].flatten(0, -2), weights, biases)
    torch.testing.assert_close(copied, tuple(it.flatten(0, -2) for it in seen[mlp.last]))


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("bert", {}),
        ("roberta", {"hidden_act": "relu"}),
        ("mpnet", {}),
        ("opt", {"ffn_dim": 40, "word_embed_proj_dim": 16}),
        ("bart", {"encoder_ffn_dim": 40, "decoder_layers": 0}),
    ],
)
def test_an_mlp_that_is_no_module_of_its_own_is_copied(kind, extra):
    model = family(kind, **extra)
    assert_copies(model, lambda: model(torch.randint(4, 64, (2, 5))))


def test_torchs_encoder_layer_is_copied():
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True)
    assert_copies(layer, lambda: layer(torch.randn(2, 5, 16)))


def test_a_split_mlp_takes_the_further_steps_of_its_parent():
    class Doubling(type(family("bert").encoder.layer[0])):
        def feed_forward_chunk(self, x):
            return self.output(2 * self.intermediate(x), x)

    model = family("bert")
    model.encoder.layer[0].__class__ = Doubling
    assert_copies(model, lambda: model(torch.randint(64, (2, 5))))


def test_a_split_mlp_is_left_out_for_a_hook_of_its_own_but_not_for_attentions():
    layer = (model := family("bert")).encoder.layer[0]
    layer.attention.register_forward_hook(lambda *_: None)
    assert find(model)
    layer.intermediate.register_forward_hook(lambda _, __, output: -output)
    assert not find(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + m.down(m.up(m.norm(x)).relu_()),
        lambda m, x: (m.down(m.up(2 * x).view(*x.shape[:2], 2, 20).softmax(2).flatten(2)), None),
    ],
    ids=["a norm and a residual", "reshapes"],
)
def test_what_comes_before_and_after_the_layers_does_not_matter(function):
    module = Custom(function)
    module.norm = nn.LayerNorm(16)
    assert_copies(module, lambda: module(torch.randn(2, 5, 16)))


def test_first_layers_that_read_different_inputs_are_left_out():
    class Gated(nn.Module):
        def __init__(self, change):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(16, 40), nn.Linear(16, 40), nn.Linear(40, 16)
            self.change = change

        def forward(self, x):
            return self.down(self.gate(x) * self.up(self.change(x)))

    assert find(Gated(torch.clone))
    assert not find(Gated(lambda x: x.flip(-1)))


def test_a_method_that_is_patched_in_as_liger_does_is_copied():
    def forward(self, x):
        return self.down_proj(self.gate_proj(x).tanh() * self.up_proj(x))

    mlp = (model := models.llama()).model.layers[0].mlp
    vars(mlp)["forward"] = types.MethodType(forward, mlp)
    assert_copies(model, lambda: model(torch.randint(64, (2, 5))))


def test_a_patch_that_calls_the_original_is_left_out():
    original = (mlp := models.mlp()).forward
    mlp.forward = types.MethodType(lambda self, x: original(x), mlp)
    assert not find(mlp)
