"""Meta tensors give shapes and dtypes on every backend, without a GPU and without a warning."""

import pytest
import torch
import torch.nn.functional as F

from lightning_sp24 import (
    Sparse24ActivationLinear,
    Sparse24Linear,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
)

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("undecided")]
BACKENDS = ["auto", "native", "cutlass", "cusparselt", "reference"]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def assert_meta(tensor, *shape, dtype=torch.bfloat16):
    assert (tensor.shape, tensor.dtype, tensor.is_meta) == (shape, dtype, True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("algo", ["optimal", "", "causal1122", "largest_notranspose"])
def test_tensors(backend, algo):
    x, y, weight = meta(10, 24), meta(10, 24), meta(6, 24)
    sparse = sparsify24(x * 2, algo, backend=backend)
    assert "device='meta'" in repr(sparse)
    assert_meta(sparse.t().to_dense(), 24, 10)
    assert_meta(sparse.values(), 10, 12)
    assert_meta(sparse.mask(), 10, 24, dtype=torch.bool)
    assert_meta(sparse.half(), 10, 24, dtype=torch.float16)
    assert_meta(sparsify24_like(y, sparse, out_dense=True), 10, 24)
    gated = F.gelu(sparse) * sparsify24_like(y, sparse, backend=backend)
    output = F.linear(gated + sparsify24_ste(y, algo, backend, 0.5), weight, meta(6))
    assert_meta(output, 10, 6)
    output.sum().backward()
    for leaf in (x, y, weight):
        assert_meta(leaf.grad, *leaf.shape)


@pytest.mark.parametrize("backend", BACKENDS)
def test_scaled_mm(backend):
    left, right = (meta(*shape, dtype=torch.float8_e4m3fn).detach() for shape in ((8, 32), (32, 4)))
    scales = torch.empty(8, 1, device="meta"), torch.empty(1, 4, device="meta")
    sparse = sparsify24(left, backend=backend)
    assert_meta(torch._scaled_mm(sparse, right, *scales, out_dtype=torch.bfloat16), 8, 4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((Sparse24Linear, {"backend": backend}) for backend in BACKENDS),
        *((Sparse24ActivationLinear, {"backend": backend}) for backend in BACKENDS),
        (Sparse24Linear, {"backend": "native", "fp8": True, "weight_grad": "mvue"}),
    ],
)
def test_layers(kind, options):
    layer, x = kind(32, 16, device="meta", dtype=torch.bfloat16, **options), meta(2, 5, 32)
    assert_meta(output := layer(x), 2, 5, 16)
    output.sum().backward()
    for leaf in (x, layer.weight, layer.bias):
        assert_meta(leaf.grad, *leaf.shape)


def test_a_forced_backend_is_checked_once_the_layer_has_data():
    layer = Sparse24Linear(8, 8, device="meta", backend="native")
    layer(meta(4, 8, dtype=torch.float32))
    with pytest.raises(RuntimeError, match="backend='native' cannot run"):
        layer.to_empty(device="cpu")(torch.ones(4, 8))


def test_a_tensor_moves_to_meta(place):
    backend, device = place
    sparse = sparsify24(torch.randn(8, 16, device=device).bfloat16(), backend=backend)
    assert_meta(sparse.to("meta") @ meta(16, 4), 8, 4)
