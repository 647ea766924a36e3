"""The plain-torch backend, which defines what every other one computes.

Its storage is the masked matrix itself. Backends trust their arguments, which `ops` and `core`
check.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import estimate
from lightning_sp24.backends.base import (
    FP8_BACKWARD,
    FP8_FORWARD,
    FP8_LINE,
    Activating,
    Forms,
    Loss,
    LowRank,
    Norm,
    Packed,
    Prepared,
    Pruning,
    Scaled,
    headroom_for,
    round_up,
)
from lightning_sp24.backends.selection import select
from lightning_sp24.rules import Rule

_CHUNK_ENTRIES = 1 << 24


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
        """Prune by a rule or under a compact mask, cast to `dtype`, and pack.

        `columns` needs a mask that is 2:4 along columns. FP8 values are divided by `scale`.
        """
        mask = keep if isinstance(keep, Tensor) else select(matrix, keep)
        if not (rows or columns):
            return Packed(None, None, mask)
        masked = _cast(_prune(matrix, mask), dtype, scale).contiguous()
        return Packed(masked if rows else None, masked.t() if columns else None, mask)

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        """The forms in which an activation or a gradient enters the GEMMs."""

        def cast(lines: Tensor) -> Tensor:
            return _cast(F.pad(lines, (0, -lines.shape[1] % FP8_LINE)), dtype, scale).contiguous()

        top = sampled = None
        if forms.top or forms.estimate:
            ranked = _as_ranked(matrix, dtype, scale)
        if forms.top:
            top = self.sparsify(ranked, dtype, Rule.ROWWISE_ABS, True, False).rows
        if forms.estimate:
            sampled = _cast(estimate.along_columns(ranked), dtype, None).t().contiguous()
        return Prepared(
            cast(matrix) if forms.cast else None,
            cast(matrix.t()) if forms.cast_t else None,
            top,
            sampled,
            self.column_sums(matrix) if forms.column_sums else None,
        )

    def cast_merged(
        self, weight: Tensor, update: LowRank, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        """The FP8 casts of a weight with an adapter added. It finds the `scale` if it has none."""
        a, b = update.a.bfloat16(), update.b.bfloat16()
        merged = weight + update.scale * self.dense_matmul(b, a.t(), None, None, torch.float32)
        scale = self.fp8_scale(merged, FP8_FORWARD) if scale is None else scale
        return self.prepare(merged, FP8_FORWARD, scale, forms)._replace(scale=scale)

    def column_sums(self, matrix: Tensor) -> Tensor:
        return matrix.sum(0, dtype=torch.promote_types(matrix.dtype, torch.float32))

    def fp8_scale(self, matrix: Tensor, dtype: torch.dtype, headroom: int = 1) -> Tensor:
        """The power of two that makes a matrix fit an FP8 dtype. Infinite if it is not finite."""
        if matrix.numel() == 0:
            return matrix.new_ones((), dtype=torch.float32)
        return scale_for(self.amax(matrix), dtype, headroom)

    def amax(self, matrix: Tensor) -> Tensor:
        """The largest magnitude, in fp32. NaN if there is one."""
        if torch.compiler.is_compiling():  # Inductor computes a whole-matrix norm's input twice
            return torch.linalg.vector_norm(matrix.detach(), torch.inf, dim=1).amax().float()
        return torch.linalg.vector_norm(matrix.detach(), torch.inf).float()

    def apply_mask(
        self, source: Tensor, mask: Tensor, kept: float, pruned: float, out: Tensor
    ) -> None:
        """`out = source * (kept if M else pruned)`, where `out` may be `source`."""
        wide = widen(source)
        # Adding zero turns the -0 of a pruned negative entry into 0.
        out.copy_(torch.where(masks.expand(mask, *source.shape), wide * kept, wide * pruned) + 0.0)

    def dequantize(self, matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return (matrix.float() * scale).to(dtype)

    def activate(
        self,
        how: Activating,
        source: Tensor,
        factor: Tensor | None,
        hidden: Forms,
        grad: Tensor | None = None,
        gradients: Forms | None = None,
        used_rows: Tensor | None = None,
    ) -> list[Prepared]:
        """`activation(source) * factor`, then, with its `grad`, the gradients of `source` and of
        `factor`. It may overwrite `grad`. Rows from `used_rows` on may hold anything.

        Forward gives the forms of the hidden values' rows, and backward those of their columns.
        """
        dtype = source.dtype
        if how.is_joined:
            source, factor = source.chunk(2, 1)
        x, y = widen(source), 1 if factor is None else widen(factor)
        value = how.activation.of(x)
        parts, kept = [value * y], None
        if grad is not None:
            slopes = [how.activation.backward(widen(grad) * y, x)]
            slopes += [] if factor is None else [widen(grad) * value]
            parts += [torch.cat(slopes, 1)] if how.is_joined else slopes

        results: dict[int, Prepared] = {}
        # Estimates are drawn in the order of the layers' own backward passes.
        for index in (0, *range(len(parts) - 1, 0, -1)):
            part, fp8, scale = parts[index], FP8_BACKWARD if index else FP8_FORWARD, None
            wanted: Any = gradients if index else hidden
            if how.is_fp8:
                scale = self.fp8_scale(part, fp8, headroom_for(fp8, wanted.estimate))
            if index == 0 and grad is not None and how.pruning:  # forward's mask again
                ranked = _as_ranked(part, fp8 if how.is_fp8 else dtype, scale)
                kept = masks.expand(select(ranked, Rule.ROWWISE_ABS), *part.shape)
            if kept is not None and (index == 0 or how.pruning == Pruning.TOP_WITH_GRADIENTS):
                part = part.where(kept.tile(1, part.shape[1] // kept.shape[1]), 0)
            results[index] = self.result(part, dtype, wanted, fp8, scale)
        return [results[index] for index in range(len(parts))]

    def result(
        self,
        wide: Tensor,
        dtype: torch.dtype,
        wanted: Forms,
        fp8: torch.dtype,
        scale: Tensor | None,
    ) -> Prepared:
        """Computed values in the `wanted` forms: in `fp8` if they have a scale, else in `dtype`."""
        plain = wide.to(dtype)
        stored = (plain, dtype) if scale is None else (wide, fp8)
        prepared = self.prepare(*stored, scale, wanted)
        return prepared._replace(plain=plain if wanted.plain else None, scale=scale)

    def normalize(self, how: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y = _standardize(how, x)[0] * _norm_factor(how, weight)
        return (y if bias is None else y + bias).to(how.dtype)

    def norm_gradients(
        self, how: Norm, x: Tensor, weight: Tensor | None, grad: Tensor, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """The gradient of x, and then those of the weight and the bias if they are `needed`."""
        (normalised, gain), grad = _standardize(how, x), widen(grad)
        weighted = grad * _norm_factor(how, weight)
        slope = weighted - normalised * (weighted * normalised).mean(-1, keepdim=True)
        slope = slope - weighted.mean(-1, keepdim=True) if how.centers else slope
        terms = zip((grad * normalised, grad), needed, strict=True)
        sums = [term.sum_to_size(x.shape[-1]) if is_needed else None for term, is_needed in terms]
        return (slope * gain).to(x.dtype), *sums

    def log_sum_exp(self, logits: Tensor, counted: Tensor) -> Tensor:
        return widen(logits).logsumexp(1).where(counted, 0)

    def divergence(
        self, logits: Tensor, teacher: Tensor, counted: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Each counted row's Kullback-Leibler divergence, and the `log_sums` of its `Term`."""
        parts = [_divergence(logits[rows], teacher[rows], temperature) for rows in _chunks(logits)]
        by_row, log_sums = map(torch.cat, zip(*parts, strict=True))
        return by_row.where(counted, 0), log_sums.where(counted.unsqueeze(1), 0)

    def loss_gradient(self, loss: Loss, forms: Forms) -> Prepared:
        """The gradient of a head's output. Here `top` is an unbiased estimate too."""
        plain = loss.logits.new_empty(loss.logits.shape)
        for rows in _chunks(plain):
            plain[rows] = _loss_gradient(loss, rows)
        prepared = self.prepare(plain, plain.dtype, None, forms._replace(top=False))
        return prepared._replace(top=estimate.along_rows(plain) if forms.top else None, plain=plain)

    def add(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return left.to(dtype) + right.to(dtype)

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised storage for one orientation, on the device of `like`."""
        return like.new_empty((rows, cols), dtype=dtype)

    def empty_forms(
        self, like: Tensor, shape: Sequence[int], dtype: torch.dtype, forms: Forms
    ) -> Prepared:
        """What `prepare` gives for a matrix of this `shape`, uninitialised."""
        (rows, cols), new = shape, like.new_empty
        return Prepared(
            new((rows, round_up(cols, FP8_LINE)), dtype=dtype) if forms.cast else None,
            new((cols, round_up(rows, FP8_LINE)), dtype=dtype) if forms.cast_t else None,
            self.empty_storage(like, rows, cols, dtype) if forms.top else None,
            self.empty_storage(like, cols, rows, dtype) if forms.estimate else None,
            new((cols,), dtype=torch.float32) if forms.column_sums else None,
        )

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return storage.clone(memory_format=torch.contiguous_format)

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        """Apply a point-wise function that keeps zero at zero to storages with one mask."""
        return function(*storages)

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
        fp8: Scaled | None = None,
    ) -> Tensor:
        """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`.

        The result is contiguous, and the bias is added along its last axis.
        """
        if fp8 is not None:
            dense = dense[:, : storage.shape[1]]  # without the padding of its lines
        left, right = (storage, dense) if sparse_first else (dense, storage)
        return self.dense_matmul(left, right, fp8 and fp8.scales, bias, out_dtype or dense.dtype)

    def dense_matmul(
        self,
        left: Tensor,
        right: Tensor,
        scales: tuple[Tensor, Tensor] | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        """`left @ right.T + bias`, with `scales` for FP8."""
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
            left = left if left.t().is_contiguous() else left.contiguous()
            right = right if right.t().is_contiguous() else right.contiguous()
        if bias is None:
            return torch.mm(left, right.t(), **widened)
        return torch.addmm(bias.to(out_dtype), left, right.t())

    def add_matmul_(self, out: Tensor, left: Tensor, right: Tensor) -> None:
        """`out += left @ right.T`, rounded once. All have one dtype, and `out` is contiguous."""
        out.addmm_(left, right.t())


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def fp8_factor(dtype: torch.dtype, headroom: int) -> float:
    """A scale is the largest magnitude times this, rounded down to a power of two."""
    return 2 * headroom / torch.finfo(dtype).max


def scale_for(amax: Tensor, dtype: torch.dtype, headroom: int) -> Tensor:
    bound = amax.clamp(min=1e-24) * fp8_factor(dtype, headroom)
    return (bound.view(torch.int32) & 0x7F800000).view(torch.float32)


def _chunks(logits: Tensor) -> list[slice]:
    """A few rows at a time, so that no logits are ever held whole in fp32."""
    step = max(_CHUNK_ENTRIES // logits.shape[1], 1)
    return [slice(first, first + step) for first in range(0, max(len(logits), 1), step)]


def _divergence(logits: Tensor, teacher: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    own, theirs = (widen(side) / temperature for side in (logits, teacher))
    log_sums = torch.stack((own.logsumexp(1), theirs.logsumexp(1)), 1)
    # In place, as passes over the vocabulary are much of a small model's step.
    gaps = own.sub_(log_sums[:, :1]).sub_(theirs.sub_(log_sums[:, 1:]))
    # A banned class gives NaN, and adds nothing. A logit that has overflowed spoils its row.
    return 0 * log_sums.sum(1) - gaps.mul_(theirs.exp_()).nansum(1), log_sums


def _loss_gradient(loss: Loss, rows: slice) -> Tensor:
    logits, terms = widen(loss.logits[rows]), []
    if term := loss.cross_entropy:
        errors = _chances(logits, term.log_sums[rows], 1)
        errors[torch.arange(len(errors), device=errors.device), term.targets[rows]] -= 1
        terms.append(_weighted_(errors, term.weights[rows]))
    if term := loss.divergence:
        errors = _chances(logits, term.log_sums[rows, 0], term.temperature)
        errors -= _chances(term.targets[rows], term.log_sums[rows, 1], term.temperature)
        terms.append(_weighted_(errors, term.weights[rows]))
    total = functools.reduce(Tensor.add_, terms)
    slopes = loss.slope - loss.curvature * logits.square() if loss.curvature else loss.slope
    is_zero = total == 0  # and so it stays, whatever the logit
    return total.mul_(slopes).masked_fill_(is_zero, 0)


def _chances(logits: Tensor, log_sums: Tensor, temperature: float) -> Tensor:
    return torch.add(-log_sums.unsqueeze(1), logits, alpha=1 / temperature).exp_()


def _weighted_(errors: Tensor, weights: Tensor) -> Tensor:
    """Selected as well as multiplied, as a row that does not count can hold NaN."""
    return errors.mul_(weights.unsqueeze(1)).masked_fill_(weights.unsqueeze(1) == 0, 0)


def _standardize(how: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the factor that each was multiplied by."""
    x = widen(x) - widen(x).mean(-1, keepdim=True) if how.centers else widen(x)
    gain = (x.square().mean(-1, keepdim=True) + how.eps).rsqrt()
    return x * gain, gain


def _norm_factor(how: Norm, weight: Tensor | None) -> Tensor | int:
    return 1 if weight is None else widen(weight) + how.adds_one


def _cast(matrix: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype.itemsize > 1:
        return matrix.to(dtype)
    scaled = matrix.float() if scale is None else matrix.float() * scale.reciprocal()
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)


def _as_ranked(matrix: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """The values from which two of four are picked: in `dtype`, or scaled for it in fp16."""
    return matrix.to(dtype) if scale is None else (matrix.float() * scale.reciprocal()).half()


def _prune(matrix: Tensor, mask: Tensor) -> Tensor:
    """Zero the pruned entries. A tile that would lose all its non-finite ones keeps NaNs."""
    kept = masks.expand(mask, *matrix.shape)
    # The check would stall a GPU, but on the CPU it saves most of the work.
    if not (matrix.is_cpu and matrix.sum().isfinite()):
        non_finite = masks.compress(~matrix.isfinite())
        all_pruned = non_finite.bool() & ~(non_finite & mask).bool()
        matrix = matrix.masked_fill(masks.expand(mask * all_pruned, *matrix.shape), torch.nan)
    return matrix.where(kept, 0)
