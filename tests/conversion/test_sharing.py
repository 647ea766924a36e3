"""A known attention's query, key and value run as one block, and nothing else does."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sp24 import backends, convert
from lightning_sp24.backends import noise
from lightning_sp24.conversion.blocks import readers_of_argument
from tests import models, oracle
from tests.backends.test_program import assert_two_well_formed
from tests.conversion.test_families import FAMILIES
from tests.conversion.test_fusion import plans
from tests.core.test_mlp import relative_error
from tests.nn.test_adapters import RECIPES, adapt, in_16_bits


def step(model, batch, backward=torch.autograd.grad):
    """How many blocks of three siblings ran, and the loss followed by its gradients."""
    torch.manual_seed(1)
    noise.seek(model.device, 0, 0)
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
    joint = sum(len(plan.last_layers) == 3 for plan in plans(loss))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = backward(loss, trained, allow_unused=True)
    return joint, [loss, torch.cat([part.flatten() for part in gradients if part is not None])]


def one_by_one(model, batch):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        joint, results = step(model, batch)
    assert joint == 0
    return results


@pytest.mark.parametrize("options", [{}, {"fp8": True, "weight_grad": "mvue"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3", "bert", "vit"])
def test_the_block_gives_the_results_of_its_layers(device, family, options):
    model, batch = FAMILIES[family].make().to(device), FAMILIES[family].batch()
    convert(model, "*.attention.self" if family == "bert" else "*.[qkv]_proj", **options)
    joint, found = step(model, batch)
    assert joint == 2
    # The input's gradients are added in another order, and the next block's FP8 magnifies that.
    assert max(map(relative_error, found, one_by_one(model, batch))) < (0.05 if options else 0.01)


@pytest.mark.parametrize(
    "change",
    [
        lambda attention: attention.k_proj.register_forward_hook(lambda *_: None),
        lambda attention: attention.v_proj.weight.requires_grad_(False),
        lambda attention: attention.k_proj.sp24.switch(False),
        lambda attention: setattr(attention, "q_proj", nn.Linear(32, 32)),
    ],
)
def test_layers_that_are_watched_or_differ_run_one_by_one(change):
    model, batch = models.llama(num_hidden_layers=1), FAMILIES["llama"].batch()
    convert(model, "*.self_attn")
    change(model.model.layers[0].self_attn)
    joint, found = step(model, batch)
    assert joint == 0
    oracle.assert_same(found, one_by_one(model, batch))


def test_backward_may_run_under_a_dispatch_mode(device):
    model, batch = models.llama().to(device), FAMILIES["qwen2"].batch()
    convert(model, "*.self_attn", fp8=True)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    def watched(*args, **kwargs):
        with Watching():
            return torch.autograd.grad(*args, **kwargs)

    # The norms then take their gradients in plain torch, which rounds its fp32 sums otherwise.
    found, expected = step(model, batch, watched)[1], step(model, batch)[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("dropout", [None, 0, 0.2])
@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_each_pass_is_one_c_call(run_of, c_calls, monkeypatch, options, dropout):
    monkeypatch.setattr(backends, "FEWEST_OUTPUTS", 0)
    model = models.llama(num_hidden_layers=1, attention_bias=True)
    if dropout is not None:
        in_16_bits(adapt(model, ["q_proj", "v_proj"], lora_dropout=dropout))
    attention, rotary = model.model.layers[0].self_attn, model.model.rotary_emb
    attention.o_proj = nn.Identity()
    run_of(model, layers="all", **options)
    x = torch.randn(2, 24, 32, requires_grad=True)
    c_calls.clear()
    with torch.autocast("cpu", torch.bfloat16):
        y, _ = attention(x, rotary(x, torch.arange(24)[None]), None)
    y.sum().backward()
    assert_two_well_formed(c_calls)


def straight(self, x):
    return x.shape, self.a(x), self.b(x).view(x.size(0), -1), self.c(x)


def written(self, x):
    return self.a(x), x.neg_(), self.b(x)


def rebound(self, x):
    x = self.a(x)
    return self.b(x)


def crossed(self, x, memory=None):
    return self.a(x), self.b(x) if memory is None else self.b(memory)


def with_more(self, x):
    return self.a(x), self.b(x, 1), self.c(x)


@pytest.mark.parametrize("forward", [straight, written, rebound, crossed, with_more])
def test_only_calls_that_surely_get_the_argument_count(forward):
    module = type("Module", (nn.ModuleDict,), {"forward": forward})(dict.fromkeys("abc"))
    assert readers_of_argument(module) == ("x", list("abc" if forward is straight else "a"))


@pytest.mark.parametrize("known", [False, True])
def test_a_sibling_sees_a_write_that_leaves_no_trace(known):
    attention = models.llama().model.layers[0].self_attn
    layers = attention if known else nn.ModuleDict(attention.named_children())
    convert(layers, "*", fp8=True)
    x = torch.randn(8, layers.q_proj.in_features, requires_grad=True) * 2
    layers.q_proj(x)
    x.data.mul_(-1)
    oracle.assert_same(layers.k_proj(x), layers.k_proj(x.clone()))
