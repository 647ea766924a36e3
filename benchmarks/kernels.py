"""Single kernels and single blocks, each beside its baselines."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.clock import launch_seconds
from benchmarks.holding import holding
from benchmarks.table import Table
from lightning_sp24 import convert, ops, sparsify24
from lightning_sp24.backends import cusparselt, devices, native
from lightning_sp24.rules import Rule
from lightning_sp24.timing import device_times

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SHAPES = [  # tokens, in, out
    (16384, 768, 3072),
    (16384, 3072, 768),
    (16384, 1024, 4096),
    (16384, 4096, 1024),
    (8192, 2048, 8192),
    (8192, 8192, 2048),
    (8192, 4096, 14336),
    (8192, 14336, 4096),
]
AWKWARD_SHAPES = [
    (6301, 896, 4864),
    (12345, 8960, 1536),
    (4099, 5120, 13824),
    (4099, 11008, 4096),
    (1000, 4096, 11008),
]

Contenders = dict[str, Callable[[], object]]


def run() -> Iterator[Table]:
    yield _gemms("One GEMM, [tokens, in] x [out, in]^T, over cuBLAS bf16", SHAPES)
    yield _gemms("The same on awkward shapes", AWKWARD_SHAPES)
    yield _held()
    yield _sparsify()
    yield _launch()
    yield _mlp()


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16)


def _packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    storage = ops.sparsify(weight, dtype, Rule.OPTIMAL, "native").rows
    assert storage is not None
    return storage


def _gemm_contenders(tokens: int, depth: int, outputs: int) -> Contenders:
    x, weight = _random(tokens, depth), _random(outputs, depth)
    storage = _packed(weight, BF16)
    masked = ops.unpack(storage, outputs, depth, BF16, "native")

    # The library gets operands that are already padded, so that only its GEMM is timed.
    padded, compressed = F.pad(x, (0, 0, 0, -tokens % 16)), torch._cslt_compress(masked)
    shape = cusparselt.ShapeClass(x.device, BF16, outputs, depth, len(padded), False, False)
    algorithm = cusparselt.algorithm_for(shape)
    contenders: Contenders = {
        "cuBLAS": lambda: F.linear(x, weight),
        "ours": lambda: ops.matmul(storage, outputs, x, None, False, "native"),
        "tuned cuSPARSELt": lambda: torch._cslt_sparse_mm(
            compressed, padded.t(), transpose_result=True, alg_id=algorithm
        ),
    }
    torch.testing.assert_close(contenders["ours"](), F.linear(x, masked), rtol=0.02, atol=0.5)
    if devices.architecture(x.device).sparse_fp8:
        portable = native.NativeBackend(gemm_kernel=0)
        contenders["ours on mma.sp"] = lambda: portable.matmul(storage, outputs, x, None, False)
        one, x8, weight8 = torch.ones((), device="cuda"), x.to(FP8), weight.to(FP8)
        operands = _packed(weight8, FP8), outputs, x8, None, False
        contenders["ours FP8"] = lambda: ops.matmul(*operands, "native", BF16, one, one)
        contenders["dense FP8"] = lambda: torch._scaled_mm(
            x8, weight8.t(), one, one, out_dtype=BF16, use_fast_accum=True
        )
    return contenders


def _over(baseline: str, times: dict[str, float]) -> dict[str, float]:
    base = times.pop(baseline)
    speedups = {f"{name} x": base / seconds for name, seconds in times.items()}
    return {f"{baseline} µs": base * 1e6} | speedups


def _gemms(title: str, shapes: list[tuple[int, int, int]]) -> Table:
    table = Table(title)
    for shape in shapes:
        times = device_times(_gemm_contenders(*shape))
        table.rows[", ".join(map(str, shape))] = _over("cuBLAS", times)
    table.add_geometric_mean()
    return table


def _held() -> Table:
    table = Table("The bf16 GEMM over cuBLAS, while another stream holds some SMs")
    for shape in SHAPES:
        x, weight = _random(*shape[:2]), _random(shape[2], shape[1])
        contenders: Contenders = {
            "cuBLAS": functools.partial(F.linear, x, weight),
            "ours": functools.partial(
                ops.matmul, _packed(weight, BF16), shape[2], x, None, False, "native"
            ),
        }
        row = table.rows[", ".join(map(str, shape))] = {}
        for count in (2, 16, 32):
            times = device_times(contenders, meanwhile=holding(count))
            row[f"{count} held x"] = times["cuBLAS"] / times["ours"]
    table.add_geometric_mean()
    return table


def _sparsify() -> Table:
    weight = _random(14336, 4096)
    wide, copy = weight.float(), torch.empty_like(weight)

    def ours(matrix: Tensor) -> tuple[Tensor | None, ...]:
        return ops.sparsify(matrix, BF16, Rule.OPTIMAL, "native", columns=True)

    times = device_times(
        {
            "torch": lambda: torch._sparse_semi_structured_tile(
                weight, "largest_abs_values_greedy"
            ),
            "copy": lambda: copy.copy_(weight),
            "bf16": lambda: ours(weight),
            "fp32": lambda: ours(wide),
        }
    )
    written = sum(part.nbytes for part in ours(weight) if part is not None)
    bandwidth = 2 * weight.nbytes / times["copy"]
    table = Table("Sparsify, 14336 x 4096, optimal mask, both orientations")
    for name, matrix in (("bf16", weight), ("fp32", wide)):
        table.rows[f"from {name}"] = {
            "µs": times[name] * 1e6,
            "% of copy bandwidth": 100 * (matrix.nbytes + written) / times[name] / bandwidth,
        }
    table.rows["from bf16"]["over torch's greedy kernel"] = times["torch"] / times["bf16"]
    return table


def _launch(calls: int = 200) -> Table:
    x, weight = _random(256, 1024), _random(1024, 1024)
    storage = _packed(weight, BF16)
    compressed = torch._cslt_compress(ops.unpack(storage, 1024, 1024, BF16, "native"))
    contenders: Contenders = {
        "ours": lambda: ops.matmul(storage, 1024, x, None, False, "native"),
        "cuBLAS": lambda: F.linear(x, weight),
        "cuSPARSELt": lambda: torch._cslt_sparse_mm(compressed, x.t(), transpose_result=True),
    }

    medians = {
        name: sorted(launch_seconds(calls, launch) for _ in range(5))[2]
        for name, launch in contenders.items()
    }
    rows = {name: {"µs": seconds * 1e6} for name, seconds in medians.items()}
    return Table("CPU time to launch one GEMM from Python", rows)


def _mlp_contenders(tokens: int, width: int, hidden: int) -> Contenders:
    x, upstream = _random(tokens, width).requires_grad_(), _random(tokens, width)

    def block(layers: dict[str, str] | None = None, weight_grad: str = "exact") -> nn.Sequential:
        mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        if layers:
            convert(mlp, layers, weight_grad=weight_grad)
        return mlp.to("cuda", BF16)

    def step(
        mlp: nn.Sequential, forward: Callable[[Tensor], Tensor] | None = None
    ) -> Callable[[], object]:
        return lambda: torch.autograd.grad((forward or mlp)(x), (x, *mlp.parameters()), upstream)

    plain = block()
    return {
        "dense": step(plain),
        "sparse weights": step(block({"mlp": "weight"})),
        "activation layer": step(block({"2": "activation"})),
        "with mvue": step(block({"2": "activation"}, "mvue")),
        "sparsify24 activations": step(plain, lambda x: plain[1:](sparsify24(plain[0](x), ""))),
    }


def _mlp() -> Table:
    table = Table("A GELU MLP in bf16, forward and backward, packing included, over dense")
    for shape in ((16384, 1024, 4096), (8192, 4096, 14336)):
        times = device_times(_mlp_contenders(*shape))
        table.rows[", ".join(map(str, shape))] = _over("dense", times)
    return table
