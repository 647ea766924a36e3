import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import convert, pack_for_inference, restore
from tests import oracle

SETTINGS = {"quantise": False}


class Initialised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight)


class Spelled(nn.Linear):
    def forward(self, x):
        y = torch.matmul(x, self.weight.transpose(0, 1))
        if self.bias is not None:
            y += self.bias
        return y


class Delegating(Spelled):
    def forward(self, x):
        """Nothing of its own."""
        return super().forward(x)


class Functional(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, weight=self.weight, bias=self.bias)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cls", [Initialised, Spelled, Delegating, Functional])
def test_a_subclass_that_is_a_linear_map_converts_and_gets_its_class_back(cls, bias):
    layer, x = cls(64, 64, bias), torch.randn(3, 64)
    weight, rng = layer.weight.detach().clone(), torch.get_rng_state()
    convert(layer)
    assert torch.equal(rng, torch.get_rng_state())
    assert torch.equal(weight, layer.weight)
    assert convert(layer, "all").converted

    expected = F.linear(x, weight * oracle.optimal_mask(weight), layer.bias)
    for it in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(it(x), expected)
        restore(it)
        assert type(it) is cls
        torch.testing.assert_close(it(x), expected)
    pack_for_inference(layer.bfloat16())
    restore(layer)
    assert type(layer) is cls


def plain(self, x):
    return F.linear(x, self.weight, self.bias)


def with_hook(self, *args):
    nn.Linear.__init__(self, *args)
    self.register_forward_hook(lambda layer, inputs, output: 2 * output)


def with_mask(self, *args):
    nn.Linear.__init__(self, *args)
    self.register_buffer("mask", torch.ones(8, 8))


def forgiving(self, x):
    try:
        return -F.linear(x, self.weight, self.bias)
    except:  # noqa: E722
        return F.linear(x, self.weight, self.bias)


FORWARDS = {
    "scaled": lambda self, x: F.linear(x, self.weight, self.bias) * 1.0001,
    "without its bias": lambda self, x: F.linear(x, self.weight),
    "with its bias twice": lambda self, x: F.linear(x, self.weight, self.bias) + self.bias,
    "not transposed": lambda self, x: x @ self.weight + self.bias,
    "residual": lambda self, x: F.linear(x, self.weight, self.bias) + x,
    "a pair": lambda self, x: (x @ self.weight.T, self.bias),
    "detached": lambda self, x: F.linear(x, self.weight.detach(), self.bias),
    "cast": lambda self, x: F.linear(x, self.weight.to(x.dtype), self.bias),
    "dropout": lambda self, x: F.linear(F.dropout(x, 0.1, self.training), self.weight, self.bias),
    "by mode": lambda self, x: F.linear(x if self.training else -x, self.weight, self.bias),
    "by a global": lambda self, x: -x if SETTINGS["quantise"] else nn.Linear.forward(self, x),
    "by grad mode": lambda self, x: nn.Linear.forward(self, x) if torch.is_grad_enabled() else x,
    "by an argument": lambda self, x, on=False: x if on else nn.Linear.forward(self, x),
    "by its values": lambda self, x: x if self.bias == 0 else nn.Linear.forward(self, x),
    "decorated": torch.no_grad()(plain),
    "forgiving": forgiving,
}
MEMBERS = {name: {"forward": forward} for name, forward in FORWARDS.items()} | {
    "own call": {"__call__": lambda self, x: 2 * self.forward(x)},
    "own train": {"train": lambda self, mode=True: self},
    "own saving": {"_save_to_state_dict": lambda *args: None},
    "own hook": {"__init__": with_hook},
    "own state": {"__init__": with_mask},
    "by a flag": {
        "transpose": False,
        "forward": lambda self, x: x if self.transpose else nn.Linear.forward(self, x),
    },
}


@pytest.mark.parametrize("kind", MEMBERS)
@pytest.mark.parametrize("inherited", [False, True])
def test_a_subclass_that_might_compute_anything_else_is_skipped(kind, inherited):
    base = type("Base", (nn.Linear,), MEMBERS[kind] if inherited else {})
    cls = type("Odd", (base,), {} if inherited else MEMBERS[kind])
    (skipped,) = convert(nn.Sequential(nn.Linear(8, 8), cls(8, 8)), "*").skipped
    assert skipped.reason == "Odd has its own behaviour"
