"""Telling an initialisation from weights that may have been trained."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.weights.stack import Stack, by_expert
from lightning_sp24.weights.store import WeightStore

_FALSE_ALARMS = 2e-6  # the nominal chance that one of the tests fails on any layer of a fresh model
_MOST_EXPERTS, _MOST_ROWS, _MOST_SORTED = 4, 256, 1 << 16
_DTYPES = torch.bfloat16, torch.float16, torch.float32
_NORMAL_MASSES = 1.0, math.erf(3 / math.sqrt(2)), math.erf(2 / math.sqrt(2))  # whole, or truncated


def are_trained(stores: Sequence[WeightStore], model: nn.Module | None = None) -> bool:
    """False only if pruning surely undoes no training. A collective, if the weights are sharded.

    The `model` knows more: whether its norms or its head have moved, and its `initializer_range`.
    """
    deviations = math.sqrt(2 * math.log(max(len(stores), 1) / _FALSE_ALARMS))
    modules = [] if model is None else list(model.modules())
    ranges = (getattr(vars(module).get("config"), "initializer_range", None) for module in modules)
    stds = {std for std in ranges if isinstance(std, float)}
    has_moved = _have_norms_moved(modules) or _has_head_moved(modules, stds, deviations)
    if stores and stores[0].is_sharded:  # each rank has seen its own part
        has_moved = bool(Ranks(dist.get_world_size(), stores[0].device).sum([has_moved])[0])
    for store in stores:
        matrix, stack = store.read(), store.layer
        if masks.is_24(_spread(matrix, _MOST_ROWS)):
            continue
        with torch.autocast(matrix.device.type, enabled=False):
            matrices: Sequence[Tensor] = [matrix]
            if isinstance(stack, Stack):
                experts = by_expert(matrix, stack.experts, stack.is_transposed)
                first_rows = torch.stack([expert[:4].flatten() for expert in experts]).float()
                if len(experts) > 1 and _correlation(first_rows) > deviations:  # copies of one MLP
                    return True
                matrices = experts[:: math.ceil(len(experts) / _MOST_EXPERTS)]
            if has_moved or not all(_is_fresh(part, stds, deviations) for part in matrices):
                return True
    return False


def _have_norms_moved(modules: list[nn.Module]) -> bool:
    """Whether a norm that is being trained has left its constant."""
    norms = (module for module in modules if "Norm" in type(module).__name__)
    gains = (dict(norm.named_parameters(recurse=False)).get("weight") for norm in norms)
    trained = (gain.detach() for gain in gains if gain is not None and gain.requires_grad)
    parts = (getattr(gain, "to_local", gain.flatten)().flatten() for gain in trained)
    return any(bool((part != part[:1]).any()) for part in parts)


def _has_head_moved(modules: list[Any], stds: set[float], deviations: float) -> bool:
    """Whether a language model's head is trained. Muon can leave the blocks looking
    new, and bf16 can round away every update of a norm, but a head always learns.
    """
    models = (module for module in modules if hasattr(type(module), "get_output_embeddings"))
    for weight in (getattr(model.get_output_embeddings(), "weight", None) for model in models):
        if type(weight) is nn.Parameter and weight.dim() == 2 and weight.requires_grad:
            rows = weight.detach()[weight.any(1)]  # a padding token's row is zero
            with torch.autocast(rows.device.type, enabled=False):
                # A head may be tied to an embedding, whose default deviation is 1.
                if min(rows.shape) > 1 and not _is_fresh(rows, stds | {1.0}, deviations):
                    return True
    return False


def _is_fresh(matrix: Tensor, stds: set[float], deviations: float) -> bool:
    """Whether it is constant, orthogonal, or drawn entry by entry from one known distribution."""
    rows = _spread(matrix.t() if len(matrix) > matrix.shape[1] else matrix, _MOST_ROWS).float()
    rows = rows.masked_fill(rows == -2, 0)  # where trunc_normal_ puts one entry in 2**24
    gram = rows @ rows.t()
    error = gram / gram.diagonal().mean() - torch.eye(len(rows), device=rows.device)
    if rows.min() == rows.max() or error.square().mean() * rows.shape[1] < 1e-4:
        return True
    magnitudes = rows.abs()
    for means in magnitudes.mean(0), magnitudes.mean(1):
        ratio = means.var() / magnitudes.var() * magnitudes.numel() / len(means)
        if not _chi_squared_score(float(ratio), len(means) - 1) < deviations:
            return False
    entries = _spread(magnitudes.flatten(), _MOST_SORTED).cpu()
    return abs(_correlation(rows)) < deviations and _fits(entries, matrix.shape, stds, deviations)


def _correlation(rows: Tensor) -> float:
    """How far the rows' squared cosines lie above those of independent rows, in deviations."""
    directions, pairs = nn.functional.normalize(rows, eps=0), math.comb(len(rows), 2)
    squares = float((directions @ directions.t()).triu(1).square().sum())
    return _chi_squared_score(squares / pairs * rows.shape[1], pairs)


def _fits(magnitudes: Tensor, shape: torch.Size, stds: set[float], deviations: float) -> bool:
    """Whether every quantile lies where a uniform or a normal of a usual scale has it."""
    exact = (dtype for dtype in _DTYPES if magnitudes.to(dtype).float().equal(magnitudes))
    eps, count, inputs = torch.finfo(next(exact)).eps, len(magnitudes), shape[1]
    places = torch.logspace(0, math.log2(0.9 * count), 40, base=2).long()  # dense at a hard bound
    values = magnitudes.double().sort(descending=True).values[places - 1]
    # As an angle, a quantile's level has the same deviation everywhere.
    angles, margin = (places.double() / count).sqrt().asin(), deviations / math.sqrt(4 * count)
    low, high = ((angles + side).clamp(0, math.pi / 2).cos() ** 2 for side in (margin, -margin))
    levels = torch.stack([low - eps, high + eps]).clamp(0, 1)  # 16-bit draws are this coarse

    def has_scale(quantiles: Tensor, scales: list[float], any_up_to: float = -1) -> bool:
        least = float(((values - eps * values[0]) / quantiles[1]).max())
        most = float(((values + eps * values[0]) / quantiles[0]).min())
        return least <= min(most, any_up_to) or any(least <= scale <= most for scale in scales)

    # The fewer the entries, the fewer scales they can tell apart. LeCun's, He's and Glorot's:
    fans = (inputs, inputs / 2, sum(shape) / 2) if count >= 1 << 9 else ()
    plain = [0.01, 0.02, 0.05, 0.1, 0.2, 1.0] if count >= 1 << 14 else []
    bounds = [inputs**-0.5, *((3 / fan) ** 0.5 for fan in fans), *plain]
    usual = [*stds, *(fan**-0.5 for fan in fans), *plain]
    normals = ((mass * levels).erfinv() * 2**0.5 for mass in _NORMAL_MASSES)
    return has_scale(levels, bounds) or any(has_scale(normal, usual, 0.02) for normal in normals)


def _chi_squared_score(ratio: float, freedom: int) -> float:
    """A chi-squared over its mean, in normal deviations, by Wilson and Hilferty's cube root."""
    variance = 2 / (9 * freedom)
    return (math.cbrt(ratio) - 1 + variance) / math.sqrt(variance)


def _spread(tensor: Tensor, most: int) -> Tensor:
    return tensor[:: math.ceil(len(tensor) / most)]
