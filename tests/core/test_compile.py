import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import convert, set_sparsity
from tests import oracle


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def sparse_mlp(device, **options):
    model = nn.Sequential(nn.Linear(40, 72), nn.ReLU(), Conv1D(40, 72)).to(device)
    return model, convert(model, **options)


def run(module, model, x):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        y = module(x)
    gradients = torch.autograd.grad(y, (x, *model.parameters()), torch.ones_like(y))
    return [result.clone() for result in (y, *gradients)], y.stride()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fp8": True},
        {"pattern": "rowwise", "gradient": "dense"},
        {"layers": {"0": "weight", "2": "activation"}},
    ],
    ids=str,
)
def test_dynamic_token_counts_equal_eager(device, options):
    model, report = sparse_mlp(device, **options)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (129, 192, 397):
        x = torch.randn(2, tokens, 40, device=device)
        torch.testing.assert_close(run(compiled, model, x), run(model, model, x))
    assert counter.frame_count == 1
    assert [layer.calls for layer in report] == [6, 6]


def test_an_mlp_that_calls_a_function_of_torch():
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(40, 72), nn.Linear(72, 40)

        def forward(self, x):
            return self.down(F.silu(self.up(x)))

    model = Mlp()
    assert [layer.fusion for layer in convert(model)] == ["fused"] * 2
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(9, 40)
    torch.testing.assert_close(run(compiled, model, x), run(model, model, x), rtol=0.01, atol=0.05)


def test_one_token_across_a_switch_of_phase(device):
    model, _ = sparse_mlp(device)
    compiled, x = torch.compile(model, fullgraph=True), torch.randn(1, 40, device=device)
    for enabled in (True, False, True):
        set_sparsity(model, enabled)
        torch.testing.assert_close(
            run(compiled, model, x), run(model, model, x), rtol=0.01, atol=1e-3
        )


def test_checkpointing_inside_a_graph(device):
    model, _ = sparse_mlp(device)
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    x = torch.randn(9, 40, device=device)
    oracle.assert_same(run(compiled, model, x), run(model, model, x))


@pytest.mark.gpu
def test_reduce_overhead_replays_follow_the_weights():
    model, _ = sparse_mlp("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(24, 40, device="cuda")
        torch.testing.assert_close(run(compiled, model, x), run(model, model, x))
        model[0].weight.data.normal_()
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
