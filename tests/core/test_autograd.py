"""A converted layer takes no shortcut past autograd, and no stream sees its work too early."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_sp24 import Sparse24Linear, convert
from tests import models, oracle
from tests.core.test_mlp import masked_copy, relative_error

PAUSE = 100_000_000  # cycles


def pair(device):
    convert(model := models.mlp().to(device))
    return model, masked_copy(model)


def test_a_pre_hook_on_the_weights_node_sees_each_accumulated_gradient(device):
    both = pair(device)
    nodes = [torch.autograd.graph.get_gradient_edge(network[0].weight).node for network in both]
    for node in nodes:
        node.register_prehook(lambda grads: (grads[0] / 2,))
    for x in torch.randn(3, 8, 16, device=device):
        for model in both:
            model(x).sum().backward()
    torch.testing.assert_close(both[0][0].weight.grad, both[1][0].weight.grad)


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_anomaly_mode_sees_a_nan_in_an_accumulated_gradient():
    layer, x = Sparse24Linear(16, 16), torch.randn(8, 16)
    layer(x).sum().backward()
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan"):
        layer(x.index_fill(0, torch.tensor(0), torch.nan)).sum().backward()


def test_gradients_that_have_no_storage_or_are_negated_views(device):
    layer = Sparse24Linear(16, 16, device=device, dtype=torch.bfloat16)
    x = torch.randn(8, 16, device=device, dtype=torch.bfloat16)
    layer(x).sgn().sum().backward()
    assert not layer.weight.grad.any()
    (negated,) = torch.autograd.grad(layer(x), layer.weight, x._neg_view())
    oracle.assert_same(negated, torch.autograd.grad(layer(x), layer.weight, -x)[0])


@pytest.mark.parametrize("recomputes", [False, True])
def test_every_call_computes_with_what_has_been_written(device, in_a_run, recomputes):
    in_a_run(model := models.mlp().to(device))
    x = torch.randn(8, 16, device=device, requires_grad=True)
    for training in (True, True, False, False, True):
        model[0].weight.data.mul_(-1.5)
        plain = masked_copy(model)
        with torch.set_grad_enabled(training):
            y = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
        torch.testing.assert_close(y, plain(x))
        if training:
            torch.testing.assert_close(
                *(torch.autograd.grad(output.sum(), x) for output in (y, plain(x)))
            )


@pytest.mark.gpu
def test_the_gradient_is_ready_when_forward_ran_on_a_side_stream():
    layer, side = Sparse24Linear(512, 512, False, "cuda"), torch.cuda.Stream()
    x, grad = torch.randn(2, 1024, 512, device="cuda", dtype=torch.bfloat16)
    edge = torch.autograd.graph.get_gradient_edge(layer.weight)  # which pins the node's stream
    for _ in range(3):  # loading a kernel waits for the device
        layer.weight.grad = torch.zeros_like(layer.weight)
        torch.cuda.synchronize()
        with torch.cuda.stream(side), torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
        y.register_hook(lambda _: torch.cuda._sleep(PAUSE))
        torch.cuda.current_stream().wait_stream(side)
        y.backward(grad)
        seen = layer.weight.grad.clone()
    assert edge.node.variable is layer.weight
    assert relative_error(seen, grad.float().t() @ x.float()) < 0.01


@pytest.mark.gpu
@pytest.mark.heavy
def test_launches_stay_in_a_green_context():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    convert(layer := nn.Linear(1024, 1024, False, "cuda", torch.bfloat16))
    x = torch.zeros(8192, 1024, device="cuda", dtype=torch.bfloat16)
    _GREEN.append(context := contexts.GreenContext.create(num_sms=32, device_id=0))
    for _ in range(3):
        source = torch.randn_like(x)
        torch.cuda.synchronize()
        context.set_context()
        try:
            torch.cuda._sleep(PAUSE)
            y = layer(x.copy_(source)).detach()
            torch.cuda.synchronize()
        finally:
            context.pop_context()
    oracle.assert_same(y, layer(source).detach())


_GREEN = []
"""A context has to outlive the memory that was taken in it."""
