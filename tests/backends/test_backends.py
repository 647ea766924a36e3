"""What every backend must do, against masked dense GEMMs in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24 import masks, ops
from lightning_sp24.rules import Rule
from tests import oracle
from tests.strategies import HALF_DTYPES, LAYOUTS, lay_out, matrices, sizes

half_dtypes = st.sampled_from(HALF_DTYPES)
layouts = st.sampled_from(LAYOUTS)


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("reference", "cpu"), id="reference"),
        *(
            pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu)
            for name in ("native", "cusparselt", "dense", "reference")
        ),
    ],
)
def place(request):
    return request.param


@given(data=st.data(), dtype=half_dtypes)
def test_pack_then_unpack_is_exact_under_random_masks(place, data, dtype):
    backend, device = place
    matrix = data.draw(matrices(device, kinds=["normal", "ties"]))
    rows, cols = matrix.shape
    kept = oracle.random_mask(rows, cols, device)
    packed = ops.sparsify(matrix, dtype, masks.compress(kept), backend, columns=True)
    expected = matrix.where(kept, 0).to(dtype)
    oracle.assert_same(ops.unpack(packed.rows, rows, cols, dtype, backend), expected)
    oracle.assert_same(ops.unpack(packed.columns, cols, rows, dtype, backend), expected.t())


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
@given(data=st.data(), dtype=half_dtypes)
def test_masks_and_values_equal_the_cpu_reference(place, rule, data, dtype):
    backend, device = place
    matrix = data.draw(matrices(device))
    packed = ops.sparsify(matrix, dtype, rule, backend)
    expected = ops.sparsify(matrix.cpu().contiguous(), dtype, rule, "reference")
    assert torch.equal(packed.mask.cpu(), expected.mask)
    oracle.assert_same(ops.unpack(packed.rows, *matrix.shape, dtype, backend).cpu(), expected.rows)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_given_mask_never_hides_an_overflow(place, special):
    backend, device = place
    matrix = torch.randn(16, 24, device=device)
    kept = oracle.optimal_mask(matrix)
    row, col = (~kept).nonzero()[77].tolist()
    matrix[row, col] = special
    packed = ops.sparsify(matrix, torch.float16, masks.compress(kept), backend)
    bad = ops.unpack(packed.rows, 16, 24, torch.float16, backend).isnan()
    assert oracle.tiles(bad).any(-1).nonzero().tolist() == [[row // 4, col // 4]]
    assert ops.apply_mask(matrix, packed.mask, backend)[row, col].isnan()


@given(
    rows=sizes(300),
    depth=sizes(400),
    count=sizes(600) | st.just(0),
    dtype=half_dtypes,
    layout=layouts,
    bias_kind=st.sampled_from([None, "half", "fp32"]),
    sparse_first=st.booleans(),
)
def test_gemms(place, rows, depth, count, dtype, layout, bias_kind, sparse_first):
    backend, device = place
    matrix = torch.randn(rows, depth, device=device, dtype=dtype)
    kept = oracle.random_mask(rows, depth, device)
    dense = lay_out(torch.randn(count, depth, device=device, dtype=dtype), layout)
    bias = torch.randn(count if sparse_first else rows, device=device, dtype=dtype) * bool(
        bias_kind
    )
    given_bias = {None: None, "half": bias, "fp32": bias.float()}[bias_kind]

    packed = ops.sparsify(matrix, dtype, masks.compress(kept), backend)
    result = ops.matmul(packed.rows, rows, dense, given_bias, sparse_first, backend)

    left, right = (matrix * kept, dense) if sparse_first else (dense, matrix * kept)
    exact = left.double() @ right.double().t() + bias.double()
    plain = torch.addmm(bias, left.contiguous(), right.contiguous().t())
    oracle.assert_as_accurate(result, plain, exact)
    assert result.is_contiguous()


@given(data=st.data(), layout=layouts)
def test_multipliers_and_masked_decay(place, data, layout):
    backend, device = place
    grad = data.draw(matrices(device, kinds=["normal", "non-finite"]))
    weight = lay_out(torch.randn_like(grad), layout)
    kept = oracle.random_mask(*grad.shape, device)
    mask = masks.compress(kept)

    scaled = (grad.float() * torch.where(kept, 0.7, -0.2)).to(grad.dtype)
    oracle.assert_same(ops.apply_mask(grad, mask, backend, 0.7, -0.2), scaled)
    decayed = (grad.float() + 0.3 * weight.float() * ~kept).to(grad.dtype)
    ops.add_masked_decay_([grad], [weight], [mask], 0.3, backend)
    oracle.assert_same(grad, decayed)


def test_a_mask_of_another_shape_is_refused(place):
    backend, device = place
    mask = masks.compress(oracle.random_mask(8, 8, device))
    with pytest.raises(ValueError, match="does not fit"):
        ops.sparsify(torch.randn(8, 16, device=device), torch.bfloat16, mask, backend)
