"""What only the kernels can get wrong. `make sanitize` runs this file under compute-sanitizer."""

import contextlib
import itertools
import subprocess
import sys

import pytest
import torch

from benchmarks.holding import holding
from lightning_sp24 import Sparse24Linear, masks, ops
from lightning_sp24.backends import BACKENDS, blocks, library, noise
from lightning_sp24.backends.base import Forms, Scaled
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.rules import Rule
from tests import oracle
from tests.strategies import HALF_DTYPES, LAYOUTS, lay_out

pytestmark = pytest.mark.gpu

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
STREAMING = -2  # SP24_STREAMING_KERNEL
STREAMING_TILES = 15
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


def gemm_kernels():
    return range(library.load().sp24_gemm_kernel_count() if ON_HOPPER else 1)


def small_integers(*shape, dtype=torch.bfloat16):
    """Their products are exact in fp32, so results can be compared for equality."""
    return torch.randint(-3, 4, shape, device="cuda", dtype=dtype)


def pack(matrix):
    packed = ops.sparsify(matrix, matrix.dtype, Rule.OPTIMAL, "native", columns=True)
    return packed, matrix * masks.expand(packed.mask, *matrix.shape)


@pytest.mark.parametrize("kernel", gemm_kernels())
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("shape", [(10, 30, 1), (328, 200, 197), (130, 520, 264)], ids=str)
def test_every_gemm_configuration(kernel, dtype, shape):
    rows, depth, count = shape
    packed, masked = pack(small_integers(rows, depth, dtype=dtype))
    dense = small_integers(count, depth, dtype=dtype)
    expected = (masked.double() @ dense.double().t()).cpu()
    for layout in ("padded", "transposed"):
        for sparse_first, exact in ((True, expected), (False, expected.t())):
            bias = small_integers(exact.shape[1], dtype=dtype)
            operand = lay_out(dense, layout)
            result = NativeBackend(kernel).matmul(packed.rows, rows, operand, bias, sparse_first)
            oracle.assert_same(result.cpu(), (exact + bias.cpu()).to(dtype))


@needs_hopper
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("count", [1, 13, 32, 50, 197, 4100])
def test_the_streaming_gemm(dtype, count):
    # From one step to so many that every split's ring comes round again.
    for rows, depth in ((10, 30), (130, 520), (64, 1024), (70, 4740)):
        packed, masked = pack(small_integers(rows, depth, dtype=dtype))
        dense = lay_out(small_integers(count, depth, dtype=dtype), "padded")
        bias = small_integers(rows, dtype=dtype) if rows != 64 else None
        exact = dense.double() @ masked.double().t() + (0 if bias is None else bias)
        result = NativeBackend(STREAMING).matmul(packed.rows, rows, dense, bias, False)
        oracle.assert_same(result, exact.to(dtype))


@needs_hopper
@pytest.mark.parametrize("tile", range(STREAMING_TILES))
def test_every_streaming_configuration(tile):
    packed, masked = pack(small_integers(200, 1100))
    bias = small_integers(200)
    for splits, count in zip(range(1, 9), (3, 261, 77, 8, 150, 1, 256, 33), strict=True):
        dense = lay_out(small_integers(count, 1100), "padded")
        backend = NativeBackend(STREAMING - 8 * tile - splits)
        exact = dense.double() @ masked.double().t() + bias
        oracle.assert_same(backend.matmul(packed.rows, 200, dense, bias, False), exact.bfloat16())


@needs_hopper
def test_no_streaming_configuration_is_left_out():
    packed, _ = pack(small_integers(64, 64))
    beyond = NativeBackend(STREAMING - 8 * STREAMING_TILES - 1)
    with pytest.raises(RuntimeError, match="no such kernel"):
        beyond.matmul(packed.rows, 64, small_integers(8, 64), None, False)


@needs_hopper
def test_the_streaming_gemm_refuses_other_layouts():
    packed, _ = pack(small_integers(64, 64))
    with pytest.raises(RuntimeError, match="computes only"):
        NativeBackend(STREAMING).matmul(packed.rows, 64, small_integers(8, 64), None, True)


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 16, 32, 64, 128, 256])
@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 14336), (40000, 1024)], ids=str)
def test_few_tokens_give_the_same_bits_every_time(count, shape):
    packed, masked = pack(torch.randn(shape, device="cuda", dtype=torch.bfloat16))
    dense = torch.randn(count, shape[1], device="cuda", dtype=torch.bfloat16)
    results = [ops.matmul(packed.rows, shape[0], dense, None, False, "native") for _ in range(30)]
    assert all(torch.equal(result, results[0]) for result in results)
    exact = dense.float() @ masked.float().t()
    torch.testing.assert_close(results[0].float(), exact, rtol=2**-8, atol=0.05)


@pytest.mark.parametrize("shape", [(1, 3), (139, 76), (128, 192)], ids=str)
def test_plain_torch_reads_and_writes_the_kernels_storage(shape):
    packed, masked = pack(small_integers(*shape))
    oracle.assert_same(blocks.unpack(packed.rows.cpu(), *shape, masked.dtype), masked.cpu())
    storage, dense = blocks.pack(masked.cpu()).cuda(), small_integers(5, shape[1])
    oracle.assert_same(ops.unpack(storage, *shape, masked.dtype, "native"), masked)
    result = ops.matmul(storage, shape[0], dense, None, False, "native")
    oracle.assert_same(result, (dense.float() @ masked.float().t()).bfloat16())


@contextlib.contextmanager
def leaving(sms):
    """torch's carve-out. With few SMs, each computes many tiles of a small GEMM."""
    total = torch.cuda.get_device_properties().multi_processor_count
    torch._C._set_sm_carveout_experimental(total - sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("kernel", gemm_kernels())
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_a_cta_that_computes_several_tiles(kernel, dtype, layout):
    """The largest tile ends in half ones on both of these grids."""
    packed, masked = pack(small_integers(330, 200, dtype=dtype))
    dense = lay_out(small_integers(777, 200, dtype=dtype), layout)
    exact = dense.float() @ masked.float().t()
    for sms, sparse_first, expected in ((4, False, exact), (10, True, exact.t())):
        bias = small_integers(expected.shape[1], dtype=dtype)
        with leaving(sms):
            result = NativeBackend(kernel).matmul(packed.rows, 330, dense, bias, sparse_first)
        oracle.assert_same(result, (expected + bias).to(dtype))


@needs_hopper
@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_sharing_the_gpu_changes_no_bit(dtype):
    weight, x = (torch.randn(n, 4224, device="cuda").to(dtype) for n in (4096, 4099))
    storage = ops.sparsify(weight, dtype, Rule.OPTIMAL, "native").rows
    one = torch.ones((), device="cuda")

    def gemm():
        if dtype == E4M3:
            return ops.matmul(storage, 4096, x, None, False, "native", torch.bfloat16, one, one)
        return ops.matmul(storage, 4096, x, None, False, "native")

    alone, results = gemm(), [gemm() for _ in range(2)]
    for context in (holding(2), holding(33), leaving(116), leaving(2)):
        results.clear()  # so that no new memory is asked for while SMs are held
        with context:
            results += gemm(), gemm()
            torch.cuda.current_stream().synchronize()
        oracle.assert_same(results, [alone, alone])


@needs_hopper
@pytest.mark.heavy
def test_streams_and_graphs_that_overlap_count_their_own_tiles():
    packed, masked = pack(small_integers(2048, 256))
    dense = small_integers(8192, 256)
    exact = (dense.float() @ masked.float().t()).bfloat16()
    graphs, streams, results = [], [torch.cuda.Stream() for _ in range(4)], []
    with leaving(20):  # so that they do run side by side
        for _ in range(3):  # the later ones take over the counters of graphs that have gone
            graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
            for graph in graphs:
                with torch.cuda.graph(graph):
                    results.append(ops.matmul(packed.rows, 2048, dense, None, False, "native"))
            for stream, graph in zip(streams * 10, [*graphs, None, None] * 10, strict=True):
                with torch.cuda.stream(stream):
                    if graph:
                        results[graphs.index(graph)].zero_()
                        graph.replay()
                    else:
                        results.append(ops.matmul(packed.rows, 2048, dense, None, False, "native"))
            torch.cuda.synchronize()
            assert all(torch.equal(result, exact) for result in results)


@pytest.mark.parametrize("kernel", gemm_kernels()[1:])
@pytest.mark.parametrize(
    "dtypes", [*((d, d) for d in HALF_DTYPES), (E4M3, E4M3), (E4M3, E5M2)], ids=str
)
@pytest.mark.parametrize("shape", [(30, 10, 7), (130, 4200, 264)], ids=str)
def test_fp8_operands_and_split_fp32_sums(kernel, dtypes, shape):
    (rows, depth, count), (sparse_dtype, dense_dtype) = shape, dtypes
    _, masked = pack(small_integers(rows, depth).sign())
    storage = ops.sparsify(masked.to(sparse_dtype), sparse_dtype, Rule.ROWWISE_ABS, "native").rows
    dense = small_integers(count, depth).sign()
    expected, backend = masked.double() @ dense.double().t(), NativeBackend(kernel)
    scales = torch.tensor(4.0, device="cuda"), torch.tensor(0.25, device="cuda")
    for sparse_first, exact in ((True, expected), (False, expected.t())):
        bias = small_integers(exact.shape[1])
        operands = rows, dense.to(dense_dtype)
        if sparse_dtype != E4M3:
            result = backend.matmul(storage, *operands, bias, sparse_first, torch.float32)
            oracle.assert_same(result, (exact + bias).float())
            continue
        for dtype, fast in ((torch.float32, True), (torch.float16, True), (torch.bfloat16, False)):
            options = bias, sparse_first, dtype, Scaled(E4M3, scales, fast)
            result = backend.matmul(storage, *operands, *options)
            # A long sum carries its leading bits, and the tensor cores cut the remainder short.
            carried = 0.1 if fast and depth > 2048 else 0
            torch.testing.assert_close(result, (exact + bias).to(dtype), rtol=0, atol=carried)


@pytest.mark.parametrize("kernel", gemm_kernels()[1:])
def test_an_fp8_estimate_as_the_sparse_operand(kernel):
    one, grad, x = torch.ones((), device="cuda"), small_integers(300, 70), small_integers(300, 50)
    estimate = ops.prepare(grad, E5M2, one, Forms(estimate=True), "native").estimate
    x_t = ops.prepare(x, E4M3, one, Forms(cast_t=True), "native").cast_t
    options = None, True, torch.float32, Scaled(E5M2, (one, one))
    result = NativeBackend(kernel).matmul(estimate, 70, x_t, *options)
    oracle.assert_same(result, ops.unpack(estimate, 70, 300, E5M2, "native").float() @ x.float())


@pytest.mark.parametrize("kernel", gemm_kernels()[1:])
@pytest.mark.parametrize("depth", [2176, pytest.param(262144, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("dtypes", "is_wgrad"),
    [((E4M3, E4M3), False), *itertools.product([(E4M3, E5M2), (E5M2, E4M3)], (False, True))],
    ids=str,
)
def test_a_long_fp8_sum_keeps_its_size(kernel, depth, dtypes, is_wgrad):
    """The `tolerance` is for the worst case, in which every term has one sign."""
    one, tolerance = torch.ones((), device="cuda"), 0.005 if is_wgrad else 0.02
    for make, allowed in ((lambda matrix: matrix + 0.5, 0.005), (torch.abs, tolerance)):
        left, right = (make(torch.randn(n, depth, device="cuda")) for n in (130, 70))
        if dtypes[0] == E5M2:
            gradient = left.t().bfloat16()
            storage = ops.prepare(gradient, E5M2, one, Forms(estimate=True), "native").estimate
        else:
            storage = ops.sparsify(left.to(E4M3), E4M3, Rule.ROWWISE_ABS, "native").rows
        right = right.to(dtypes[1])
        exact = ops.unpack(storage, 130, depth, dtypes[0], "native").double() @ right.double().t()
        options = None, True, torch.bfloat16, Scaled(dtypes[0], (one, one), is_wgrad=is_wgrad)
        result = NativeBackend(kernel).matmul(storage, 130, right, *options)
        assert abs((result * exact).sum() / exact.square().sum() - 1) < allowed


@pytest.mark.parametrize("shape", [(1, 3), (139, 76), (256, 192)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset"])
@pytest.mark.parametrize("source_dtype", HALF_DTYPES)
def test_prepare_and_fp8_packing_equal_the_reference(shape, layout, source_dtype):
    matrix = torch.randn(shape, device="cuda", dtype=source_dtype)
    matrix[:, ::2] = matrix[:, ::2].round()  # for ties, and groups with few entries
    matrix = lay_out(matrix, layout)
    for dtype in (source_dtype, E4M3, E5M2):
        is_fp8, results = dtype != source_dtype, []
        scale = ops.fp8_scale(matrix, dtype, headroom=2) if is_fp8 else None
        for backend in ("native", "reference"):
            noise.seek(matrix.device, 7, 0)
            wanted = Forms(is_fp8, is_fp8, top=True, estimate=True, column_sums=True)
            prepared = ops.prepare(matrix, dtype, scale, wanted, backend)
            forms = [ops.unpack(prepared.estimate, *shape[::-1], dtype, backend)]
            forms.append(ops.unpack(prepared.top, *shape, dtype, backend))
            if is_fp8:
                options = Rule.OPTIMAL, True, True, ops.fp8_scale(matrix, E4M3, backend=backend)
                packed = BACKENDS[backend].sparsify(matrix.float(), E4M3, *options)
                forms += [prepared.cast, prepared.cast_t]
                forms.append(ops.unpack(packed.rows, *shape, E4M3, backend))
                forms.append(ops.unpack(packed.columns, *shape[::-1], E4M3, backend))
            results.append([form.float() for form in forms])
            torch.testing.assert_close(prepared.column_sums, matrix.double().sum(0).float())
        oracle.assert_same(*results)


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_sparsify_kernel_at_a_ragged_edge(rule, layout):
    for dtype in (torch.float32, *HALF_DTYPES):
        matrix = torch.randn(76, 139, dtype=dtype)
        expected = ops.sparsify(matrix, torch.bfloat16, rule, "reference")
        source = lay_out(matrix.cuda(), layout)
        packed = ops.sparsify(source, torch.bfloat16, rule, "native", columns=rule.transposable)
        repacked = ops.sparsify(source, torch.bfloat16, packed.mask, "native")
        assert torch.equal(repacked.rows, packed.rows)
        unpacked = ops.unpack(packed.rows, 76, 139, torch.bfloat16, "native")
        oracle.assert_same(unpacked.cpu(), expected.rows)
        oracle.assert_same(ops.sparsify(source, torch.bfloat16, rule, "dense").rows, unpacked)
        oracle.assert_same(ops.apply_mask(source, packed.mask, "native").bfloat16(), unpacked)


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", gemm_kernels())
@pytest.mark.parametrize("shape", [(256, 128, 128), (128, 128, 128), (4096, 1024, 4096)], ids=str)
def test_the_same_gemm_200_times(kernel, shape):
    rows, depth, count = shape
    packed, masked = pack(small_integers(rows, depth))
    dense = small_integers(count, depth)
    exact = (dense.float() @ masked.float().t()).bfloat16()
    backend = NativeBackend(kernel)
    for _ in range(20):  # in bursts, so that launches overlap
        results = [backend.matmul(packed.rows, rows, dense, None, False) for _ in range(10)]
        assert all(torch.equal(result, exact) for result in results)


@pytest.mark.heavy
@pytest.mark.parametrize("count", [4096, 64, 3])
def test_back_to_back_gemms_wait_for_each_other(count):
    shuffle = torch.eye(2048, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    packed, _ = pack(shuffle)
    start = result = torch.randn(count, 2048, device="cuda", dtype=torch.bfloat16)
    for _ in range(50):
        result = ops.matmul(packed.rows, 2048, result, None, False, "native")
    assert torch.equal(result, start.roll(50, 1))


@pytest.mark.heavy
@pytest.mark.parametrize("kernel", [0, -1])
def test_tensors_past_two_to_the_31_elements(kernel):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    backend, tall = NativeBackend(kernel), small_integers((1 << 21) + 128, 1024)
    packed, masked = pack(small_integers(1024, 1024))
    result = backend.matmul(packed.rows, 1024, tall, None, False)[-256:].clone()
    oracle.assert_same(result, (tall[-256:].float() @ masked.float().t()).bfloat16())

    _, expected = pack(tall[-256:])
    packed = ops.sparsify(tall, tall.dtype, Rule.OPTIMAL, "native", columns=True)
    assert torch.equal(ops.unpack(packed.rows, *tall.shape, tall.dtype, "native")[-256:], expected)
    flipped = ops.unpack(packed.columns, *tall.t().shape, tall.dtype, "native")[:, -256:].clone()
    assert torch.equal(flipped, expected.t())
    result = backend.matmul(packed.rows, len(tall), masked, None, True)[-256:].clone()
    oracle.assert_same(result, (expected.float() @ masked.float().t()).bfloat16())
    ops.apply_mask_(tall, packed.mask, "native")
    assert torch.equal(tall[-256:], expected)
    del tall, packed
    torch.cuda.empty_cache()


@pytest.mark.heavy
def test_work_goes_to_the_current_stream():
    layer = Sparse24Linear(256, 128, device="cuda", dtype=torch.bfloat16)
    source = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16)
    expected, x = layer(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would overtake the copy
        result = layer(x.copy_(source))
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@pytest.mark.heavy
def test_a_captured_graph_follows_its_inputs_and_weights():
    layer = Sparse24Linear(200, 328, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(197, 200, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(x)
    x.normal_()
    layer.weight.normal_()
    graph.replay()
    assert torch.equal(result, layer(x))


@pytest.mark.heavy
def test_the_first_launch_may_come_from_a_thread_with_no_context():
    program = """
import threading, torch
from lightning_sp24 import ops
from lightning_sp24.rules import Rule
weight = torch.eye(64, device="cuda", dtype=torch.bfloat16)
x, results = torch.randn_like(weight), []
def run():
    packed = ops.sparsify(weight, weight.dtype, Rule.OPTIMAL, "native")
    results.append(ops.matmul(packed.rows, 64, x, None, False, "native"))
thread = threading.Thread(target=run)
thread.start()
thread.join()
assert torch.equal(results[0], x)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.heavy
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one():
    layer = Sparse24Linear(64, 64, device="cuda:0", dtype=torch.bfloat16)
    x = torch.randn(8, 64, dtype=torch.bfloat16)
    expected = layer(x.to("cuda:0")).cpu()
    assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).cpu(), expected)
    assert torch.cuda.current_device() == 0
