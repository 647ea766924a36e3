"""Slow, obvious implementations that share no code with the package."""

import itertools
import math

import torch

# In descending row-major order, so that the first best pattern keeps the earliest entries.
PATTERNS = torch.tensor(
    [
        bits
        for bits in itertools.product((1, 0), repeat=16)
        if all(sum(bits[4 * i : 4 * i + 4]) == 2 == sum(bits[i::4]) for i in range(4))
    ],
    dtype=torch.float64,
)


def padded(matrix, value=0.0):
    rows, cols = matrix.shape
    return torch.nn.functional.pad(matrix, (0, -cols % 4, 0, -rows % 4), value=value)


def tiles(matrix, value=0.0):
    """[tile rows, tile columns, 16]"""
    return padded(matrix, value).unfold(0, 4, 4).unfold(1, 4, 4).flatten(2)


def untile(by_tile, shape):
    height, width, _ = by_tile.shape
    whole = by_tile.view(height, width, 4, 4).transpose(1, 2).reshape(4 * height, 4 * width)
    return whole[: shape[0], : shape[1]]


def optimal_mask(matrix):
    patterns = PATTERNS.to(matrix.device)
    sums = tiles(matrix.detach().double().abs()) @ patterns.T
    return untile(patterns[sums.argmax(-1)].bool(), matrix.shape)


def rowwise_mask(matrix):
    groups = padded(matrix.detach().double().abs()).unflatten(1, (-1, 4))
    best = groups.argsort(dim=-1, descending=True, stable=True)[..., :2]
    kept = torch.zeros_like(groups, dtype=torch.bool).scatter(-1, best, True).flatten(1)
    return kept[: matrix.shape[0], : matrix.shape[1]]


def mask_for(matrix, pattern):
    return optimal_mask(matrix) if pattern == "transposable" else rowwise_mask(matrix)


def greedy_mask(matrix, signed, row_quotas=(2, 2, 2, 2), column_quota=2, row_by_row=False):
    """Every ranking rule: visit entries from best to worst, and keep those that fit."""
    by_tile = tiles(matrix.detach().double().cpu(), -1e300 if signed else 0.0)
    kept = []
    for tile in by_tile.flatten(0, 1).tolist():
        rank = [-(x if signed else abs(x)) if math.isfinite(x) else -math.inf for x in tile]
        taken = [False] * 16
        for _, _, i in sorted((i // 4 * row_by_row, rank[i], i) for i in range(16)):
            row = i // 4
            taken[i] = (
                sum(taken[4 * row : 4 * row + 4]) < row_quotas[row]
                and sum(taken[i % 4 :: 4]) < column_quota
            )
        kept.append(taken)
    return untile(torch.tensor(kept).view(by_tile.shape), matrix.shape).to(matrix.device)


def random_mask(rows, cols, device="cpu"):
    """2:4 both ways, with some groups that keep one entry or none."""
    full = optimal_mask(torch.randn(rows, cols, device=device))
    return full & (torch.rand(rows, cols, device=device) < 0.8)


def rows_are_24(matrix):
    return bool(((padded(matrix.detach().float()) != 0).unflatten(1, (-1, 4)).sum(-1) <= 2).all())


def is_24_both_ways(matrix):
    return rows_are_24(matrix) and rows_are_24(matrix.t())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_as_accurate(actual, plain, exact):
    """`actual` is at most twice as far from `exact` (fp64) as plain torch is in the same dtype."""
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
    if actual.numel():
        error, allowed = ((x.detach().double() - exact).abs().max() for x in (actual, plain))
        # Plain torch can be lucky on a few entries, so one rounding is always allowed.
        rounding = exact.abs().max() * torch.finfo(actual.dtype).eps / 2
        assert error <= 2 * max(allowed, rounding), f"{error=} against {allowed=}"
