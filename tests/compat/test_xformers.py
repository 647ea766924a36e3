import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import lightning_sp24
from lightning_sp24.compat import xformers as sp24
from tests import oracle

BACKENDS = [sp24.BACKEND_CUTLASS, sp24.BACKEND_CUSPARSELT]


def random(*shape, device):
    return torch.randn(*shape, device=device, dtype=torch.bfloat16)


def test_it_is_imported_only_on_request():
    script = """
import sys, lightning_sp24
assert not any("compat" in name for name in sys.modules if name.startswith("lightning_sp24"))
assert not hasattr(lightning_sp24.Sparse24Tensor, "packed")
import lightning_sp24.compat.xformers, lightning_sp24.compat.torchao
assert not sys.modules.keys() & {"xformers", "torchao"}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_constants_and_defaults():
    def defaults(function):
        return [
            (parameter.name, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
        ]

    needed = inspect.Parameter.empty
    x, algo, cutlass = ("x", needed), ("algo", ""), ("backend", "cutlass")
    gradient = "gradient", "24sparse"
    assert defaults(sp24.sparsify24) == [x, algo, gradient, cutlass]
    assert defaults(sp24.sparsify24_ste) == [x, algo, cutlass, ("bw_mul0", 1), ("bw_mul1", 1)]
    like = [x, ("pattern", needed), gradient, ("backend", ""), ("out_dense", None)]
    assert defaults(sp24.sparsify24_like) == like
    assert (sp24.GRADIENT_DENSE, sp24.GRADIENT_STE) == ("24dense", "ste")
    assert (sp24.BACKEND_CUSPARSELT, sp24.BACKEND_DENSE) == ("cusparselt", "dense")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sparsify", [sp24.sparsify24, sp24.sparsify24_ste])
def test_the_default_rule_ranks_by_signed_value(device, backend, sparsify):
    x = random(30, 64, device=device)
    sparse = sparsify(x, backend=backend)
    assert isinstance(sparse, sp24.Sparse24TensorCutlass)
    assert isinstance(sparse, lightning_sp24.Sparse24Tensor)
    oracle.assert_same(sparse._sp24_to_dense(), x * oracle.greedy_mask(x, signed=True))
    by_magnitude = sparsify(x, "largest_abs_values_greedy", backend=backend)
    assert torch.equal(by_magnitude.mask(), oracle.greedy_mask(x, signed=False))


@pytest.mark.parametrize(
    ("sparsify", "kept", "pruned"),
    [
        (sp24.sparsify24, 1, 0),
        (lambda x: sp24.sparsify24(x, gradient=sp24.GRADIENT_DENSE), 1, 0),
        (lambda x: sp24.sparsify24(x, gradient=sp24.GRADIENT_STE), 1, 1),
        (sp24.sparsify24_ste, 1, 1),
        (lambda x: sp24.sparsify24_ste(x, bw_mul0=0.25, bw_mul1=4), 4, 0.25),
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse already"])
def test_values_and_gradients(device, sparsify, kept, pruned, is_sparse):
    x, grad = random(16, 32, device=device).requires_grad_(), random(16, 32, device=device)
    mask = oracle.optimal_mask(x) if is_sparse else oracle.greedy_mask(x, signed=True)
    sparse = sparsify(lightning_sp24.sparsify24_ste(x) if is_sparse else x)
    sparse.backward(grad)
    oracle.assert_same(sparse.to_dense(), x * mask)
    oracle.assert_same(x.grad, torch.where(mask, grad * kept, grad * pruned))


@pytest.mark.parametrize(
    ("options", "is_dense"),
    [
        ({}, False),
        ({"backend": sp24.BACKEND_CUSPARSELT, "out_dense": False}, False),
        ({"backend": sp24.BACKEND_DENSE}, True),
        ({"out_dense": True}, True),
    ],
)
def test_like(device, options, is_dense):
    source, x = random(16, 32, device=device), random(32, 16, device=device)
    result = sp24.sparsify24_like(x, sp24.sparsify24(source).t(), **options)
    assert isinstance(result, sp24.Sparse24Tensor) != is_dense
    oracle.assert_same(result.to_dense(), x * oracle.greedy_mask(source, signed=True).t())


def test_packed_holds_the_kept_values_of_each_orientation(device):
    x = random(8, 16, device=device).abs() + 1
    mask = oracle.optimal_mask(x)
    sparse = sp24.sparsify24(x * mask)
    oracle.assert_same(sparse.packed, x[mask].view(8, 8))
    oracle.assert_same(sparse.packed_t, x.t()[mask.t()].view(16, 4))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s + sp24.sparsify24(torch.randn(8, 8)), ValueError, "masks differ"),
        (lambda s: s @ s, ValueError, "one sparse operand"),
        (lambda s: sp24.sparsify24(s, algo="largest"), ValueError, "algo='largest'"),
        (lambda s: sp24.sparsify24(s, gradient="24"), ValueError, "gradient='24'"),
        (lambda s: sp24.sparsify24(s, backend="dense"), ValueError, "backend='dense'.*cutlass"),
        (lambda s: sp24.sparsify24(torch.ones(4, 4), backend="native"), RuntimeError, "cannot run"),
        (lambda s: s.threads_masks, AttributeError, r"layout.*mask\(\)"),
    ],
)
def test_errors(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(sp24.sparsify24(torch.randn(8, 8)))


def test_a_compiled_mlp_gives_the_oracles_values_and_gradients(device):
    def mlp(x, up, down):
        hidden = sp24.sparsify24(x @ up)
        hidden = sp24.sparsify24(hidden, backend=sp24.BACKEND_CUSPARSELT)
        return F.relu(hidden) @ down + hidden._sp24_to_dense()

    def plain(x, up, down):
        hidden = x @ up * oracle.greedy_mask(x @ up, signed=True)
        return F.relu(hidden) @ down + hidden

    # Few small integers, so that every sum is exact in fp16.
    inputs = [torch.randint(-1, 2, (16, 16), device=device).half() for _ in range(3)]
    results = []
    for function in (torch.compile(mlp, backend="aot_eager", fullgraph=True), plain):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        (output := function(*leaves)).sum().backward()
        results.append([output, *(leaf.grad for leaf in leaves)])
    oracle.assert_same(*results)
