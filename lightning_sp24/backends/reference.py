"""The plain-torch backend: the same masks and results as the kernels, at dense speed.

Its storage is the masked matrix itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.activations import Activation
from lightning_sp24.backends import noise
from lightning_sp24.backends.base import (
    FP8_BACKWARD,
    FP8_FORWARD,
    FP8_LINE,
    GRADIENT_HEADROOM,
    Forms,
    Packed,
    Prepared,
    Result,
    Wanted,
    WithAmax,
)
from lightning_sp24.backends.selection import select
from lightning_sp24.rules import Rule


class ReferenceBackend:
    name = "reference"

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        mask = keep if isinstance(keep, Tensor) else select(matrix, keep)
        if not (rows or columns):
            return Packed(None, None, mask)
        masked = _cast(_prune(matrix, mask), dtype, scale).contiguous()
        return Packed(masked if rows else None, masked.t() if columns else None, mask, scale)

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        def cast(lines: Tensor) -> Tensor:
            return _cast(F.pad(lines, (0, -lines.shape[1] % FP8_LINE)), dtype, scale).contiguous()

        return Prepared(
            cast(matrix) if forms.cast else None,
            cast(matrix.t()) if forms.cast_t else None,
            _cast(_estimate(matrix), dtype, scale).t().contiguous() if forms.estimate else None,
            self.column_sums(matrix) if forms.column_sums else None,
        )

    def column_sums(self, matrix: Tensor) -> Tensor:
        return matrix.sum(0, dtype=torch.promote_types(matrix.dtype, torch.float32))

    def fp8_scale(self, matrix: Tensor, dtype: torch.dtype, headroom: int = 1) -> Tensor:
        if matrix.numel() == 0:
            return matrix.new_ones((), dtype=torch.float32)
        return _scale_for(self.amax(matrix), dtype, headroom)

    def amax(self, matrix: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # Inductor computes a whole-matrix norm's input twice
            return torch.linalg.vector_norm(matrix.detach(), torch.inf, dim=1).amax().float()
        return torch.linalg.vector_norm(matrix.detach(), torch.inf).float()

    def apply_mask(
        self, source: Tensor, mask: Tensor, kept: float, pruned: float, out: Tensor
    ) -> None:
        wide = widen(source)
        # Adding zero turns the -0 of a pruned negative entry into 0.
        out.copy_(torch.where(masks.expand(mask, *source.shape), wide * kept, wide * pruned) + 0.0)

    def dequantize(self, matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return (matrix.float() * scale).to(dtype)

    def activate(
        self,
        activation: Activation,
        source: WithAmax,
        factor: WithAmax | None,
        hidden: Wanted,
        grad: WithAmax | None = None,
        gradients: Wanted | None = None,
        joined: bool = False,
    ) -> list[Result]:
        dtype, is_fp8 = source.values.dtype, source.amax is not None
        if joined:
            source, factor = (WithAmax(it, source.amax) for it in source.values.chunk(2, 1))

        def widened(it: WithAmax | None) -> tuple[Any, Any]:
            return (1, 1) if it is None else (widen(it.values), it.amax if is_fp8 else 1)

        def result(values: Tensor, bound: Any, wanted: Any, fp8: torch.dtype) -> Result:
            return self.result(WithAmax(values, bound if is_fp8 else None), dtype, wanted, fp8)

        (x, x_bound), (y, y_bound), (g, g_bound) = map(widened, (source, factor, grad))
        value, (value_bound, slope_bound) = activation.of(x), activation.bounds(x_bound)
        parts = []
        if grad is not None:
            parts.append((activation.backward(g * y, x), g_bound * y_bound * slope_bound))
        if grad is not None and factor is not None:
            parts.append((g * value, g_bound * value_bound))
        if parts and joined:
            halves, bounds = zip(*parts, strict=True)
            parts = [(torch.cat(halves, 1), torch.maximum(*bounds) if is_fp8 else 1)]
        # The factor's estimate is drawn first, as it is when the layers run one by one.
        results = [result(*it, gradients, FP8_BACKWARD) for it in parts[::-1]]
        return [result(value * y, value_bound * y_bound, hidden, FP8_FORWARD), *results[::-1]]

    def result(
        self, wide: WithAmax, dtype: torch.dtype, wanted: Wanted, fp8: torch.dtype
    ) -> Result:
        """Computed values in the `wanted` forms: in `fp8` if they have a bound, else in `dtype`."""
        plain = wide.values.to(dtype)
        if wide.amax is None:
            scale, prepared = None, self.prepare(plain, dtype, None, wanted.forms)
        else:
            scale = _scale_for(wide.amax, fp8, headroom_for(fp8))
            prepared = self.prepare(wide.values, fp8, scale, wanted.forms)
        return Result(plain if wanted.plain else None, prepared, scale)

    def add(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return left.to(dtype) + right.to(dtype)

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return like.new_empty((rows, cols), dtype=dtype)

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return storage.clone(memory_format=torch.contiguous_format)

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        return function(*storages)

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        left, right = (storage, dense) if sparse_first else (dense, storage)
        return self.dense_matmul(left, right, None, bias, out_dtype or dense.dtype)

    def scaled_matmul(
        self,
        storage: Tensor,
        sparse_dtype: torch.dtype,
        rows: int,
        dense: Tensor,
        scales: tuple[Tensor, Tensor],
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype,
        fast_accum: bool,
        amax: Tensor | None = None,
    ) -> Tensor:
        operands = storage, dense[:, : storage.shape[1]]
        left, right = operands if sparse_first else operands[::-1]
        result = self.dense_matmul(left, right, scales, bias, out_dtype)
        if amax is not None:
            amax.copy_(self.amax(result))
        return result

    def dense_matmul(
        self,
        left: Tensor,
        right: Tensor,
        scales: tuple[Tensor, Tensor] | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        device = left.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.dense_matmul(left, right, scales, bias, out_dtype)
        if scales:
            result = left.float() @ right.float().t()
            result *= scales[0].reshape(()) * scales[1].reshape(())
            return (result if bias is None else result + bias).to(out_dtype)
        widened: dict[str, Any] = {}
        if left.is_cuda and left.dtype != out_dtype and bias is None:
            widened["out_dtype"] = out_dtype
        else:
            left, right = left.to(out_dtype), right.to(out_dtype)
        if left.is_cpu:  # with AMX, torch lets a NaN between the rows into an odd-length sum
            left, right = (
                it if it.t().is_contiguous() else it.contiguous() for it in (left, right)
            )
        if bias is None:
            return torch.mm(left, right.t(), **widened)
        return torch.addmm(bias.to(out_dtype), left, right.t())


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def headroom_for(fp8: torch.dtype) -> int:
    return GRADIENT_HEADROOM if fp8 == FP8_BACKWARD else 1


def fp8_factor(dtype: torch.dtype, headroom: int) -> float:
    """A scale is the largest magnitude times this, rounded down to a power of two."""
    return 2 * headroom / torch.finfo(dtype).max


def _scale_for(amax: Tensor, dtype: torch.dtype, headroom: int) -> Tensor:
    bound = amax.clamp(min=1e-24) * fp8_factor(dtype, headroom)
    return (bound.view(torch.int32) & 0x7F800000).view(torch.float32)


def _cast(matrix: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1:
        return matrix.to(dtype)
    scaled = matrix.float() if scale is None else matrix.float() * scale.reciprocal()
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)


def _estimate(matrix: Tensor) -> Tensor:
    """Of each two neighbours in a column, one is kept, with a probability in proportion to its
    magnitude, and takes the sum of both magnitudes. The expectation is the matrix itself.
    """
    rows, cols = matrix.shape
    groups = (rows + 3) // 4
    first, second = F.pad(widen(matrix), (0, 0, 0, -rows % 4)).reshape(groups, 2, 2, cols).unbind(2)
    words = noise.draw(matrix.device, groups * cols).view(groups, cols)
    uniform = (torch.stack((words & 0xFFFF, words >> 16), 1) + 0.5) / 65536
    total = first.abs() + second.abs()
    took_first = (second == 0) | (uniform * total < first.abs())
    kept = total.copysign(first).where(took_first, 0), total.copysign(second).where(~took_first, 0)
    return torch.stack(kept, 2).reshape(4 * groups, cols)[:rows]


def _prune(matrix: Tensor, mask: Tensor) -> Tensor:
    """Zero the pruned entries. A tile that would lose all its non-finite ones keeps NaNs."""
    kept = masks.expand(mask, *matrix.shape)
    # The check would stall a GPU, but on the CPU it saves most of the work.
    if not (matrix.is_cpu and matrix.sum().isfinite()):
        non_finite = masks.compress(~matrix.isfinite())
        hidden = non_finite.bool() & ~(non_finite & mask).bool()
        matrix = matrix.masked_fill(masks.expand(mask * hidden, *matrix.shape), torch.nan)
    return matrix.where(kept, 0)
