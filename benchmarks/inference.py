"""A packed layer beside the nn.Linear that it replaces."""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.clock import launch_seconds
from benchmarks.table import Table
from lightning_sp24 import convert, pack_for_inference
from lightning_sp24.timing import device_times

SHAPES = [(2048, 8192), (8192, 2048), (4096, 14336), (14336, 4096)]  # in, out
SHAPES += [(4096, 4096), (1536, 8960), (2048, 2048), (3072, 768), (2048, 512)]
TOKENS = [1, 16, 64, 128, 192, 256, 384, 512, 1024, 2048, 8192]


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


def _in_turn(layers: list[nn.Linear], x: Tensor) -> Callable[[], None]:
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
