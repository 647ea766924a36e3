"""The wgrad GEMM adds to `.grad` itself, but only where nobody could tell."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from lightning_sp24 import Sparse24Linear
from tests import oracle


class Passes:
    """Two micro-batches of small integers, whose gradients are exact in any order."""

    def __init__(self, device, **options):
        self.device = device
        self.layer = Sparse24Linear(72, 40, bias=False, device=device, **options)
        self.inputs = torch.randint(-3, 4, (2, 33, 72), device=device).float()
        self.upstream = torch.randint(-3, 4, (33, 40), device=device).float()
        self.gradients = [F.linear(self.upstream.t(), x.t()) for x in self.inputs]
        self.loss(0).backward()

    def loss(self, index):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device == "cuda"):
            return (self.layer(self.inputs[index]) * self.upstream).sum()


def test_a_later_micro_batch_is_added_by_the_gemm(device):
    passes = Passes(device)
    loss = passes.loss(1)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        loss.backward()
    called = {event.name for event in profiler.events()}
    assert "_LinearBackward" in called
    assert "aten::add_" not in called
    oracle.assert_same(passes.layer.weight.grad, sum(passes.gradients))


def test_a_masked_gradient_is_masked_before_it_is_added(device):
    passes = Passes(device, gradient="dense")
    passes.loss(1).backward()
    weight = passes.layer.weight
    mask = oracle.mask_for(weight, "transposable")
    oracle.assert_same(weight.grad, sum(passes.gradients) * mask)


def test_autograd_grad_returns_the_gradient_and_leaves_the_sum_alone(device):
    passes = Passes(device)
    (gradient,) = torch.autograd.grad(passes.loss(1), passes.layer.weight)
    oracle.assert_same(gradient, passes.gradients[1])
    oracle.assert_same(passes.layer.weight.grad, passes.gradients[0])


@pytest.mark.parametrize("differentiate", [torch.autograd.grad, torch.autograd.backward])
def test_a_pass_for_other_inputs_leaves_the_sum_alone(device, differentiate):
    passes = Passes(device)
    passes.inputs.requires_grad_()
    differentiate(passes.loss(1), inputs=passes.inputs)
    oracle.assert_same(passes.layer.weight.grad, passes.gradients[0])


def test_a_hook_on_the_weight_sees_and_changes_each_gradient(device):
    passes = Passes(device)
    passes.layer.weight.register_hook(lambda gradient: 2 * gradient)
    passes.loss(1).backward()
    oracle.assert_same(passes.layer.weight.grad, passes.gradients[0] + 2 * passes.gradients[1])


@pytest.mark.parametrize("on_node", [False, True])
def test_a_hook_after_accumulation_sees_the_sum(device, on_node):
    passes, seen = Passes(device), []
    weight = passes.layer.weight
    node = torch.autograd.graph.get_gradient_edge(weight).node
    register = node.register_hook if on_node else weight.register_post_accumulate_grad_hook
    register(lambda *_: seen.append(weight.grad.clone()))
    passes.loss(1).backward()
    oracle.assert_same(seen, [sum(passes.gradients)])
