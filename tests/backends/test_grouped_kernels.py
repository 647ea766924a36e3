"""Routing and the grouped GEMM, on exact integers. `make sanitize` runs this file too."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24.backends import BACKENDS, noise
from lightning_sp24.backends.base import Forms, Operand, WithAmax
from lightning_sp24.backends.grouped import GROUPED
from lightning_sp24.core.routing import sort_choices
from tests import oracle
from tests.backends.test_dense_kernels import as_numbers
from tests.backends.test_kernels import E4M3, E5M2, leaving, needs_hopper

BF16, FP16 = torch.bfloat16, torch.float16
COUNTS = [128, 0, 640, 256, 0]
"""Half a tile, none, whole ones and a half, one, and none at the end."""


@pytest.fixture(params=["reference", pytest.param("native", marks=[pytest.mark.gpu, needs_hopper])])
def name(request):
    with torch.device("cuda" if request.param == "native" else "cpu"):
        yield request.param


def integers(*shape):
    """Their products, and sums of thousands of them, are exact in every dtype's GEMM."""
    return torch.randint(-2, 3, shape).float()


def scale_of(dtype, value):
    return torch.tensor(value) if dtype.itemsize == 1 else None


def operand(name, matrix, dtype, form, scale):
    """With the matrix that it stands for."""
    if form == "packed":
        matrix = matrix * oracle.rowwise_mask(matrix)
        source, one = matrix.to(FP16 if dtype == FP16 else BF16), scale_of(dtype, 1.0)
        storage = BACKENDS[name].prepare(source, dtype, one, Forms(top=True)).top
        return Operand(storage, scale, len(matrix), dtype), matrix.double()
    data = matrix.t().contiguous().t() if form == "columns" else matrix.contiguous()
    return Operand(data.to(dtype), scale), matrix.double()


def spans(counts):
    ends = list(itertools.accumulate(counts))
    return torch.tensor(ends).int(), list(map(slice, [0, *ends], ends))


def check_by_stack(name, dtypes, form, is_wide, shape, counts, rows_form="rows"):
    (outputs, inputs), (ends, expert_rows) = shape, spans(counts)
    whole = (outputs, len(counts) * inputs) if is_wide else (len(counts) * outputs, inputs)
    stack, matrix = operand(name, integers(*whole), dtypes[0], form, scale_of(dtypes[0], 0.5))
    rows, x = operand(
        name, integers(sum(counts) + 128, inputs), dtypes[1], rows_form, scale_of(dtypes[1], 4.0)
    )
    is_fp8 = rows.scale is not None
    dtype = BF16 if is_fp8 else dtypes[1]
    found = GROUPED[name].by_stack(rows, stack, ends, shape, dtype)
    parts = zip(expert_rows, matrix.chunk(len(counts), int(is_wide)), strict=True)
    expected = (torch.cat([x[span] @ expert.T for span, expert in parts]) * (1 + is_fp8)).to(dtype)
    oracle.assert_same(found[: sum(counts)], expected)


@pytest.mark.parametrize("is_wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("dtypes", "form"),
    [
        *itertools.product([(BF16, BF16), (FP16, FP16)], ["packed", "rows", "columns"]),
        *itertools.product([(E4M3, E4M3), (E4M3, E5M2)], ["packed", "rows"]),
    ],
    ids=str,
)
def test_each_expert_multiplies_its_own_rows(name, dtypes, form, is_wide):
    check_by_stack(name, dtypes, form, is_wide, (320, 192), COUNTS)
    check_by_stack(name, dtypes, form, is_wide, (64, 64), [0, 128])


@pytest.mark.parametrize("is_wide", [False, True], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("dtypes", "form"),
    [
        *itertools.product([(BF16, BF16), (FP16, FP16)], ["rows", "columns"]),
        *itertools.product([(E4M3, E4M3), (E4M3, E5M2)], ["rows"]),
    ],
    ids=str,
)
def test_the_rows_can_be_the_packed_operand(name, dtypes, form, is_wide):
    check_by_stack(name, dtypes, form, is_wide, (320, 192), COUNTS, "packed")
    check_by_stack(name, dtypes, form, is_wide, (64, 64), [0, 128], "packed")


@pytest.mark.parametrize("counts", [[0, 0], [384], [0] * 70 + [256, 128]], ids=len)
def test_none_or_all_of_the_rows(name, counts):
    check_by_stack(name, (BF16, BF16), "packed", False, (128, 64), counts)
    check_by_stack(name, (BF16, BF16), "rows", False, (128, 64), counts, "packed")


def check_sums(name, dtypes, form, transposed, dtype, shape, counts):
    (ends, expert_rows), tokens = spans(counts), sum(counts) + 128
    dense_form = "rows" if dtypes[1].itemsize == 1 else "columns"
    left, grad = operand(
        name, integers(shape[0], tokens), dtypes[0], "rows", scale_of(dtypes[0], 0.5)
    )
    if form == "packed":
        # It is 2:4 already, which the estimate keeps as it is.
        grad[:, ::2] = 0
        source = grad.T.to(FP16 if dtypes[0] == FP16 else BF16).contiguous()
        forms, one = Forms(estimate=True), scale_of(dtypes[0], 1.0)
        estimate = BACKENDS[name].prepare(source, dtypes[0], one, forms).estimate
        left = Operand(estimate, left.scale, shape[0], dtypes[0])
    else:
        left, _ = operand(name, grad.float(), dtypes[0], dense_form, left.scale)
    right, x = operand(
        name, integers(shape[1], tokens), dtypes[1], dense_form, scale_of(dtypes[1], 2.0)
    )
    sums = [grad[:, span] @ x[:, span].T for span in expert_rows]
    expected = torch.cat([total.T if transposed else total for total in sums])
    if dtypes[0] == E4M3:  # the packed input, which comes second
        left, right, transposed = right, left, not transposed
    found = GROUPED[name].sums(left, right, ends, transposed, dtype)
    # Past a few stages, FP8 sums are carried in a way that rounds.
    slack = 0.25 if dtypes[0].itemsize == 1 else 0
    torch.testing.assert_close(found, expected.to(dtype), atol=slack, rtol=slack / 32)
    assert not found.chunk(len(counts))[counts.index(0)].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "form"),
    [
        *itertools.product([(BF16, BF16), (FP16, FP16), (E5M2, E4M3)], ["packed", "dense"]),
        ((E4M3, E5M2), "packed"),
    ],
    ids=str,
)
def test_each_expert_sums_its_own_columns(name, dtypes, form, transposed):
    for dtype in (FP16 if dtypes[0] == FP16 else BF16, torch.float32):
        check_sums(name, dtypes, form, transposed, dtype, (192, 320), COUNTS)
    check_sums(name, dtypes, form, transposed, torch.float32, (320, 448), [0, 128])


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("form", ["packed", "rows"])
def test_a_cluster_takes_many_tiles_of_several_experts(form):
    with torch.device("cuda"), leaving(4):
        for dtypes in ((BF16, BF16), (E4M3, E4M3)):
            check_by_stack("native", dtypes, form, False, (576, 448), COUNTS)
            check_by_stack("native", dtypes, "rows", form == "rows", (576, 448), COUNTS, "packed")
        for dtypes in ((BF16, BF16), (E5M2, E4M3)):
            check_sums("native", dtypes, form, False, BF16, (576, 320), COUNTS)


@needs_hopper
@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("form", ["packed", "rows"])
def test_several_bands_and_long_sums(form):
    with torch.device("cuda"):
        check_by_stack("native", (BF16, BF16), form, False, (8512, 512), [1152, 0, 2176])
        check_by_stack("native", (BF16, BF16), form, True, (512, 4160), [128] * 300)
        check_by_stack("native", (BF16, BF16), "rows", True, (704, 512), [8832, 0, 128], "packed")
        check_sums("native", (BF16, BF16), form, True, torch.float32, (4416, 576), [8192, 0, 128])


@given(
    chosen=st.lists(st.lists(st.integers(-1, 4), min_size=2, max_size=2)),
    multiple=st.sampled_from([1, 4, 128]),
)
def test_each_choice_gets_one_row_of_its_expert(chosen, multiple):
    flat = list(itertools.chain(*chosen))
    ends, choices, places = sort_choices(torch.tensor(flat).view(-1, 2), 4, multiple)
    expected, expected_ends = [], []
    for expert in range(4):
        expected += [i for i, choice in enumerate(flat) if choice == expert]
        expected += [-1] * (-len(expected) % multiple)
        expected_ends.append(len(expected))
    assert ends.tolist() == expected_ends
    assert choices.tolist() == expected + [-1] * (len(choices) - len(expected))
    assert len(choices) % multiple == 0
    rows = [expected.index(i) if 0 <= choice < 4 else -1 for i, choice in enumerate(flat)]
    assert places.flatten().tolist() == rows


def some_routing(tokens=90, active=3):
    return sort_choices(torch.randint(6, (tokens, active)), 5, 128)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("cols", [8, 712])
def test_gathering_and_combining(name, dtype, cols):
    routing, grouped = some_routing(), GROUPED[name]
    x, scores, rows = integers(90, cols), integers(90, 3), integers(len(routing.choices), cols)
    is_chosen = routing.places.unsqueeze(2) == torch.arange(len(rows))
    weights = (is_chosen * scores.unsqueeze(2)).sum(1)
    gathered = grouped.gather(WithAmax(x.to(dtype), None), routing, WithAmax(scores, None)).plain
    oracle.assert_same(gathered, (weights.T @ x).to(dtype))

    poisoned = rows.where(routing.choices.unsqueeze(1) >= 0, torch.nan).to(dtype)
    oracle.assert_same(grouped.combine(poisoned, routing, scores, torch.float32), weights @ rows)
    plain_sum = (is_chosen.sum(1).float() @ rows).to(dtype)
    oracle.assert_same(grouped.combine(poisoned, routing, None, dtype), plain_sum)
    dots = (is_chosen * (x @ rows.T).unsqueeze(1)).sum(2)
    oracle.assert_same(grouped.score_gradients(poisoned, routing, x.to(dtype)), dots)


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2], ids=str)
def test_a_gather_writes_the_references_forms(dtype):
    is_fp8, results = dtype.itemsize == 1, []
    with torch.device("cuda"):
        routing, x, scores = some_routing(), torch.randn(90, 576).to(BF16), torch.rand(90, 3)
    inputs = [
        WithAmax(matrix, matrix.abs().max().float() if is_fp8 else None) for matrix in (x, scores)
    ]
    wanted = Forms(is_fp8, is_fp8, estimate=True, plain=True)
    for name in ("native", "reference"):
        noise.seek(x.device, 0, 0)
        fp8 = dtype if is_fp8 else E4M3
        result = GROUPED[name].gather(inputs[0], routing, inputs[1], wanted, fp8)
        results.append(as_numbers(BACKENDS[name], result, dtype, result.plain.shape))
    oracle.assert_same(*results)
