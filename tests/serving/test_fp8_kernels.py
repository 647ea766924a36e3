"""The kernels that scale FP8 by rows, on numbers whose sums are exact."""

import pytest
import torch

from lightning_sp24.activations import Activation
from lightning_sp24.backends import kernels
from lightning_sp24.backends.base import Scaled
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.serving import packed_gemm, row_scaling
from tests import oracle
from tests.backends.test_kernels import STREAMING, STREAMING_TILES, gemm_kernels, needs_hopper
from tests.serving.test_fp8 import BF16, rounded_tokens, uneven
from tests.strategies import HALF_DTYPES

pytestmark = [pytest.mark.gpu, needs_hopper]
DEVICE = "cuda"
WITHOUT_FP8 = {9, 11, 12, 13, 14}  # the streaming tiles that have no registers for it


def signs(rows, cols, dtype=BF16, density=1.0):
    """Each row is -1, 0 and 1, times its own power of two. Even FP8's short sums hold those."""
    values = torch.randint(-1, 2, (rows, cols), device=DEVICE)
    values *= torch.rand(rows, cols, device=DEVICE) < density
    return (values * 2.0 ** torch.randint(-3, 3, (rows, 1), device=DEVICE)).to(dtype)


def tokens_of(rows, cols, dtype=BF16):
    """Their scales are powers of two as well, as 448 is seven times one."""
    return signs(rows, cols, dtype) * 7 / 8


def weight_of(rows, cols, dtype=BF16):
    """Sparse enough that no partial sum has more bits than the tensor cores keep."""
    weight = signs(rows, cols, dtype, density=min(1.0, 300 / cols))
    weight *= oracle.rowwise_mask(torch.rand(rows, cols, device=DEVICE))
    return weight, packed_gemm.pack(weight, fp8=True)


def assert_gemm(kernel, weight, packed, tokens, casts=False):
    (rows, cols), dtype = weight.shape, weight.dtype
    x, bias = tokens_of(tokens, cols, dtype), signs(1, rows, dtype)[0]
    exact = x.double() @ weight.double().t() + bias
    x, token_scales = (x, None) if casts else row_scaling.quantize_tokens(x)
    scaled = Scaled(kernels.E4M3_BY_ROW, (packed[1], token_scales))
    found = NativeBackend(kernel).matmul(packed[0], rows, x, bias, False, dtype, scaled)
    # The tiled GEMM carries a long sum with a factor that is no power of two.
    slack = 0.1 * weight.abs().amax(1) * 4 if kernel > 0 and cols > 2048 else 0
    assert ((found - exact).abs() <= slack + exact.abs() * torch.finfo(dtype).eps / 2).all()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (7, 1040), (3, 14336), (2, 33296)], ids=str)
def test_the_cast_is_exact(shape, dtype):
    x = uneven(shape[0], shape[1] + 8, DEVICE, dtype)[:, 8:]
    x[0, -1] = 448
    values, scales = kernels.cast_rows(x, None)
    assert (values.double() * scales.unsqueeze(1)).equal(rounded_tokens(x))
    assert scales.equal(row_scaling.quantize_tokens(x)[1])


@pytest.mark.parametrize("activation", Activation)
def test_the_cast_applies_the_gate(activation):
    x = torch.randn(5, 2 * 1088, device=DEVICE, dtype=BF16)
    gates, factors = x.double().chunk(2, 1)
    wanted = rounded_tokens((activation.of(gates).to(BF16) * factors).to(BF16))
    values, scales = kernels.cast_rows(x, activation)
    found = values.double() * scales.unsqueeze(1)
    assert (~found.isclose(wanted, rtol=0.02)).double().mean() < 0.05  # its exp is not exact
    assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("tile", sorted({*range(STREAMING_TILES)} - WITHOUT_FP8))
def test_every_streaming_configuration(tile):
    weight, packed = weight_of(200, 4752)  # 38 steps: three runs, and a ragged end
    for splits, tokens in zip(range(1, 9), (3, 261, 77, 8, 150, 1, 256, 33), strict=True):
        assert_gemm(STREAMING - 8 * tile - splits, weight, packed, tokens)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shape", [(10, 16), (130, 1168), (70, 9232)], ids=str)
def test_the_streaming_gemm_casts_few_tokens_itself(shape, dtype):
    weight, packed = weight_of(*shape, dtype)
    for splits, tokens in ((1, 2), (2, 1), (3, 2), (8, 2), (0, 1)):
        assert_gemm(STREAMING - splits, weight, packed, tokens, casts=True)


def test_it_casts_as_the_separate_kernel_does():
    """The weight picks single inputs, so the result is the rounded input itself."""
    identity = torch.eye(1168, device=DEVICE, dtype=BF16)
    x, packed = uneven(9, 1168, DEVICE), packed_gemm.pack(identity, fp8=True)
    for tokens in (1, kernels.MOST_CAST_ROWS, 9):
        found = packed_gemm.linear(x[:tokens], *packed, 1168, None)
        assert found.equal(rounded_tokens(x[:tokens]).float().to(BF16))


@pytest.mark.parametrize("kernel", gemm_kernels()[1:])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_every_tiled_configuration(kernel, dtype):
    for rows, cols, tokens in ((10, 32, 7), (328, 208, 397), (130, 4752, 264)):
        assert_gemm(kernel, *weight_of(rows, cols, dtype), tokens)


@pytest.mark.parametrize("shape", [(64, 192), (320, 128)], ids=str)
def test_each_expert_has_its_own_scales(shape):
    (rows, cols), sizes = shape, [128, 0, 384, 256]
    weight, packed = weight_of(len(sizes) * rows, cols)
    x = tokens_of(sum(sizes), cols)
    ends = torch.tensor(sizes, device=DEVICE).cumsum(0).int()
    pairs = zip(x.double().split(sizes), weight.double().split(rows), strict=True)
    exact = torch.cat([tokens @ matrix.t() for tokens, matrix in pairs])
    assert packed_gemm.matmul_fp8(x, *packed, rows, None, None, ends).equal(exact.to(BF16))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", [(64, 192), (320, 2112)], ids=str)
def test_each_token_takes_the_matrix_that_it_chooses(shape, fp8):
    (rows, cols), choices = shape, torch.tensor([4, 0, 2, 2, 1, 4, 3, 0, 1, 4], device=DEVICE)
    weight, x = weight_of(5 * rows, cols)[0], tokens_of(len(choices), cols)
    exact = (weight.double().view(5, rows, cols)[choices] @ x.double().unsqueeze(2)).squeeze(2)
    packed = packed_gemm.pack(weight, fp8)
    for count in (1, len(choices)):
        found = packed_gemm.matmul_chosen(x[:count], *packed, rows, choices[:count])
        assert found.equal(exact[:count].to(BF16))


@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_captured_graph_follows_its_input(tokens):
    weight, packed = weight_of(1024, 2048)
    x, graph = tokens_of(tokens, 2048), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = packed_gemm.linear(x, *packed, 1024, None)
    x.copy_(tokens_of(tokens, 2048))
    graph.replay()
    assert found.equal((x.double() @ weight.double().t()).to(BF16))
