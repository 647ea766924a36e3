"""The kernels around the sparse GEMM. `make sanitize` runs this file under compute-sanitizer."""

import itertools
import random
import re
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from lightning_sp24 import masks, ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends import BACKENDS, estimate, kernels, noise
from lightning_sp24.backends.base import Activating, Forms, Loss, Pruning, Term
from lightning_sp24.rules import Rule
from tests import oracle
from tests.backends.test_kernels import E4M3, E5M2, needs_hopper, small_integers
from tests.strategies import HALF_DTYPES, LAYOUTS, lay_out

NATIVE, REFERENCE = BACKENDS["native"], BACKENDS["reference"]
DTYPES = (*HALF_DTYPES, torch.float32)


def as_numbers(backend, result, dtype, shape):
    """Every form of a result but its sums."""
    packed = (result.top, shape), (result.estimate, shape[::-1])
    forms = [backend.unpack(data, *sides, dtype) for data, sides in packed if data is not None]
    forms += [result.plain, result.scale, result.cast, result.cast_t]
    return [form.float() for form in forms if form is not None]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 3), (139, 76), (128, 192)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_casts_as_torch_does(shape, layout):
    for source_dtype, dtype in itertools.product(DTYPES, DTYPES):
        source = lay_out(torch.randn(shape, device="cuda", dtype=source_dtype), layout)
        source[0, 0] = torch.inf
        for out_layout in ("contiguous", layout):
            out = lay_out(source.new_full(shape, torch.nan, dtype=dtype), out_layout)
            kernels.copy(source, out)
            oracle.assert_same(out, source.to(dtype))


def in_padded_rows(matrix):
    """As an aligned head gives its logits, with what must not be read between the rows."""
    classes = matrix.shape[1]
    return torch.nn.functional.pad(matrix, (0, -classes % 64), value=torch.nan)[:, :classes]


@pytest.mark.parametrize("classes", [2, 33, 4096, 4097, 50257])
@pytest.mark.parametrize("heat", [1, 2])
def test_the_divergence_equals_it_in_fp64(classes, heat, device):
    backend, counted = NATIVE if device == "cuda" else REFERENCE, torch.arange(5).to(device) != 1
    weights = torch.rand(5, device=device) * counted
    layouts = itertools.cycle((in_padded_rows, lambda matrix: lay_out(matrix, "transposed")))
    for dtypes, layout in zip(itertools.product(DTYPES, DTYPES), layouts, strict=False):
        student, teacher = (
            torch.randn(5, classes, device=device).mul(4).to(dtype) for dtype in dtypes
        )
        student -= 100  # as GPT-2's are
        student[1], teacher[2, -1] = torch.nan, -torch.inf
        student[3, 0] = teacher[3, 0] = -torch.inf
        teacher[4, : classes // 2] = torch.finfo(teacher.dtype).min
        own, theirs = ((logits.double() / heat).softmax(1) for logits in (student, teacher))
        expected = (theirs.xlogy(theirs) - theirs.xlogy(own)).sum(1).where(counted, 0)
        student, teacher = in_padded_rows(student), layout(teacher)
        by_row, log_sums = backend.divergence(student, teacher, counted, heat)
        torch.testing.assert_close(by_row, expected.float(), rtol=1e-5, atol=1e-4)
        loss = Loss(student, None, Term(teacher, log_sums, weights, heat))
        torch.testing.assert_close(
            backend.loss_gradient(loss, Forms(plain=True)).plain,
            ((own - theirs) * weights[:, None]).where(counted[:, None], 0).to(dtypes[0]),
            rtol=max(torch.finfo(dtypes[0]).eps, 1e-5),
            atol=1e-5,
        )


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1], ids=["student", "teacher"])
def test_a_logit_that_has_overflowed_spoils_its_row_of_the_divergence(fault, side, device):
    backend, logits = NATIVE if device == "cuda" else REFERENCE, torch.randn(2, 3, 5000).to(device)
    logits[side, 1, 4500], weights = fault, logits.new_ones(3)
    by_row, log_sums = backend.divergence(*logits, weights.bool(), 1.0)
    loss = Loss(logits[0], None, Term(logits[1], log_sums, weights))
    gradient = backend.loss_gradient(loss, Forms(plain=True)).plain
    assert by_row.isnan().tolist() == gradient.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 3), (139, 76), (128, 192)], ids=str)
def test_dequantizing(shape):
    matrix, scale = torch.randn(shape, device="cuda").to(E4M3), torch.tensor(0.25, device="cuda")
    result = NATIVE.dequantize(matrix, scale, torch.bfloat16)
    oracle.assert_same(result, (matrix.float() / 4).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 3), (139, 76), (4100, 4099)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset", "strided"])
def test_the_fp8_scale_sees_every_entry(shape, layout):
    places = (0, 0), (-1, -1), (shape[0] // 2, shape[1] // 3)
    for dtype, place in zip(DTYPES, places, strict=True):
        matrix = lay_out(torch.zeros(shape, device="cuda", dtype=dtype), layout)
        for value in (0, -300, 448, 1e-5, torch.inf, torch.nan):
            matrix[place] = value
            scales = [backend.fp8_scale(matrix, E5M2, 2) for backend in (NATIVE, REFERENCE)]
            oracle.assert_same(*scales)
            oracle.assert_same(NATIVE.amax(matrix), matrix.abs().max().float())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shape", [(1, 3, 5), (139, 76, 30), (128, 192, 256)], ids=str)
def test_the_dense_gemm(dtype, shape):
    rows, depth, cols = shape
    left, right = (small_integers(n, depth, dtype=dtype) for n in (rows, cols))
    exact, bias = left.double() @ right.double().t(), small_integers(cols, dtype=torch.float32)
    for layouts in itertools.product(("contiguous", "transposed", "offset"), repeat=2):
        operands = *map(lay_out, (left, right), layouts), None
        oracle.assert_same(NATIVE.dense_matmul(*operands, bias, dtype), (exact + bias).to(dtype))
        total = NATIVE.dense_matmul(*operands, None, torch.float32)
        oracle.assert_same(total, exact.float())


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [(E5M2, E4M3), (E4M3, E5M2)], ids=str)
@pytest.mark.parametrize("out_dtype", DTYPES)
def test_the_dense_fp8_gemm(dtypes, out_dtype):
    left, right = small_integers(48, 208), small_integers(80, 208)
    scales = torch.tensor(4.0, device="cuda"), torch.tensor(0.5, device="cuda")
    result = NATIVE.dense_matmul(left.to(dtypes[0]), right.to(dtypes[1]), scales, None, out_dtype)
    oracle.assert_same(result, (2 * left.double() @ right.double().t()).to(out_dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", [Rule.OPTIMAL, Rule.ROWWISE_ABS], ids=lambda rule: rule.name)
def test_more_weights_than_one_launch_takes(device, dtype, rule):
    sizes = random.Random(0)
    shapes = [(sizes.randint(1, 150), sizes.randint(1, 150)) for _ in range(130)] + [(1100, 1030)]
    weights, grads = (
        [
            lay_out(torch.randn(shape, device=device, dtype=dtype), sizes.choice(LAYOUTS))
            for shape in shapes
        ]
        for _ in range(2)
    )
    before = [oracle.random_mask(*shape, device) for shape in shapes]
    previous = list(map(masks.compress, before))
    chosen = list(map(torch.empty_like, previous))
    ops.select_masks_(weights, chosen, rule, "auto")
    tallies = ops.tally(weights, chosen, previous, "auto")
    decayed = [grad.clone() for grad in grads]
    ops.add_masked_decay_(decayed, weights, chosen, 0.25, "auto", torch.tensor(2.0))

    for i, weight in enumerate(weights):
        assert torch.equal(chosen[i], ops.select_mask(weight, rule, "reference"))
        kept, squares = masks.expand(chosen[i], *weight.shape), weight.double().square()
        sums = [matrix.sum().item() for matrix in (kept, kept ^ before[i], squares * kept, squares)]
        assert tallies[i].tolist()[:2] == sums[:2]
        assert tallies[i].tolist()[2:] == pytest.approx(sums[2:], rel=1e-5)
        oracle.assert_same(decayed[i], (grads[i].float() + weight.float() / 2 * ~kept).to(dtype))


def test_our_cublaslt_constants_are_those_of_its_header():
    packages = [
        package
        for package in distributions()
        if package.name.replace("_", "-").startswith("nvidia-cublas")
    ]
    headers = [
        f for package in packages for f in package.files if f.name in ("cublasLt.h", "cublas_api.h")
    ]
    if not headers:
        pytest.skip("needs a CUDA build of torch")
    definition = re.compile(r"\b(CUBLAS\w+) = (\d+)\b")
    theirs = dict(definition.findall("".join(header.read_text() for header in headers)))
    ours = dict(
        definition.findall((Path(__file__).parents[2] / "csrc/gemm/cublaslt.h").read_text())
    )
    assert len(ours) > 10
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.gpu
@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_gated", [False, True])
def test_activations_and_their_gradients(activation, dtype, is_gated):
    source, factor, grad = (torch.randn(67, 40, device="cuda").to(dtype) * 3 for _ in range(3))
    source[0, :5] = torch.tensor([0, -100, 50, -20, 1e-4])
    leaves = [tensor.double().requires_grad_() for tensor in (source, factor)[: 1 + is_gated]]
    exact = activation.of(leaves[0]) * (leaves[1] if is_gated else 1)
    expected = exact, *torch.autograd.grad(exact, leaves, grad.double())

    inputs = Activating(activation), source, factor if is_gated else None, Forms(plain=True)
    results = NATIVE.activate(*inputs) + NATIVE.activate(*inputs, grad, Forms(plain=True))
    for result, wanted in zip(results, (exact, *expected), strict=True):
        torch.testing.assert_close(
            result.plain.double(), wanted, rtol=torch.finfo(dtype).eps, atol=1e-4
        )
    source[0, :2] = torch.tensor([torch.nan, torch.inf])
    assert not NATIVE.activate(*inputs)[0].plain[0, :2].isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "activation", [Activation.RELU, Activation.SQUARED_RELU], ids=lambda activation: activation.name
)
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("factor", ["none", "apart", "joined"])
@pytest.mark.parametrize("fp8", [False, True])
def test_every_form_of_them_equals_the_reference(activation, dtype, factor, fp8):
    is_joined = factor == "joined"
    shapes = [(1, 64), (139, 192), (256, 128)] if is_joined else [(1, 8), (139, 200)]
    for (rows, cols), pruning in itertools.product(shapes, Pruning):
        how, seen = Activating(activation, fp8, is_joined, pruning), []
        widths = cols * (1 + is_joined), cols, cols
        source, up, grad = (torch.randn(rows, n, device="cuda").to(dtype) for n in widths)
        given = how, source, up if factor == "apart" else None
        gradients = Forms(fp8, fp8, True, True, column_sums=not is_joined, plain=True)
        for backend in (NATIVE, REFERENCE):
            noise.seek(source.device, 7, 0)
            results = backend.activate(*given, Forms(cast=fp8, top=True, plain=True))
            hidden = Forms(cast_t=fp8, estimate=True, plain=True)
            results += backend.activate(*given, hidden, grad.clone(), gradients)
            exact = [noise.key(source.device).clone()]
            for index, result in enumerate(results):
                stored = dtype if not fp8 else E4M3 if index < 2 else E5M2
                exact += as_numbers(backend, result, stored, (rows, widths[index < 2]))
            seen.append((exact, [result.column_sums for result in results]))
        # A subnormal level can round so that a zero is raised to it, and zeros differ in sign.
        torch.testing.assert_close(seen[0][0], seen[1][0], rtol=0, atol=1e-6)
        torch.testing.assert_close(seen[0][1], seen[1][1], rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(384, 64), pytest.param((8320, 2112), marks=pytest.mark.heavy)])
def test_their_scales_see_every_used_row_and_no_other(shape):
    how, forms = Activating(Activation.RELU, is_fp8=True), Forms(cast_t=True)
    used = torch.tensor(shape[0] - 128, device="cuda", dtype=torch.int32)
    for place in ((0, 0), (shape[0] - 129, -1)):
        source, factor, grad = torch.ones(3, *shape, device="cuda", dtype=torch.bfloat16)
        source[place], factor[place], grad[place], source[-128:] = 4, 64, 2, torch.nan
        results = NATIVE.activate(how, source, factor, forms, grad, forms, used)
        assert [result.scale.item() for result in results] == [1, 2**-7, 2**-11]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_adding(dtype):
    left, right = (torch.randn(67, 40, device="cuda").to(dtype) for _ in range(2))
    for out in (dtype, torch.float32):
        oracle.assert_same(NATIVE.add(left, right, out), left.to(out) + right.to(out))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_the_dense_gemm_can_add_to_its_output(dtype):
    left, right, out = (
        torch.randint(-2, 3, shape, device="cuda").to(dtype)
        for shape in ((67, 12), (12, 40), (67, 40))
    )
    expected = out + left @ right
    NATIVE.add_matmul_(out, left, right.t())
    oracle.assert_same(out + 0, expected + 0)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 3), (139, 203), (64, 4360)], ids=str)
@pytest.mark.parametrize("cap", [None, 9.0])
@pytest.mark.parametrize("terms", ["labels", "teacher", "labels and teacher"])
def test_a_loss_and_every_form_of_its_gradient(dtype, shape, cap, terms, device, monkeypatch):
    monkeypatch.setattr("lightning_sp24.backends.reference._CHUNK_ENTRIES", 1000)
    backend, rows = NATIVE if device == "cuda" else REFERENCE, torch.arange(shape[0]).to(device)
    output = (3 * torch.randn(shape, device=device)).requires_grad_()
    exact = output if cap is None else cap * (output / 4).tanh()
    logits, labels = exact.detach().to(dtype), torch.randint(1, shape[1], shape[:1], device=device)
    teacher = 3 * torch.randn_like(logits)
    if cap is None:
        logits[:, 0] = teacher[:, 0] = -torch.inf  # a class that is banned
    counted, taught = (rows % 3 != 1) & ("labels" in terms), (rows % 4 != 1) & ("teacher" in terms)
    weights = torch.rand(2, shape[0], device=device) * torch.stack((counted, taught))
    wide, targets = logits.float().requires_grad_(), (teacher.float() / 2).softmax(1)
    torch.nn.functional.cross_entropy(wide, labels, reduction="none").backward(weights[0])
    (wide / 2).log_softmax(1).backward(-2 * weights[1, :, None] * targets)
    (expected,) = torch.autograd.grad(exact + 0, output, wide.grad)
    logits[~(counted | taught)], teacher[~taught] = torch.nan, torch.nan

    log_sums = backend.log_sum_exp(logits, counted)
    torch.testing.assert_close(log_sums, wide.logsumexp(1) * counted)
    if terms == "teacher":
        logits, teacher = in_padded_rows(logits), in_padded_rows(teacher)
    both_sums = backend.divergence(logits, teacher, taught, 2)[1]
    loss = Loss(
        logits,
        Term(labels, log_sums, weights[0]) if "labels" in terms else None,
        Term(teacher, both_sums, weights[1], 2) if "teacher" in terms else None,
        *() if cap is None else (cap / 4, 1 / (4 * cap)),
    )
    noise.seek(logits.device, 7, 0)
    forms = Forms(top=True, estimate=True, column_sums=True, plain=True)
    result = backend.loss_gradient(loss, forms)
    top, columns, plain = as_numbers(backend, result, dtype, shape)
    torch.testing.assert_close(plain, expected, rtol=0.01, atol=0.03 if cap else 2e-6)
    torch.testing.assert_close(result.column_sums, plain.sum(0), rtol=0.01, atol=0.02)

    key = noise.key(logits.device).item()
    noise.seek(logits.device, 7, 0)
    sampled = estimate.along_columns(result.plain).t(), estimate.along_rows(result.plain)
    torch.testing.assert_close(
        (columns, top), [part.float() for part in sampled], rtol=0, atol=1e-6
    )
    assert noise.key(logits.device).item() == key
