import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import convert, pack_for_inference, restore, set_sparsity
from lightning_sp24.conversion.subclasses import casts_weight, ignores_bias
from tests import oracle

SETTINGS = {"quantise": False}
bias = False  # a script's setting, named like the attribute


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
    for version in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(version(x), expected)
        restore(version)
        assert type(version) is cls
        torch.testing.assert_close(version(x), expected)
    pack_for_inference(layer.bfloat16())
    restore(layer)
    assert type(layer) is cls


def plain(self, x):
    return F.linear(x, self.weight, self.bias)


def forgiving(self, x):
    try:
        return -F.linear(x, self.weight, self.bias)
    except:  # noqa: E722
        return F.linear(x, self.weight, self.bias)


FORWARDS = {
    "scaled": lambda self, x: F.linear(x, self.weight, self.bias) * 1.0001,
    "with its bias twice": lambda self, x: F.linear(x, self.weight, self.bias) + self.bias,
    "not transposed": lambda self, x: x @ self.weight + self.bias,
    "residual": lambda self, x: F.linear(x, self.weight, self.bias) + x,
    "a pair": lambda self, x: (x @ self.weight.T, self.bias),
    "detached": lambda self, x: F.linear(x, self.weight.detach(), self.bias),
    "casts its input": lambda self, x: F.linear(x.to(self.weight.dtype), self.weight, self.bias),
    "casts its output": lambda self, x: F.linear(x, self.weight, self.bias).float(),
    "widened by its bias": lambda self, x: x @ self.weight.type_as(x).T + self.bias,
    "rounds": lambda self, x: F.linear(x, self.weight.to(torch.int8).type_as(x), self.bias),
    "rounds to 16 bits": lambda self, x: F.linear(x, self.weight.half().float(), self.bias),
    "clamps first": lambda self, x: (self.weight.data.clamp_(-1, 1), x @ self.weight.T)[1],
    "by its device": lambda self, x: x if x.is_cuda else x @ self.weight.T,
    "by a setting": lambda self, x: F.linear(x, self.weight, self.bias if bias else None),
    "dropout": lambda self, x: F.linear(F.dropout(x, 0.1, self.training), self.weight, self.bias),
    "by mode": lambda self, x: F.linear(x if self.training else -x, self.weight, self.bias),
    "by a global": lambda self, x: -x if SETTINGS["quantise"] else F.linear(x, self.weight),
    "by grad mode": lambda self, x: F.linear(x, self.weight) if torch.is_grad_enabled() else x,
    "by an argument": lambda self, x, on=False: x if on else F.linear(x, self.weight),
    "by its values": lambda self, x: x if self.bias == 0 else F.linear(x, self.weight),
    "decorated": torch.no_grad()(plain),
    "forgiving": forgiving,
}
MEMBERS = {name: {"forward": forward} for name, forward in FORWARDS.items()} | {
    "own call": {"__call__": lambda self, x: 2 * self.forward(x)},
    "own train": {"train": lambda self, mode=True: self},
    "own saving": {"_save_to_state_dict": lambda *args: None},
    "by a flag": {
        "transpose": False,
        "forward": lambda self, x: x if self.transpose else F.linear(x, self.weight),
    },
}


@pytest.mark.parametrize("kind", MEMBERS)
@pytest.mark.parametrize("inherited", [False, True])
def test_a_subclass_that_might_compute_anything_else_is_skipped(kind, inherited):
    base = type("Base", (nn.Linear,), MEMBERS[kind] if inherited else {})
    cls = type("Odd", (base,), {} if inherited else MEMBERS[kind])
    (skipped,) = convert(nn.Sequential(nn.Linear(8, 8), cls(8, 8)), "*").skipped
    assert skipped.reason == "Odd has its own behaviour"


def test_the_refusal_names_a_remedy_that_works():
    odd = type("Odd", (nn.Linear,), MEMBERS["scaled"])
    with pytest.raises(ValueError, match=r"around a plain nn\.Linear") as error:
        convert(nn.Sequential(odd(8, 32), nn.ReLU(), odd(32, 8)), "all")
    assert "Widen" not in str(error.value)


def test_a_hook_that_a_subclass_registers_still_runs():
    class Doubled(nn.Linear):
        def __init__(self):
            super().__init__(8, 8, bias=False)
            self.register_forward_hook(lambda layer, inputs, output: 2 * output)

    convert(layer := Doubled())
    expected = 2 * layer.weight * oracle.optimal_mask(layer.weight)
    torch.testing.assert_close(layer(torch.eye(8)), expected.t())


def casts_both(self, x):
    bias = self.bias.to(x.dtype) if self.bias is not None else None
    return F.linear(x, self.weight.to(x.dtype), bias)


CASTS = {
    "type_as": lambda self, x: F.linear(x, self.weight.type_as(x)),
    "by keyword": lambda self, x: F.linear(x, self.weight.to(dtype=x.dtype)),
    "transposed": lambda self, x: x @ self.weight.T.to(x),
    "fixed": lambda self, x: F.linear(x, self.weight.bfloat16()),
    "both": casts_both,
}


def casting(kind, has_bias):
    return type("Casted", (nn.Linear,), {"forward": CASTS[kind]})(64, 64, has_bias)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", CASTS)
def test_a_subclass_that_casts_its_weight_converts_and_is_known_for_it(kind, has_bias):
    layer = casting(kind, has_bias)
    is_bias_unused = has_bias and not layer(torch.zeros(1, 64).bfloat16()).any()
    for _ in range(2):
        assert (casts_weight(layer), ignores_bias(layer)) == (True, is_bias_unused)
        assert convert(layer).converted
    assert not any(map(casts_weight, (nn.Linear(8, 8), Spelled(8, 8))))


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", ["type_as", "both"])
def test_a_subclass_that_casts_its_weight_computes_what_it_did(kind, has_bias):
    layer, x = casting(kind, has_bias), torch.randn(16, 64).bfloat16()
    layer.weight.data *= oracle.optimal_mask(layer.weight)
    original = copy.deepcopy(layer)
    expected = original(x)
    expected.sum().backward()
    convert(layer)
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, original.weight.grad, rtol=0.02, atol=0.02)
    for enabled in (False, True):
        set_sparsity(layer, enabled)
        torch.testing.assert_close(layer(x), expected, rtol=0.02, atol=0.01)
    pack_for_inference(layer.bfloat16())
    torch.testing.assert_close(layer(x), expected, rtol=0.02, atol=0.01)
