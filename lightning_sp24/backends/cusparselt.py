"""The backend on NVIDIA's cuSPARSELt, as torch ships it.

The library cannot unpack its own format. So the storage is ours, followed by the library's
compression of the same matrix, zero-padded to whole tiles.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24.backends.base import Packed, Scaled, round_up
from lightning_sp24.backends.native import NativeBackend
from lightning_sp24.rules import Rule

_TILE = 128
_DENSE_TILE = 16
_MOST_ALGORITHMS = 64
_NATIVE = NativeBackend()


class ShapeClass(NamedTuple):
    """GEMMs that share one choice of algorithm."""

    device: torch.device
    dtype: torch.dtype
    rows: int
    depth: int
    dense_rows: int
    sparse_first: bool
    with_bias: bool


class CusparseLtBackend(NativeBackend):
    name = "cusparselt"

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        ours = _NATIVE.sparsify(matrix, dtype, keep, rows, columns)
        height, width = matrix.shape
        by_rows, by_columns = (
            None if storage is None else _append_compressed(storage, *shape, dtype)
            for storage, shape in ((ours.rows, (height, width)), (ours.columns, (width, height)))
        )
        return Packed(by_rows, by_columns, ours.mask)

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        ours = _NATIVE.empty_storage(like, rows, cols, dtype)
        return ours.new_empty(ours.numel() + _compressed_bytes(rows, cols))

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        blocks = _NATIVE.empty_storage(storages[0], *shape, dtype)
        ours = [storage[: blocks.numel()].view_as(blocks) for storage in storages]
        return _append_compressed(_NATIVE.map_values(function, ours, shape, dtype), *shape, dtype)

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
        fp8: Scaled | None = None,
        choices: Tensor | None = None,
    ) -> Tensor:
        assert choices is None  # stacks take our own kernels
        count, depth = dense.shape
        if not (rows and count and depth):
            return _NATIVE.matmul(storage, rows, dense, bias, sparse_first, out_dtype)
        compressed = storage[-_compressed_bytes(rows, depth) :].view(dense.dtype)
        if count % _DENSE_TILE or depth % _TILE or dense.data_ptr() % 16:
            dense = F.pad(dense, (0, -depth % _TILE, 0, -count % _DENSE_TILE))
        # The library adds a bias along the sparse operand's rows only.
        fused = None
        if bias is not None and not sparse_first:
            fused = F.pad(bias.to(dense.dtype), (0, -rows % _TILE))
        rounded_count = max(1 << (count - 1).bit_length(), _DENSE_TILE)
        shape = ShapeClass(
            dense.device,
            dense.dtype,
            round_up(rows, _TILE),
            round_up(depth, _TILE),
            rounded_count,
            sparse_first,
            fused is not None,
        )
        with torch.cuda.device(dense.device):
            result = _multiply(compressed, dense.contiguous(), fused, shape, algorithm_for(shape))
        result = result[:rows, :count] if sparse_first else result[:count, :rows]
        if bias is not None and sparse_first:
            result = result + bias
        return result.to(out_dtype or dense.dtype).contiguous()


def algorithm_for(shape: ShapeClass) -> int:
    """The fastest algorithm, or the first where determinism was asked for, as timings vary."""
    if os.environ.get("LIGHTNING_SP24_TUNE") == "0" or torch.are_deterministic_algorithms_enabled():
        return 0
    if shape not in _TUNED and not torch.cuda.is_current_stream_capturing():
        _TUNED[shape] = _tune(shape)
    return _TUNED.get(shape, 0)


_TUNED: dict[ShapeClass, int] = {}


def _tune(shape: ShapeClass) -> int:
    """The fastest algorithm that gives right values, on data of our own: the caller's could be
    zeros or NaN.
    """
    generator = torch.Generator(shape.device).manual_seed(0)
    random = functools.partial(
        torch.randn, generator=generator, device=shape.device, dtype=shape.dtype
    )
    ours = _NATIVE.sparsify(random(shape.rows, shape.depth), shape.dtype, Rule.OPTIMAL, True, False)
    assert ours.rows is not None
    compressed = torch._cslt_compress(
        _NATIVE.unpack(ours.rows, shape.rows, shape.depth, shape.dtype)
    )
    dense = random(shape.dense_rows, shape.depth)
    bias = random(shape.rows) * math.sqrt(shape.depth) if shape.with_bias else None
    expected = _NATIVE.matmul(ours.rows, shape.rows, dense, bias, shape.sparse_first)
    tolerance = 2 * torch.finfo(shape.dtype).eps * expected.abs().max()

    times = {}
    for algorithm in range(_MOST_ALGORITHMS):
        run = functools.partial(_multiply, compressed, dense, bias, shape, algorithm)
        try:
            result = run()
        except RuntimeError:  # the only way to learn how many algorithms there are
            if algorithm == 0:
                raise
            break
        if (result - expected).abs().max() <= tolerance:
            times[algorithm] = _device_time(run)
    if not times:
        raise RuntimeError(f"cuSPARSELt gives wrong values for {shape}. Use backend='native'.")
    return min(times, key=times.__getitem__)


def _device_time(run: Callable[[], Tensor], repeats: int = 4) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # A call costs the CPU longer than most GEMMs take, so the GPU waits until all are queued.
    torch.cuda._sleep(repeats * 2_000_000)
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _multiply(
    compressed: Tensor, dense: Tensor, bias: Tensor | None, shape: ShapeClass, algorithm: int
) -> Tensor:
    return torch._cslt_sparse_mm(
        compressed.view(shape.rows, -1),
        dense.t(),
        bias,
        transpose_result=not shape.sparse_first,
        alg_id=algorithm,
    )


def _compressed_bytes(rows: int, cols: int) -> int:
    return round_up(rows, _TILE) // 8 * round_up(cols, _TILE) * 9


def _append_compressed(ours: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    if not (rows and cols):
        return ours.flatten()
    padded = F.pad(_NATIVE.unpack(ours, rows, cols, dtype), (0, -cols % _TILE, 0, -rows % _TILE))
    with torch.cuda.device(ours.device):
        compressed = torch._cslt_compress(padded).flatten().view(torch.uint8)
    if len(compressed) != _compressed_bytes(rows, cols):
        raise RuntimeError(
            f"cuSPARSELt {torch.backends.cusparselt.version()} has a storage format that "
            "lightning_sp24 does not know. Use backend='native'."
        )
    return torch.cat((ours.flatten(), compressed))
