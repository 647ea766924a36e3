"""Siblings that are given one input cast it once."""

import weakref

import pytest
import torch
from torch import nn

from lightning_sp24 import convert
from tests import oracle


def siblings(device, **options):
    layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(3)).to(device)
    convert(layers, "all", **options)
    return layers


def activation(device):
    return torch.randn(3, 43, 48, device=device, requires_grad=True) * 2


def casts(outputs):
    return len({it.grad_fn.saved_tensors[0].data_ptr() for it in outputs})


@pytest.mark.parametrize("fp8", [False, True])
def test_one_cast_gives_the_results_of_three(device, fp8):
    layers, x = siblings(device, fp8=fp8), activation(device)
    results = []
    for same in (lambda: x, x.clone):
        with torch.autocast(device, torch.bfloat16):
            outputs = [layer(same()) for layer in layers]
        count, loss = casts(outputs), (outputs[0] * outputs[1] + outputs[2]).sum()
        results.append((*outputs, *torch.autograd.grad(loss, (x, *layers.parameters()))))
        assert count == (3 if results[1:] else 1)
    oracle.assert_same(*results)


@pytest.mark.parametrize(
    ("make", "change", "second"),
    [
        (activation, lambda x: x.mul_(2), 1),
        (activation, lambda x: x.data.mul_(2), 0),
        (lambda device: activation(device).detach(), lambda x: x.data.mul_(2), 1),
    ],
    ids=["in place", "the same layer again", "a buffer"],
)
def test_an_input_that_has_changed_is_cast_again(make, change, second):
    layers, x = siblings("cpu", fp8=True), make("cpu")
    layers[0](x)
    change(x)
    oracle.assert_same(layers[second](x), layers[second](x.clone()))


def test_the_cast_goes_with_its_input():
    x = activation("cpu")
    y = siblings("cpu", fp8=True)[0](x)
    cast = weakref.ref(y.grad_fn.saved_tensors[0].untyped_storage())
    del x, y
    assert cast() is None
