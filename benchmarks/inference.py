"""A packed layer beside the nn.Linear that it replaces, and beside dense FP8."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks.clock import launch_seconds
from benchmarks.table import Table
from lightning_sp24 import convert, pack_for_inference
from lightning_sp24.timing import device_times

SHAPES = [(2048, 8192), (8192, 2048), (4096, 14336), (14336, 4096)]  # in, out
SHAPES += [(4096, 4096), (1536, 8960), (2048, 2048), (3072, 768), (2048, 512)]
TOKENS = [1, 16, 64, 128, 192, 256, 384, 512, 1024, 2048, 8192]
UNFITTED_SHAPES = [(3584, 18944), (18944, 3584), (5120, 7168), (3072, 3072)]
"""The choice of kernel has never seen these."""
FP8_TOKENS = [1, 16, 64, 256, 2048, 8192]


class DenseFp8(nn.Module):
    """torch's FP8 GEMM with a scale for each output and each token. It has to be compiled."""

    values: Tensor
    scales: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        assert layer.bias is None
        for name, held in zip(("values", "scales"), _by_rows(layer.weight.detach()), strict=True):
            self.register_buffer(name, held)

    def forward(self, x: Tensor) -> Tensor:
        tokens, scales = _by_rows(x.flatten(0, -2))
        operands = tokens, self.values.t(), scales, self.scales.t()
        y = torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True)
        return y.view(*x.shape[:-1], -1)


def _by_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return (matrix / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def run() -> Iterator[Table]:
    speed = Table("A packed layer over nn.Linear in bf16, by tokens, with cold weights")
    costs = Table("A packed layer's bytes, and its eager CPU time for one token")
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    for inputs, outputs in SHAPES:
        dense = nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)
        packed = copy.deepcopy(dense)
        convert(packed, pattern="rowwise")
        report = pack_for_inference(packed)
        masked = packed.state_dict()["weight"].cuda().float()
        layers = {"dense": dense, "packed": packed}
        # A model's other layers push a weight out of L2 between its uses. Here its copies do.
        count = 2 * l2_bytes // report.packed_bytes + 1
        copies = {
            name: [copy.deepcopy(layer) for _ in range(count)] for name, layer in layers.items()
        }

        row = f"{inputs} -> {outputs}"
        speed.rows[row] = {}
        for tokens in TOKENS:
            x = dense.weight.new_empty((tokens, inputs)).normal_()
            exact = x.float() @ masked.t()
            torch.testing.assert_close(packed(x).float(), exact, rtol=0.01, atol=0.01)
            times = device_times({name: _in_turn(alike, x) for name, alike in copies.items()}, 0.1)
            speed.rows[row][f"{tokens} x"] = times["dense"] / times["packed"]
        costs.rows[row] = {"% of dense bytes": 100 * report.packed_bytes / report.dense_bytes}
        costs.rows[row] |= _host_times(layers, x[None, :1])
    speed.add_geometric_mean()
    yield speed
    yield costs
    yield from in_fp8()


def in_fp8() -> list[Table]:
    """Both FP8 layers cast their own input."""
    tables = {
        name: Table(f"A packed FP8 layer over dense {name}, by tokens, with cold weights")
        for name in ("bf16", "FP8")
    }
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    for inputs, outputs in UNFITTED_SHAPES:
        dense = nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)
        convert(packed := copy.deepcopy(dense), pattern="rowwise")
        count = 2 * l2_bytes // pack_for_inference(packed, fp8=True).packed_bytes + 1
        masked = packed.state_dict()["weight"].cuda().float()
        layers = {"bf16": dense, "FP8": DenseFp8(dense), "packed": packed}
        copies = {
            name: [copy.deepcopy(layer) for _ in range(count)] for name, layer in layers.items()
        }
        torch.compiler.reset()  # it compiles for each number of tokens, up to a limit
        for layer in copies["FP8"]:
            layer.compile(fullgraph=True, dynamic=False)
        for tokens in FP8_TOKENS:
            x = dense.weight.new_empty((tokens, inputs)).normal_()
            exact = x.float() @ masked.t()
            if (error := (packed(x) - exact).norm() / exact.norm()) > 0.04:
                raise RuntimeError(f"The packed layer's result is off by {error:.0%}.")
            times = device_times({name: _in_turn(alike, x) for name, alike in copies.items()}, 0.1)
            for name, table in tables.items():
                row = table.rows.setdefault(f"{inputs} -> {outputs}", {})
                row[f"{tokens} x"] = times[name] / times["packed"]
    for table in tables.values():
        table.add_geometric_mean()
    return list(tables.values())


def _in_turn(layers: Sequence[nn.Module], x: Tensor) -> Callable[[], None]:
    @torch.no_grad()
    def call_each() -> None:
        for layer in layers:
            layer(x)

    return call_each


@torch.no_grad()
def _host_times(layers: dict[str, nn.Linear], x: Tensor, calls: int = 100) -> dict[str, float]:
    rounds = [
        {name: 1e6 * launch_seconds(calls, layer, x) for name, layer in layers.items()}
        for _ in range(9)
    ]
    return {f"{name} µs": statistics.median(times[name] for times in rounds) for name in layers}
