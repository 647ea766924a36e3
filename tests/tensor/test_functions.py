import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_sp24 import Sparse24Tensor, sparsify24, sparsify24_like, sparsify24_ste
from tests import oracle

MODES = ["ste", "dense", "24dense", "sparse", "24sparse"]


def leaf(*shape, device, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def arriving_at(x):
    seen = []
    x.register_hook(seen.append)
    return seen


@pytest.mark.parametrize("gradient", MODES)
@pytest.mark.parametrize("shape", [(18, 30), (2, 9, 30)], ids=str)
def test_gradient_modes(place, gradient, shape):
    backend, device = place
    parameter = leaf(*shape, device=device)
    x, upstream = parameter * 2, torch.randn_like(parameter)
    seen = arriving_at(x)
    sparse = sparsify24(x, gradient=gradient, backend=backend)
    sparse.to_dense().backward(upstream)

    assert isinstance(seen[0], Sparse24Tensor) == ("sparse" in gradient)
    assert type(parameter.grad) is torch.Tensor
    mask = oracle.optimal_mask(x.flatten(0, -2)).view(shape)
    oracle.assert_same(parameter.grad, 2 * upstream * (gradient == "ste" or mask))


@pytest.mark.parametrize(
    "reach", [lambda p: p, torch.t, torch.exp, lambda p: p.half(), lambda p: torch.cat((p, p))[4:]]
)
def test_a_parameters_gradient_is_always_ordinary_and_accumulates(device, reach):
    parameter = leaf(16, 16, device=device)
    for _ in range(2):
        sparse = sparsify24(reach(parameter))
        sparse.backward(torch.ones_like(sparse))
    (expected,) = torch.autograd.grad((reach(parameter) * sparse.mask()).sum(), parameter)
    assert type(parameter.grad) is torch.Tensor
    oracle.assert_same(parameter.grad, 2 * expected)


def test_two_packed_gradients_with_different_masks_add_up(device):
    parameter = leaf(16, 16, device=device)
    x = parameter * 1
    first, second = sparsify24(x), sparsify24(x, "largest_notranspose")
    (first.to_dense() + second.to_dense()).sum().backward()
    oracle.assert_same(parameter.grad, (first.mask().int() + second.mask()).bfloat16())


def test_ste_multipliers(place):
    backend, device = place
    x = leaf(12, 20, device=device)
    sparse = sparsify24_ste(x, backend=backend, bw_mul0=0.25, bw_mul1=2)
    sparse.backward(upstream := torch.randn_like(x))
    oracle.assert_same(x.grad, upstream * torch.where(sparse.mask(), 2, 0.25).to(x))


@pytest.mark.parametrize("gradient", ["ste", "dense", "sparse"])
@pytest.mark.parametrize("algo", ["optimal", "largest_notranspose"])
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("options", [{}, {"out_dense": True}, {"backend": "dense"}], ids=str)
def test_sparsify_like(place, gradient, algo, flip, options):
    backend, device = place
    pattern = sparsify24(leaf(12, 22, device=device), algo, backend=backend)
    pattern = pattern.t() if flip else pattern
    x, mask = leaf(*pattern.shape, device=device), pattern.mask()
    result = sparsify24_like(x * 1, pattern, gradient, **options)
    assert isinstance(result, Sparse24Tensor) == (not options)
    oracle.assert_same(result.to_dense(), x * mask)
    result.backward(upstream := torch.randn_like(x))
    oracle.assert_same(x.grad, upstream * (gradient == "ste" or mask))


def test_autocast_packs_in_its_dtype(place):
    backend, device = place
    weight, x = (leaf(n, 32, device=device, dtype=torch.float32) for n in (16, 8))
    with torch.autocast(device, torch.bfloat16):
        y = F.linear(x, sparsify24(weight, backend=backend))
        expected = F.linear(x, weight * oracle.optimal_mask(weight))
    torch.testing.assert_close(y, expected)
    gradients = [torch.autograd.grad(out.sum(), (x, weight)) for out in (y, expected)]
    torch.testing.assert_close(*gradients, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparsify24(torch.zeros(8)), "two axes"),
        (lambda: sparsify24(torch.zeros(8, 8, dtype=torch.int8)), "floating-point"),
        (lambda: sparsify24(torch.zeros(8, 8), "optimum"), "Did you mean 'optimal'"),
        (lambda: sparsify24(torch.zeros(8, 8), gradient="none"), "'ste'"),
        (lambda: sparsify24(torch.zeros(8, 8), backend="cusparselt"), "cannot run"),
        (
            lambda: sparsify24_like(x := torch.zeros(8, 8), sparsify24(x), "ste", "native", True),
            "cannot run",
        ),
        (lambda: sparsify24_like(torch.zeros(8, 8), torch.zeros(8, 8)), "must be a Sparse24Tensor"),
        (lambda: sparsify24_like(torch.zeros(8, 4), sparsify24(torch.zeros(4, 8))), r"\(4, 8\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


class SparseMlp(nn.Module):
    """With `mask`, the same function in plain torch."""

    def __init__(self, kind, backend="auto"):
        super().__init__()
        self.kind, self.backend = kind, backend
        self.gate, self.up, self.down = nn.Linear(24, 64), nn.Linear(24, 64), nn.Linear(64, 24)

    def forward(self, x, mask=None):
        gate = self.gate(x)
        gate = sparsify24(gate, "", backend=self.backend) if mask is None else gate * mask
        if self.kind != "swiglu":
            return self.down(getattr(F, self.kind)(gate))
        up = sparsify24_like(self.up(x), gate) if mask is None else self.up(x)
        return self.down(F.silu(gate) * up)


def outputs_and_gradients(function, model, x, *args):
    x = x.to(model.gate.weight.dtype).detach().requires_grad_()
    y = function(x, *args)
    inputs = x, *model.parameters()
    return y, *torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True)


def assert_near(results, expected):
    for result, exact in zip(results, expected, strict=True):
        assert type(result) is torch.Tensor
        assert (result - exact).norm() <= 0.02 * exact.norm()


@pytest.mark.parametrize("kind", ["gelu", "relu", "swiglu"])
@pytest.mark.parametrize("recompute", [False, True])
def test_mlps_with_sparse_activations_match_fp64(place, kind, recompute):
    backend, device = place
    model = SparseMlp(kind, backend).to(device, torch.bfloat16)
    x = leaf(3, 11, 24, device=device)
    mask = sparsify24(model.gate(x), "").mask()
    run = (lambda x: checkpoint(model, x, use_reentrant=False)) if recompute else model
    results = outputs_and_gradients(run, model, x)
    assert_near(results, outputs_and_gradients(model, model.double(), x, mask))


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_mlps_with_sparse_activations_learn(device, kind):
    model, x = SparseMlp(kind).to(device), torch.randn(64, 24, device=device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16):
            losses.append(F.mse_loss(model(x), x.flip(1)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


def test_backward_gemms_run_on_the_packed_gradient(device):
    class CountGemms(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if Sparse24Tensor in types:
                return NotImplemented
            names.append(func.name())
            return func(*args, **kwargs or {})

    names, model = [], SparseMlp("gelu").to(device, torch.bfloat16)
    y = model(leaf(2, 16, 24, device=device))
    with CountGemms():
        y.sum().backward()
    # Only the input gradient of the second layer has no sparse operand.
    assert (names.count("lightning_sp24::matmul"), names.count("aten::mm")) == (3, 1)


@pytest.mark.gpu
def test_a_profile_shows_the_sparse_backward_gemms():
    model = SparseMlp("gelu").to("cuda", torch.bfloat16)
    y = model(leaf(512, 24, device="cuda"))
    with torch.profiler.profile() as profile:
        y.sum().backward()
        torch.cuda.synchronize()
    assert sum("sp24_gemm" in event.name for event in profile.events()) == 3


@pytest.mark.parametrize("kind", ["gelu", "swiglu"])
def test_compiled_with_dynamic_token_counts(place, kind):
    backend, device = place
    torch.compiler.reset()
    model = SparseMlp(kind, backend).to(device, torch.bfloat16)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (130, 256, 333):
        x = leaf(tokens, 24, device=device)
        assert_near(
            outputs_and_gradients(compiled, model, x), outputs_and_gradients(model, model, x)
        )
    assert counter.frame_count == 1


def test_compiled_weights_methods_and_inputs(device):
    def function(x, weight, given):
        sparse = sparsify24_ste(weight, bw_mul0=0.5)
        y = F.linear(x, sparse) + x @ given.t()
        return y + (sparse.to_dense() * sparse.mask()).sum() + sparse.values().sum()

    torch.compiler.reset()
    x, weight = leaf(2, 5, 16, device=device), leaf(8, 16, device=device)
    given = sparsify24(torch.randn_like(weight))
    results = []
    for run in (torch.compile(function, fullgraph=True, backend="aot_eager"), function):
        y = run(x, weight, given)
        results.append((y, *torch.autograd.grad(y.sum(), (x, weight))))
    assert_near(*results)


def test_differing_masks_are_caught_inside_a_graph():
    torch.compiler.reset()
    add = torch.compile(lambda a, b: (sparsify24(a) + sparsify24(b)) @ a, backend="aot_eager")
    x = torch.randn(8, 8)
    torch.testing.assert_close(add(x, 2 * x), 3 * (x * oracle.optimal_mask(x)) @ x)
    with pytest.raises(RuntimeError, match="masks differ"):
        add(x, torch.randn(8, 8))


@pytest.mark.gpu
def test_reduce_overhead():
    torch.compiler.reset()
    model = SparseMlp("swiglu").to("cuda", torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = leaf(40, 24, device="cuda")
        assert_near(
            outputs_and_gradients(compiled, model, x), outputs_and_gradients(model, model, x)
        )


@pytest.mark.parametrize("where", ["before sparsify24", "after sparsify24"])
def test_a_packed_gradient_crosses_a_graph_break(where):
    def function(x, weight):
        hidden = x @ weight
        if where == "before sparsify24":
            torch._dynamo.graph_break()
        hidden = sparsify24(hidden)
        if where == "after sparsify24":
            torch._dynamo.graph_break()
        return (F.gelu(hidden) @ weight).sum()

    torch.compiler.reset()
    inputs = leaf(8, 8, device="cpu"), leaf(8, 8, device="cpu")
    compiled = torch.compile(function, backend="aot_eager")
    assert_near(*(torch.autograd.grad(run(*inputs), inputs) for run in (compiled, function)))


def test_a_view_of_a_leaf_gets_an_ordinary_gradient():
    weight = leaf(8, 8, device="cpu")
    (grad,) = torch.autograd.grad(sparsify24(weight.t()).to_dense().sum(), weight)
    assert type(grad) is torch.Tensor
