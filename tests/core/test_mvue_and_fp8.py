"""`weight_grad="mvue"` and `fp8=True`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from lightning_sp24 import Sparse24Linear, convert
from lightning_sp24.backends import noise
from lightning_sp24.weights.store import oriented
from tests import oracle

BOTH = [{"weight_grad": "mvue"}, {"weight_grad": "mvue", "fp8": True}]


def layer_and_data(device, tokens=37, make=nn.Linear, **options):
    layer = (nn.Linear(48, 40) if make is nn.Linear else Conv1D(40, 48)).to(device)
    convert(layer, backend="native" if device == "cuda" else "auto", **options)
    x, upstream = (torch.randn(tokens, n, device=device).bfloat16() for n in (48, 40))
    return layer, x.requires_grad_(), upstream


def gradients(run, layer, x, upstream):
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        y = run(x)
    grad_x, grad_weight, grad_bias = torch.autograd.grad(y, (x, layer.weight, layer.bias), upstream)
    return y, grad_x, oriented(layer, grad_weight), grad_bias


def rounded(matrix, dtype, headroom=1):
    least = matrix.detach().double().abs().max() * headroom / torch.finfo(dtype).max
    scale = 2 ** least.log2().ceil()
    return (matrix.detach().double() / scale).float().to(dtype).double() * scale


def least_variances(groups):
    """Of each entry of an unbiased choice of two in a group, found by bisection: an entry is kept
    with a probability in proportion to its size, up to 1, and those add up to 2.
    """
    low, high = torch.zeros_like(groups[..., :1]), groups.abs().sum(-1, keepdim=True)
    for _ in range(60):
        is_low = (groups.abs() / (level := (low + high) / 2)).clamp(max=1).sum(-1, True) > 2
        low, high = level.where(is_low, low), high.where(is_low, level)
    return (groups.abs() * low - groups.square()).clamp(min=0)


@pytest.mark.parametrize("make", [nn.Linear, Conv1D])
def test_the_estimate_is_unbiased_with_the_least_variance(device, make):
    layer, x, upstream = layer_and_data(device, make=make, weight_grad="mvue")
    x = torch.eye(37, 48, device=device).bfloat16().requires_grad_()  # so wgrad is the estimate
    upstream *= torch.rand_like(upstream) ** 2 * (torch.rand_like(upstream) < 0.8)
    draws = torch.stack([gradients(layer, layer, x, upstream)[2] for _ in range(600)]).double()
    assert oracle.rows_are_24(draws.flatten(0, 1))

    exact = torch.nn.functional.pad(upstream.double().t(), (0, 11))
    variances = least_variances(exact.unflatten(1, (-1, 4))).flatten(1)
    is_certain, is_common = variances == 0, variances < 30 * exact.square()
    assert (draws == exact)[:, is_certain].float().mean() > 0.999
    scores = ((draws.mean(0) - exact) / (variances / 600).sqrt())[is_common & ~is_certain]
    assert scores.abs().max() < 5
    assert 0.85 < scores.std() < 1.15
    assert (draws.var(0).sum() / variances.sum()).item() == pytest.approx(1, abs=0.02)


def test_only_the_weight_gradient_is_estimated(device):
    layer, x, upstream = layer_and_data(device, weight_grad="mvue")
    y, grad_x, _, grad_bias = gradients(layer, layer, x, upstream)
    convert(layer, backend=layer.sp24.config.backend)
    exact = gradients(layer, layer, x, upstream)
    torch.testing.assert_close((y, grad_x, grad_bias), (exact[0], exact[1], exact[3]))


@pytest.mark.parametrize("options", BOTH, ids=str)
def test_noise_follows_the_seed_and_leaves_torchs_alone(device, options):
    def draws(seed, recompute=False):
        torch.manual_seed(0)
        layer, x, upstream = layer_and_data(device, **options)
        torch.manual_seed(seed)
        convert(layer, backend=layer.sp24.config.backend, **options)
        run = (lambda x: checkpoint(layer, x, use_reentrant=False)) if recompute else layer
        results = [gradients(run, layer, x, upstream)[2] for _ in range(2)]
        return results, torch.rand(4, device=device)

    (first, second), next_random = draws(1)
    assert not torch.equal(first, second)
    oracle.assert_same(draws(1, recompute=True)[0], [first, second])
    assert not torch.equal(draws(2)[0][0], first)
    torch.manual_seed(1)
    assert torch.equal(next_random, torch.rand(4, device=device))


def test_draws_are_uncorrelated_across_steps_calls_and_positions():
    cpu = torch.device("cpu")
    draws = []
    for step in range(3):
        noise.seek(cpu, 0, step)
        draws += [noise.uniform(torch.empty(50_001, 10)) for _ in range(2)]
    series = [column for draw in draws for column in (*draw[1:].t(), draw[:-1, 0])]
    assert all(0 < draw.min() < draw.max() < 1 for draw in draws)
    correlation = torch.corrcoef(torch.stack(series).double()).fill_diagonal_(0)
    assert correlation.abs().max() < 4.5 / 50_000**0.5


@pytest.mark.gpu
@pytest.mark.parametrize("options", BOTH, ids=str)
def test_graph_replays_draw_afresh(options):
    torch.compiler.reset()
    layer, x, upstream = layer_and_data("cuda", **options)
    compiled, seen = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), set()
    for _ in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        seen.add(gradients(compiled, layer, x, upstream)[2].sum().item())
    assert len(seen) == 6


@pytest.mark.parametrize("options", BOTH, ids=str)
def test_compiled_draws_equal_eager_ones(device, options):
    torch.compiler.reset()
    layer, x, upstream = layer_and_data(device, **options)
    results = []
    for run in (torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), layer):
        noise.seek(x.device, 0, 0)
        results.append([gradients(run, layer, x, upstream) for _ in range(2)])
    oracle.assert_same(*results)


@pytest.mark.parametrize("make", [nn.Linear, Conv1D])
@pytest.mark.parametrize("pattern", ["transposable", "rowwise"])
@pytest.mark.parametrize("tokens", [1, 197])
def test_fp8_multiplies_the_rounded_operands(device, make, pattern, tokens):
    layer, x, upstream = layer_and_data(
        device, tokens, make, fp8=True, pattern=pattern, gradient="dense"
    )
    mask = oracle.mask_for(layer.matrix, pattern)
    weight = rounded(layer.matrix, torch.float8_e4m3fn) * mask
    inputs, grad = rounded(x, torch.float8_e4m3fn), rounded(upstream, torch.float8_e5m2, 2)
    expected = (
        inputs @ weight.t() + layer.bias,
        (grad if pattern == "transposable" else upstream.double()) @ weight,
        grad.t() @ inputs * mask,
        upstream.double().sum(0),
    )
    for result, exact in zip(gradients(layer, layer, x, upstream), expected, strict=True):
        assert (result - exact).norm() < 0.01 * exact.norm()


def test_fp8_saves_its_input_in_fp8(device):
    layer, x, upstream = layer_and_data(device, 512, fp8=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        gradients(layer, layer, x, upstream)
    assert [t.dtype for t in saved if t.numel() == x.numel()] == [torch.float8_e4m3fn]


@pytest.mark.parametrize("options", [*BOTH, {"fp8": True}], ids=str)
def test_empty_zero_and_overflowing_gradients(device, options):
    for tokens, fill in ((0, 1.0), (9, 0.0)):
        layer, x, upstream = layer_and_data(device, tokens, **options)
        assert not any(g.any() for g in gradients(layer, layer, x, upstream.fill_(fill))[1:])
    for special in (torch.inf, torch.nan):
        for row in (0, 1, 8):
            upstream.normal_()[row, 3] = special
            assert not any(g.isfinite().all() for g in gradients(layer, layer, x, upstream)[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_grad": "mvu"}, "Did you mean 'mvue'"),
        ({"fp8": "yes"}, "True or False"),
        ({"fp8": True, "backend": "cusparselt"}, "our own kernels"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        convert(nn.Linear(8, 8), **options)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("pattern", ["transposable", "rowwise"])
def test_packing_again_in_backward_changes_no_gradient(device, pattern, fp8):
    layer = Sparse24Linear(80, 48, device=device, pattern=pattern, fp8=fp8)
    x = torch.randn(64, 80, device=device, requires_grad=True)
    results = []
    for repacks in (False, True):
        layer.sp24.repacks = repacks
        with torch.autocast(device, torch.bfloat16):
            loss = layer(x).square().sum()
        results.append(list(torch.autograd.grad(loss, (x, *layer.parameters()))))
    oracle.assert_same(*results)
