import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24 import Sparse24Tensor, sparsify24, sparsify24_like
from tests import oracle
from tests.strategies import HALF_DTYPES, LAYOUTS, lay_out, matrices, sizes

FP8 = torch.float8_e4m3fn
ALGOS = ["optimal", "largest_abs_values_greedy", "", "causal1122", "largest_notranspose"]


def random(*shape, device, dtype=torch.bfloat16):
    return torch.randn(*shape, device=device, dtype=dtype)


def sparse_and_dense(place, *shape, algo="optimal"):
    backend, device = place
    x = random(*shape, device=device)
    sparse = sparsify24(x, algo, backend=backend)
    return sparse, x * sparse.mask()


def check(function, sparse, *operands):
    """`function` of the sparse tensor is as accurate as that of its masked dense twin."""
    dense = sparse.to_dense()
    result = function(sparse, *operands)
    exact = function(dense.double(), *(operand.double() for operand in operands))
    result = result.to_dense() if isinstance(result, Sparse24Tensor) else result
    oracle.assert_as_accurate(result, function(dense, *operands), exact)


@given(data=st.data(), algo=st.sampled_from(ALGOS), count=sizes(70), flip=st.booleans())
def test_gemms_on_either_side(place, data, algo, count, flip):
    backend, device = place
    x = data.draw(matrices(device, dtypes=HALF_DTYPES, kinds=["normal", "ties"]))
    sparse = sparsify24(x, algo, backend=backend)
    oracle.assert_same(sparse.to_dense(), x * sparse.mask())
    sparse = sparse.t() if flip else sparse

    def operand(rows, cols):
        return lay_out(
            random(rows, cols, device=device, dtype=x.dtype), data.draw(st.sampled_from(LAYOUTS))
        )

    rows, cols = sparse.shape
    check(torch.mm, sparse, operand(cols, count))
    check(lambda s, d: d @ s, sparse, operand(count, rows))
    check(lambda s, d, b: F.linear(d, s, b), sparse, operand(count, cols), operand(1, rows)[0])
    check(F.linear, sparse, operand(count, cols), operand(1, count)[0])


@given(data=st.data(), algo=st.sampled_from(ALGOS))
def test_non_finite_values_reach_the_same_outputs(place, data, algo):
    backend, device = place
    x = data.draw(matrices(device, dtypes=HALF_DTYPES, kinds=["non-finite"]))
    sparse = sparsify24(x, algo, backend=backend)
    dense = torch.rand(x.shape[1], 8, device=device, dtype=x.dtype) + 1
    result, exact = sparse @ dense, sparse.to_dense().double() @ dense.double()
    assert torch.equal(result.isfinite(), exact.isfinite())
    assert result.isfinite().all() == x.isfinite().all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_batches_and_vectors(place, mode):
    device = place[1]
    with mode():
        sparse, _ = sparse_and_dense(place, 24, 40)
        batch = random(5, 3, 40, device=device).transpose(0, 1)
        check(lambda s, x, b: F.linear(x, s, b), sparse, batch, random(24, device=device))
        check(lambda s, x: x @ s.T, sparse, batch)
        check(lambda s, x: F.linear(x, s), sparse, batch[:0])
        check(torch.matmul, sparse, batch.mT)
        check(torch.matmul, sparse, batch[0, 0])
        check(lambda s, x: F.linear(x, s), sparse, batch[0, 0])
        check(F.linear, sparse_and_dense(place, 2, 6, 40)[0], batch[0], random(5, device=device))


@pytest.mark.parametrize("shape", [(16,), (24, 1), (24, 16), ()], ids=str)
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, 2), (3, 0)])
def test_addmm_honours_its_arguments(place, shape, alpha, beta):
    sparse, _ = sparse_and_dense(place, 24, 40)
    addend = torch.full(shape, torch.nan) if beta == 0 else torch.randn(shape)
    operands = addend.to(place[1], torch.bfloat16), random(40, 16, device=place[1])
    check(lambda s, c, d: torch.addmm(c, s, d, alpha=alpha, beta=beta), sparse, *operands)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        F.silu,
        F.gelu,
        lambda s: F.gelu(s, approximate="tanh"),
        lambda s: s * s,
        lambda s: 3 * s,
        lambda s: torch.add(s, F.relu(s), alpha=-2),
        lambda s: (s.t() * s.t()).t(),
    ],
)
def test_pointwise_functions_stay_packed_in_both_orientations(place, algo, function):
    sparse, dense = sparse_and_dense(place, 70, 42, algo=algo)
    result = function(sparse)
    assert isinstance(result, Sparse24Tensor)
    oracle.assert_same(result.to_dense(), function(dense))
    oracle.assert_same(result.t() @ torch.eye(70).to(dense), function(dense).t())


def test_mul_puts_a_dense_operand_under_the_mask(place):
    sparse, dense = sparse_and_dense(place, 12, 20)
    for other in (
        torch.randn_like(dense),
        dense[0] + 1,
        torch.tensor(2.0),
        torch.randn_like(dense).float(),
    ):
        oracle.assert_same((other * sparse).to_dense(), other * dense)


def test_masks_are_compared_by_value(place):
    sparse, dense = sparse_and_dense(place, 12, 20)
    twin = sparsify24(dense.t().contiguous(), backend=place[0]).t()
    oracle.assert_same((sparse + twin).to_dense(), 2 * dense)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s: s @ s.t(), "mm.*only one sparse operand"),
        (lambda s: s * sparsify24(torch.randn(8, 16)), "mul.*masks differ.*sparsify24_like"),
        (lambda s: s + sparsify24(torch.randn(8, 16)), "add.*masks differ"),
        (lambda s: s + 1, "add.*fill the pruned"),
        (lambda s: s + torch.ones(8, 16), "add.*fill the pruned"),
        (lambda s: s * torch.ones(2, 8, 16), "mul.*broadcast"),
        (lambda s: s.view(16, 8), "view.*break its groups"),
        (lambda s: s.to(torch.int8), "_to_copy.*int8"),
        (torch.exp, "exp"),
        (torch.sum, "sum"),
        (torch.relu_, "relu_"),
        (lambda s: s[0], "select"),
    ],
)
def test_anything_else_names_the_operation_and_the_way_out(function, message):
    with pytest.raises(NotImplementedError, match=message + r".*to_dense\(\)"):
        function(sparsify24(torch.randn(8, 16)))


@pytest.mark.parametrize("shape", [(8, 16), (9, 13), (6, 14), (2, 5, 7), (0, 8)], ids=str)
@pytest.mark.parametrize("algo", ALGOS)
def test_values_and_indices_rebuild_the_tensor(place, shape, algo):
    sparse, dense = sparse_and_dense(place, *shape, algo=algo)
    values, indices = sparse.values(), sparse.indices()
    oracle.assert_same(torch.zeros_like(dense).scatter(-1, indices, values), dense)
    assert (indices.diff() > 0).all()
    assert torch.equal(
        indices // 4, (torch.arange(values.shape[-1]) // 2).to(indices).expand_as(indices)
    )


def test_views_share_storage_and_copies_do_not(place):
    sparse, dense = sparse_and_dense(place, 8, 16)
    views = sparse.t().t(), sparse.transpose(0, -1).T, sparse.view(8, -1), sparse.detach()
    copies = sparse.clone(), copy.deepcopy(sparse), sparse.t().contiguous().t()
    for tensor in (*views, *copies):
        oracle.assert_same(tensor.to_dense(), dense)
    assert all(view.packed_rows is sparse.packed_rows for view in views)
    assert all(c.packed_rows.data_ptr() != sparse.packed_rows.data_ptr() for c in copies)
    assert "shape=(16, 8)" in repr(sparse.t())
    assert str(dense + 0.0) in repr(sparse)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, FP8], ids=str)
def test_to_keeps_the_mask(place, dtype):
    if (place[0], dtype) == ("cusparselt", FP8):
        pytest.skip("FP8 runs on our own kernels")
    sparse, dense = sparse_and_dense(place, 12, 20, algo="causal1122")
    moved = sparse.t().to(dtype).cpu().to(place[1])
    assert moved.dtype == dtype
    assert torch.equal(moved.mask(), sparse.mask().t())
    oracle.assert_same(moved.to_dense().float(), dense.t().to(dtype).float())


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("flip", [False, True])
def test_a_saved_tensor_loads_without_a_gpu(place, algo, flip):
    sparse, _ = sparse_and_dense(place, 10, 22, algo=algo)
    sparse, file = sparse.t() if flip else sparse, io.BytesIO()
    torch.save(sparse, file)
    file.seek(0)
    for loaded in (
        torch.load(file, map_location="cpu", weights_only=True),
        pickle.loads(pickle.dumps(sparse)),
    ):
        assert torch.equal(loaded.mask().cpu(), sparse.mask().cpu())
        oracle.assert_same(loaded.to_dense().cpu(), sparse.to_dense().cpu())


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("out_dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("other_dtype", [FP8, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("algo", ["optimal", "largest_abs_notranspose"])
def test_scaled_mm(device, fast, out_dtype, other_dtype, algo):
    def integers(*shape):
        return torch.randint(-3, 4, shape, device=device).float()

    x = integers(150, 300)
    sparse = sparsify24(x.to(FP8), algo)
    dense = x * sparse.mask()
    scales = torch.tensor(0.5, device=device), torch.tensor([0.25], device=device)
    for on_left, other in ((True, integers(300, 70)), (False, integers(70, 150))):
        exact = dense.double() @ other.double() if on_left else other.double() @ dense.double()
        bias = integers(exact.shape[1]).to(out_dtype)
        pair = (sparse, other.to(other_dtype))[:: 1 if on_left else -1]
        result = torch._scaled_mm(*pair, *scales, bias, out_dtype=out_dtype, use_fast_accum=fast)
        oracle.assert_same(result, (exact / 8 + bias).to(out_dtype))


@pytest.mark.parametrize("out_dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("row_wise", ["a", "b", "ab"])
@pytest.mark.parametrize("algo", ["optimal", "largest_abs_notranspose"])
def test_scaled_mm_with_row_wise_scales(device, out_dtype, row_wise, algo):
    def integers(*shape):
        return torch.randint(-3, 4, shape, device=device).float()

    def scale(name, *shape):
        return (2 * integers(*shape if name in row_wise else (1, 1)) + 1) / 2**10

    # The sums overflow fp16 before they are scaled.
    x = 64 * integers(150, 300)
    sparse = sparsify24(x.to(FP8), algo)
    dense = x * sparse.mask()
    left, right = 64 * integers(70, 150), 64 * integers(300, 70)
    for pair, exact in (
        ((sparse, right.to(FP8)), dense.double() @ right.double()),
        ((left.to(FP8), sparse), left.double() @ dense.double()),
    ):
        rows, cols = exact.shape
        scales = scale("a", rows, 1), scale("b", 1, cols)
        for bias in (None, integers(cols).to(out_dtype)):
            expected = exact * scales[0] * scales[1] + (0 if bias is None else bias)
            result = torch._scaled_mm(*pair, *scales, bias, out_dtype=out_dtype)
            oracle.assert_same(result, expected.to(out_dtype))


def test_row_wise_scales_compile(device):
    def gemm(x, other, *scales):
        return torch._scaled_mm(sparsify24(x), other.t(), *scales, out_dtype=torch.float32)

    x, other = (torch.randint(-3, 4, (n, 64), device=device).float() for n in (32, 16))
    scales = torch.rand(32, 1, device=device), torch.rand(1, 16, device=device)
    compiled = torch.compile(gemm, backend="aot_eager", fullgraph=True)
    exact = (x * oracle.optimal_mask(x)).double() @ other.double().t() * scales[0] * scales[1]
    torch.testing.assert_close(compiled(x.to(FP8), other.to(FP8), *scales), exact.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_a": torch.ones(1, 16)}, r"`scale_a` one value or of shape \(16, 1\)"),
        ({"scale_b": torch.ones(16)}, r"`scale_b` one value or of shape \(1, 16\)"),
        ({"scale_b": torch.ones(1, 16).double()}, "each scale must be fp32"),
        ({"scale_result": torch.ones(())}, "scale_result"),
        ({"out_dtype": None}, "out_dtype"),
    ],
)
def test_scaled_mm_refuses_what_it_cannot_honour(options, message):
    x = torch.randn(16, 16).to(FP8)
    defaults = {"scale_a": torch.ones(()), "scale_b": torch.ones(()), "out_dtype": torch.float32}
    with pytest.raises(NotImplementedError, match=message):
        torch._scaled_mm(sparsify24(x), x, **defaults | options)


@pytest.mark.gpu
def test_scaled_mm_promotes_long_sums_unless_told_otherwise():
    x = (torch.rand(128, 16384, device="cuda") + 1).to(FP8)
    sparse, one = sparsify24(x), torch.ones((), device="cuda")
    exact = sparse.to_dense().double() @ x.double().t()
    result = torch._scaled_mm(sparse, x.t(), one, one, out_dtype=torch.bfloat16)
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["optimal", "largest_abs_notranspose"])
def test_conversion_to_and_from_torchs_own_tensor(algo):
    sparse, dense = sparse_and_dense(("native", "cuda"), 128, 256, algo=algo)
    theirs = sparse.to_semi_structured()
    assert isinstance(theirs, torch.sparse.SparseSemiStructuredTensor)
    assert torch.equal(theirs.to_dense(), dense)
    assert torch.equal(Sparse24Tensor.from_semi_structured(theirs).to_dense(), dense)
    assert torch.equal(Sparse24Tensor.from_semi_structured(theirs.t()).to_dense(), dense.t())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "algo", ["largest_values_greedy", "largest_abs_values_greedy", "causal1122"]
)
def test_masks_equal_torchs_on_tie_free_input(algo):
    magnitudes = torch.rand(64, 64, 16, device="cuda").argsort(-1) + 1
    signs = torch.randint(2, magnitudes.shape, device="cuda") * 2 - 1
    x = oracle.untile(magnitudes * signs, (256, 256)).half().contiguous()
    thread_masks = torch._sparse_semi_structured_tile(x, algo, True)[4]
    expected = torch._sparse_semi_structured_apply_dense(x, thread_masks)
    assert torch.equal(sparsify24(x, algo).to_dense(), expected)
    assert torch.equal(sparsify24_like(x, sparsify24(x, algo), out_dense=True), expected)


def test_a_tensor_packed_once_serves_under_inference_mode():
    sparse, batch = sparsify24(torch.randn(8, 8)), torch.randn(2, 8, 3)
    expected = sparse.to_dense() @ batch
    with torch.inference_mode():
        torch.testing.assert_close(sparse.detach().view(8, 8) @ batch, expected)


def test_a_scalar_tensor_is_not_rounded_before_it_multiplies():
    sparse, factor = sparsify24((torch.randn(4, 4) * 1e4).half()), torch.tensor(1e-8)
    oracle.assert_same((sparse * factor).to_dense(), sparse.to_dense() * factor)
    assert (sparse * factor).to_dense().any()


def test_linear_takes_a_bias_with_more_axes():
    sparse, x, bias = sparsify24(torch.randn(8, 8)), torch.randn(2, 3, 8), torch.randn(3, 8)
    torch.testing.assert_close(F.linear(x, sparse, bias), x @ sparse.to_dense().t() + bias)


def test_data_cannot_be_replaced():
    with pytest.raises(NotImplementedError, match="data"):
        sparsify24(torch.randn(4, 4)).data = sparsify24(torch.randn(4, 4))
