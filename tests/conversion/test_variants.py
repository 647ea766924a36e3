"""Variants of an MLP, made before or after converting, against a model that is not converted."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from transformers.activations import ACT2FN

from lightning_sp24 import convert, restore
from tests.conversion.test_fusion import Graphs, doubled, fused_nodes
from tests.core.test_mlp import masked_copy

HERE = sys.modules[__name__]
SCALE, FLAGS, activate = 2, [True], F.gelu


class Mlp(nn.Module):
    """With a part of each kind that the tracer reads."""

    is_residual = True

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.norm, self.act, self.extra, self.scale = nn.LayerNorm(16), nn.GELU(), None, 0.5
        self.middle = nn.Sequential(nn.Dropout(0.0), nn.Identity())

    def hidden(self, x):
        return self.act(self.gate(x)) * self.up(x)

    def forward(self, x):
        y = self.down(self.middle(self.hidden(self.norm(x)))) * self.scale
        if self.extra is not None:
            y = self.extra(y)
        return x + 2 * y if self.is_residual and self.training else y


class Function(nn.Module):
    def forward(self, x):
        return activate(x)


class Nothing(nn.Module):
    def forward(self, x):
        return None


class Counter(nn.Module):
    """Changes its parent while that runs."""

    def __init__(self, parent):
        super().__init__()
        self.parents = [parent]

    def forward(self, x):
        self.parents[0].scale += 1
        return x


class Twice(nn.Module):
    def forward(self, x):
        return x + x


class CalledOtherwise(nn.GELU):
    def __call__(self, x):
        return -super().__call__(x)


class Skipping(nn.Sequential):
    def __iter__(self):
        return (module for module in super().__iter__() if torch.rand(()) < 0.5)


def core(self, x):
    return self.down(self.act(self.up(x)))


def own_gelu(x):
    return F.gelu(x) if FLAGS[0] else F.relu(x)


def checks_a_class(self, x):
    return x if x.__class__.__name__ == "Tensor" else self.down(self.hidden(x))


def keeps_hidden(self, x):
    self.kept = self.act(self.up(x))
    return self.down(self.kept)


def adds_in_place(self, x):
    y = alias = self.down(self.act(self.up(x)))
    y += x
    return alias


def catches(self, x):
    try:
        return self.down(self.act(self.up(x))) + self.up(x)
    except RuntimeError:
        return x


def reads_twice(self, x):
    hidden = self.act(self.up(x))
    return self.down(hidden) + self.down(hidden * hidden)


def overwrites_its_input(self, x):
    x = self.norm(x)
    gate = self.gate(x)
    F.relu(x, inplace=True)
    return self.down(self.act(gate) * self.up(x))


def put(path, value):
    """Sets an attribute of the model. A function makes its value, from the model."""

    def change(model, _):
        parent, _, name = path.rpartition(".")
        made = value(model) if getattr(value, "__name__", "") == "<lambda>" else value
        setattr(model.get_submodule(parent), name, copy.deepcopy(made) if made is value else made)

    return change


def patch(target, name, value):
    return lambda _, monkeypatch: monkeypatch.setattr(target, name, value, raising=False)


def forward(function):
    return patch(Mlp, "forward", function)


def both(*changes):
    return lambda *args: [change(*args) for change in changes]


def call(path, method, *args):
    return lambda model, _: getattr(model.get_submodule(path), method)(*args)


def reorder(model, _):
    model.norm.add_module("0", model.norm._modules.pop("0"))


def reload(model, monkeypatch):
    monkeypatch.setattr(Mlp.hidden, "__code__", (lambda self, x: self.up(x)).__code__)


def retune(model, _):
    model.act.act.keywords["approximate"] = "none"


def wrap(cls):
    original = cls.forward
    return patch(cls, "forward", functools.wraps(original)(lambda *args: 2 * original(*args)))


def named(name):
    return put("act", lambda _: ACT2FN[name])


def nothing(*_):
    pass


def variant(change, fused=0, start=nothing):
    """`fused` counts the MLPs if the change comes first. Afterwards only the values matter."""
    return start, change, fused


VARIANTS = {
    "as it is": variant(nothing, 1),
    # Attributes and flags
    "a number": variant(put("scale", 3), 1),
    "a number that learns": variant(put("scale", nn.Parameter(torch.tensor(0.5)))),
    "a flag": variant(put("is_residual", False), 1),
    "a flag of the class": variant(patch(Mlp, "is_residual", False), 1),
    "a property": variant(patch(Mlp, "is_residual", property(lambda self: self.scale > 1))),
    "evaluation": variant(call("", "eval")),
    # Activations
    "tanh's GELU": variant(put("act.approximate", "tanh"), 1),
    "ReLU in place": variant(put("act", nn.ReLU(inplace=True)), 1),
    "squared ReLU": variant(named("relu2"), 1),
    "another activation": variant(put("act", nn.Tanh())),
    "a capped ReLU": variant(put("act", nn.Hardtanh(0, 65504.0))),
    "a threshold": variant(put("act.threshold", 0.5), 0, put("act", nn.Threshold(0.0, 0.0))),
    "a slope": variant(put("act.negative_slope", 0.5), 0, put("act", nn.LeakyReLU(0.0))),
    "a random slope": variant(put("act", nn.RReLU())),
    "a wrapped function": variant(put("act.act", F.relu), 1, named("gelu")),
    "a wrapped function's keyword": variant(retune, 1, named("gelu_pytorch_tanh")),
    "a constant": variant(put("act.precomputed_constant", 2.0), 0, named("gelu_accurate")),
    "a global function": variant(patch(HERE, "activate", F.silu), 1, put("act", Function())),
    "one's own function": variant(patch(HERE, "activate", own_gelu), 0, put("act", Function())),
    "torch's function": variant(patch(F, "gelu", lambda x, **_: x.tanh())),
    "the activation's class": variant(wrap(nn.GELU)),
    "another class's forward": variant(patch(nn.GELU, "forward", nn.Tanh.forward)),
    "the activation's type": variant(put("act.__class__", nn.Tanh)),
    "the activation's call": variant(put("act.__class__", CalledOtherwise)),
    "the activation's forward": variant(put("act.forward", torch.sin)),
    # Other modules
    "dropout between": variant(put("middle.0.p", 0.5)),
    "a norm between": variant(call("middle", "append", nn.LayerNorm(32))),
    "dropout's class": variant(wrap(nn.Dropout)),
    "identity's class": variant(wrap(nn.Identity)),
    "the container's class": variant(wrap(nn.Sequential)),
    "a container that skips": variant(put("middle", Skipping(nn.Identity(), nn.Tanh()))),
    "a container's order": variant(
        reorder, 1, put("norm", nn.Sequential(nn.LayerNorm(16), nn.Tanh()))
    ),
    "dropout behind": variant(put("extra", nn.Dropout(0.5)), 1),
    "a module of one's own behind": variant(put("extra", Twice()), 1),
    "a module that changes its parent": variant(put("norm", lambda model: Counter(model))),
    "a hook that changes the parent": variant(
        lambda model, _: model.norm.register_forward_hook(lambda *_: setattr(model, "scale", 9))
    ),
    # Layers
    "a forward hook": variant(call("up", "register_forward_hook", doubled)),
    "a pre-hook": variant(call("act", "register_forward_pre_hook", lambda _, args: -args[0])),
    "a backward hook": variant(
        call("down", "register_full_backward_hook", lambda _, grads, __: (2 * grads[0],))
    ),
    "no bias": variant(put("up.bias", None)),
    "a parametrised bias": variant(
        lambda model, _: parametrize.register_parametrization(model.up, "bias", nn.Tanh())
    ),
    "one layer for two": variant(put("up", lambda model: model.gate)),
    "a layer of another kind": variant(put("down", nn.AdaptiveAvgPool1d(16))),
    "a restored layer": variant(lambda model, _: restore(model.up), 1),
    "a layer hidden by the class": variant(patch(Mlp, "act", staticmethod(torch.sin))),
    # Code
    "a helper method": variant(patch(Mlp, "hidden", lambda self, x: F.silu(self.up(x))), 1),
    "a helper of the instance": variant(put("hidden", lambda model: model.up.forward)),
    "reloaded code": variant(reload),
    "a subclass": variant(put("__class__", type("Sub", (Mlp,), {"forward": core})), 1),
    "a decorator": variant(wrap(Mlp)),
    "the factors reversed": variant(
        forward(lambda self, x: self.down(self.up(x) * F.gelu(self.gate(x), approximate="tanh"))), 1
    ),
    "two MLPs": variant(
        forward(lambda self, x: self.down(self.act(self.gate(self.down(F.relu(self.up(x))))))), 2
    ),
    "no activation": variant(forward(lambda self, x: self.down(self.up(x)))),
    "a gate of another input": variant(
        forward(lambda self, x: self.down(self.act(self.gate(x)) * self.up(x * x)))
    ),
    "a test for None": variant(
        both(
            put("extra", Nothing()),
            forward(lambda self, x: x if self.extra(x) is None else self.down(self.hidden(x))),
        )
    ),
    "a test of identity": variant(
        both(
            put("extra", nn.Flatten()),
            forward(lambda self, x: x if self.extra(x) is x else self.down(self.hidden(x))),
        )
    ),
    "a test of equality": variant(
        both(
            put("extra", lambda model: model.act),
            forward(lambda self, x: x if self.extra == self.act else self.down(self.hidden(x))),
        )
    ),
    "a test of emptiness": variant(
        both(
            put("extra", nn.Sequential()),
            forward(lambda self, x: self.down(self.hidden(x)) if self.extra else x),
        )
    ),
    "a test of a class": variant(forward(checks_a_class)),
    "a global number": variant(
        patch(HERE, "SCALE", 3), 0, forward(lambda self, x: self.down(self.hidden(x)) * SCALE)
    ),
    "a mutable global": variant(forward(lambda self, x: self.down(self.hidden(x)) * FLAGS[0])),
    "a global helper": variant(forward(lambda self, x: core(self, x))),
    "a stored tensor": variant(forward(keeps_hidden)),
    "a sum in place": variant(forward(adds_in_place)),
    "a caught error": variant(forward(catches)),
    "a value read twice": variant(forward(reads_twice)),
    "an overwritten input": variant(
        forward(overwrites_its_input), start=call("gate", "requires_grad_", False)
    ),
}
# Compiling takes seconds, so only these run under Dynamo too: an attribute, an item, a type, code.
COMPILED = ("a number", "a forward hook", "the activation's type", "a decorator")


def outcome(run, model):
    """Of several calls, as a variant may keep state or draw numbers."""
    torch.manual_seed(1)
    x = (torch.randn(3, 8, 16) * 3).requires_grad_()
    y = sum(run(batch) for batch in x)
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    return y, *torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True)


def models(start, monkeypatch):
    """Both have weights that are 2:4 already, so converting the first changes no value."""
    model = masked_copy(Mlp())
    pair = model, copy.deepcopy(model)
    for network in pair:
        start(network, monkeypatch)
    return pair


def assert_same(run, model, plain):
    found = outcome(run, model)
    torch.testing.assert_close(found, outcome(plain, plain), rtol=1e-4, atol=1e-3)
    return fused_nodes(found[0]) // 3


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_fused_only_if_it_is_proven(name, monkeypatch):
    start, change, fused = VARIANTS[name]
    model, plain = models(both(start, change), monkeypatch)
    convert(model, "*")
    assert assert_same(model, model, plain) == fused


@pytest.mark.parametrize(
    ("name", "compiles"),
    [*((name, False) for name in VARIANTS), *((name, True) for name in COMPILED)],
)
def test_a_later_change_is_honoured(name, compiles, monkeypatch):
    start, change, _ = VARIANTS[name]
    model, plain = models(start, monkeypatch)
    convert(model, "*")
    run = torch.compile(model, backend=(graphs := Graphs("eager"))) if compiles else model
    assert_same(run, model, plain)
    assert not compiles or graphs.counts == [1]
    for network in (model, plain):
        change(network, monkeypatch)
    assert_same(run, model, plain)
