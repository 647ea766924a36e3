import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import (
    GradientMode,
    Sparse24Linear,
    Sparse24Warning,
    convert,
    sparsify24,
)
from tests import oracle
from tests.strategies import HALF_DTYPES


def masked_dense(x, weight, bias, mask, upstream, dtype):
    """The output, then the gradients of the input, the masked weight and the bias."""
    leaves = [t.detach().to(dtype).requires_grad_() for t in (x, weight * mask, bias)]
    y = F.linear(*leaves)
    return y, *torch.autograd.grad(y, leaves, upstream.to(dtype))


def check_against_oracle(layer, x, dtype, pattern="transposable", masks_gradient=False):
    orient = (lambda w: w) if isinstance(layer, nn.Linear) else torch.t
    weight, mixed = orient(layer.weight), layer.weight.dtype != dtype
    with torch.autocast(x.device.type, dtype, enabled=mixed):
        y = layer(x.requires_grad_())
    upstream = torch.randn_like(y)
    y.backward(upstream)
    assert y.is_contiguous()
    assert layer.weight.grad.dtype == layer.weight.dtype

    mask = oracle.mask_for(weight, pattern)
    inputs = x.to(dtype), weight.to(dtype), layer.bias.to(dtype), mask, upstream
    plain, exact = (list(masked_dense(*inputs, d)) for d in (dtype, torch.float64))
    if masks_gradient:
        plain[2], exact[2] = plain[2] * mask, exact[2] * mask
    gradients = x.grad, orient(layer.weight.grad), layer.bias.grad
    for results in zip((y, *(g.to(dtype) for g in gradients)), plain, exact, strict=True):
        oracle.assert_as_accurate(*results)


@pytest.mark.parametrize(
    "leading", [(0,), (1,), (7,), (17,), (197,), (), (2, 0), (3, 5, 2)], ids=str
)
@pytest.mark.parametrize("features", [(200, 328), (30, 10)], ids=str)
def test_any_token_count_and_feature_size(device, leading, features):
    layer = Sparse24Linear(*features, device=device)
    check_against_oracle(layer, torch.randn(*leading, features[0], device=device), torch.bfloat16)


@pytest.mark.parametrize("gradient", ["ste", "dense", "24dense", "24sparse", GradientMode.SPARSE])
@pytest.mark.parametrize("pattern", ["transposable", "rowwise"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("make", [lambda: nn.Linear(72, 40), lambda: Conv1D(40, 72)])
def test_gradient_modes_patterns_and_precisions(device, gradient, pattern, dtype, mixed, make):
    stored = torch.float32 if mixed else dtype
    layer = make().to(device, stored)
    nn.init.normal_(layer.bias)
    report = convert(layer, pattern=pattern, gradient=gradient)
    x = torch.randn(33, 72, device=device, dtype=stored)
    check_against_oracle(layer, x, dtype, pattern, masks_gradient=gradient != "ste")
    assert report.layers[0].backend == {"cpu": "reference", "cuda": "native"}[device]


def test_two_layers_on_a_transposed_input(device):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(inplace=True), nn.Linear(256, 128))
    model.to(device, torch.bfloat16)
    plain = copy.deepcopy(model)
    for layer in plain[::2]:
        layer.weight.data *= oracle.optimal_mask(layer.weight)
    convert(model)
    x = torch.randn(16, 2, 128, device=device, dtype=torch.bfloat16).transpose(0, 1)

    def run(module):
        leaf = x.to(module[0].weight.dtype).detach().requires_grad_()
        y = module(leaf)
        return y, *torch.autograd.grad(y.sum(), (leaf, module[0].weight))

    for results in zip(run(model), run(plain), run(plain.double()), strict=True):
        oracle.assert_as_accurate(*results)


def test_no_write_to_the_weight_goes_unnoticed_in_a_plain_loop(device):
    layer = Sparse24Linear(32, 32, bias=False, device=device, dtype=torch.bfloat16)
    identity = torch.eye(32, device=device, dtype=torch.bfloat16)
    for _ in range(3):
        assert torch.equal(layer(identity).t(), layer.weight * oracle.optimal_mask(layer.weight))
        layer.weight.data.normal_()


@pytest.mark.parametrize("reentrant", [True, False])
def test_one_layer_in_two_checkpointed_regions(device, reentrant):
    layer = Sparse24Linear(32, 32, device=device, dtype=torch.bfloat16)
    x = torch.randn(9, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = torch.autograd.grad(layer(layer(x)).sum(), (x, layer.weight))
    hidden = checkpoint(layer, x, use_reentrant=reentrant)
    checkpoint(layer, hidden, use_reentrant=reentrant).sum().backward()
    oracle.assert_same((x.grad, layer.weight.grad), expected)


def test_from_dense_shares_parameters_and_to_dense_copies_them():
    linear = nn.Linear(16, 8).eval()
    rng = torch.get_rng_state()
    layer = Sparse24Linear.from_dense(linear, pattern="rowwise")
    assert torch.equal(rng, torch.get_rng_state())
    assert layer.weight is linear.weight
    assert not layer.training

    plain, x = layer.to_dense(), torch.randn(3, 16)
    assert type(plain) is nn.Linear
    assert torch.equal(plain(x), layer(x))
    assert torch.equal(layer.to_dense(masked=False).weight, linear.weight)
    assert not oracle.rows_are_24(linear.weight)


@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 8), lambda: Conv1D(8, 16)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_sparse_and_independent(make, clone):
    layer, x = make(), torch.randn(3, 16)
    report = convert(layer)
    twin = clone(layer)
    assert type(twin) is type(layer)
    assert torch.equal(twin(x), layer(x))
    twin.weight.data.neg_()
    assert not torch.equal(twin(x), layer(x))
    assert report.layers[0].calls == 2


def test_jagged_input():
    layer, parts = Sparse24Linear(16, 8), [torch.randn(3, 16), torch.randn(5, 16)]
    result = layer(torch.nested.as_nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(result.unbind()), [layer(part) for part in parts])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 12), "16 input features"),
        (torch.zeros(()), "16 input features"),
        (torch.zeros(2, 16, dtype=torch.bfloat16), "one dtype"),
        (torch.zeros(2, 16, device="meta"), "input is on meta"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(RuntimeError, match=message):
        Sparse24Linear(16, 8)(x)


def test_a_second_derivative_is_refused():
    x = torch.randn(2, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(Sparse24Linear(16, 8)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("backend", ["native", "cutlass"])
def test_a_forced_backend_that_cannot_run_raises(device, backend):
    layer = Sparse24Linear(16, 8, device=device, backend=backend)
    with pytest.raises(RuntimeError, match=r"cannot run: .*(cpu|bf16)"):
        layer(torch.zeros(2, 16, device=device))


def test_auto_says_once_that_it_is_not_sparse(device, undecided):
    layer, x = Sparse24Linear(16, 8, device=device), torch.randn(2, 16, device=device)
    with pytest.warns(Sparse24Warning, match="no speed-up") as caught:
        results = layer(x), layer(x)
    assert len(caught) == 1
    expected = F.linear(x, layer.weight * oracle.optimal_mask(layer.weight), layer.bias)
    torch.testing.assert_close(results[0], expected)


@pytest.mark.gpu
def test_forward_and_input_gradient_run_our_gemm():
    layer = Sparse24Linear(256, 512, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(4096, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile() as profile:
        layer(x).square().sum().backward()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert sum("sp24_gemm" in name for name in names) == 2
    assert sum("sp24_sparsify" in name for name in names) == 1


@pytest.mark.gpu
@pytest.mark.size_rule
@pytest.mark.parametrize("options", [{}, {"fp8": True, "weight_grad": "mvue"}], ids=str)
def test_auto_keeps_small_gemms_on_dense_kernels(undecided, options):
    layer = nn.Linear(512, 1024, device="cuda")
    (row,) = convert(layer, **options)
    with pytest.warns(Sparse24Warning, match="would be slower"):
        check_against_oracle(layer, torch.randn(64, 512, device="cuda"), torch.bfloat16)
    assert row.backend == "dense"
    with torch.autocast("cuda"):
        layer(torch.randn(4096, 512, device="cuda"))
    assert row.backend == "native"


def test_from_dense_refuses_what_it_would_lose():
    linear = nn.Linear(8, 8)
    with pytest.raises(TypeError, match="dtype"):
        Sparse24Linear.from_dense(linear, dtype=torch.float16)
    linear.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hooks"):
        Sparse24Linear.from_dense(linear)


def test_a_sparse_input_is_refused():
    with pytest.raises(TypeError, match="only one sparse operand"):
        Sparse24Linear(8, 8)(sparsify24(torch.randn(8, 8)))
