"""The selection rules in plain torch. They agree with `csrc/pack/select.cuh` bit for bit.

A tile's entries lie along the first axis, so every step is one element-wise operation over all
tiles. Ties go to the entry that comes first in row-major order.
"""

from itertools import combinations, product

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.rules import Rule

_SCORE_BITS = 18
_TAG_BITS = 9
_COLUMN_PAIRS = list(combinations(range(4), 2))
_COLUMN_COUNTS = {
    (above, below): tuple((above + below).count(column) for column in range(4))
    for above, below in product(_COLUMN_PAIRS, repeat=2)
}
_CPU_CHUNK = 1 << 20  # entries; keeps the many temporaries in cache

_ColumnCounts = tuple[int, ...]


def select(matrix: Tensor, rule: Rule) -> Tensor:
    """The compact mask that `rule` gives `matrix`."""
    rows, cols = matrix.shape
    if matrix.numel() == 0:
        return matrix.new_zeros(masks.compact_shape(rows, cols), dtype=torch.int16)
    step = 4 * max(1, _CPU_CHUNK // (4 * cols)) if matrix.is_cpu else rows
    return torch.cat([_select_rows(chunk, rule) for chunk in matrix.split(step)])


def _select_rows(matrix: Tensor, rule: Rule) -> Tensor:
    padding = torch.finfo(torch.float32).min if rule.signed else 0.0
    tiles = masks.to_tiles(matrix.float(), padding)
    if rule is Rule.OPTIMAL:
        mask = _optimal(tiles)
    else:
        preference = (tiles if rule.signed else tiles.abs()).where(tiles.isfinite(), torch.inf)
        if rule is Rule.CAUSAL:
            kept = _causal(preference)
        elif rule.transposable:
            kept = _greedy(preference)
        else:
            by_column = preference.unflatten(0, (4, 4)).transpose(0, 1)
            kept = (_rank(by_column) < 2).transpose(0, 1).flatten(0, 1)
        mask = masks.compress_tiles(kept)
    if tiles.numel() > matrix.numel():
        mask &= masks.compress(torch.ones_like(matrix, dtype=torch.bool))
    return mask


def _rank(row: Tensor) -> Tensor:
    """How many entries of the row are preferred to each one."""
    rank = torch.zeros_like(row, dtype=torch.uint8)
    for gap in (1, 2, 3):
        early_wins = row[:-gap] >= row[gap:]
        rank[gap:] += early_wins
        rank[:-gap] += ~early_wins
    return rank


def _causal(preference: Tensor) -> Tensor:
    kept: list[Tensor] = []
    in_column = torch.zeros_like(preference[:4], dtype=torch.uint8)
    for row, quota in zip(preference.split(4), (1, 1, 2, 2), strict=True):
        kept.append(_rank(row.where(in_column < 2, -torch.inf)) < quota)
        in_column += kept[-1]
    return torch.cat(kept)


def _greedy(preference: Tensor) -> Tensor:
    kept = torch.zeros_like(preference, dtype=torch.bool)
    in_row = torch.zeros_like(preference[:4], dtype=torch.int32)
    in_column = torch.zeros_like(in_row)
    for index in preference.argsort(dim=0, descending=True, stable=True).split(1):
        row, column = index // 4, index % 4
        fits = (in_row.gather(0, row) < 2) & (in_column.gather(0, column) < 2)
        kept.scatter_(0, index, fits)
        in_row.scatter_add_(0, row, fits.int())
        in_column.scatter_add_(0, column, fits.int())
    return kept


def _scores(tiles: Tensor) -> Tensor:
    """Magnitudes as integers, so that sums are exact and the same on every device.

    The unit is 2**-18 of the tile's largest power of two, and rounding is upward. In a tile with
    non-finite entries, only those score.
    """
    magnitude = tiles.abs()
    amax = magnitude.amax(0)
    binade = (amax.view(torch.int32) & 0x7F800000).clamp(min=0x00800000).view(torch.float32)
    scores = (magnitude / binade).mul_(2**_SCORE_BITS).ceil_()
    scores = torch.maximum(scores, magnitude.sign())  # the division may have underflowed
    return scores.where(amax.isfinite(), ~(magnitude < torch.inf)).int()


def _best_by_column_counts(two_rows: list[Tensor]) -> dict[_ColumnCounts, Tensor]:
    """The best sum of two keys from each of two rows, for each way of filling the columns."""
    upper = {(a, b): two_rows[a] + two_rows[b] for a, b in _COLUMN_PAIRS}
    lower = {(a, b): two_rows[4 + a] + two_rows[4 + b] for a, b in _COLUMN_PAIRS}
    best: dict[_ColumnCounts, Tensor] = {}
    for (above, below), counts in _COLUMN_COUNTS.items():
        total = upper[above] + lower[below]
        best[counts] = torch.maximum(best[counts], total) if counts in best else total
    return best


def _optimal(tiles: Tensor) -> Tensor:
    # Each key ends in a tag bit for its place in the top-left 3x3 corner, which determines a
    # pattern. The largest sum of keys therefore names the best pattern, with ties broken.
    keys = list(_scores(tiles) << _TAG_BITS)
    corner = [4 * row + column for row in range(3) for column in range(3)]
    for place, entry in enumerate(corner):
        keys[entry] += 1 << (8 - place)
    for key in keys[:4]:  # keeps sums inside int32; every pattern has two entries in this row
        key -= 1 << 29

    top, bottom = _best_by_column_counts(keys[:8]), _best_by_column_counts(keys[8:])
    totals = [best + bottom[tuple(2 - n for n in counts)] for counts, best in top.items()]
    winner = torch.stack(totals).amax(0)

    mask = torch.zeros_like(winner)
    for place, entry in enumerate(corner):
        mask |= ((winner >> (8 - place)) & 1) << entry
    # Every row and column holds an even number of entries, which gives the last of each.
    mask |= ((mask << 1) ^ (mask << 2) ^ (mask << 3)) & 0x0888
    mask |= ((mask << 4) ^ (mask << 8) ^ (mask << 12)) & 0xF000
    pattern = mask.to(torch.int16)

    # Some tiles with under eight non-zeros are 2:4 both ways, yet fit none of the 90 patterns.
    present = masks.compress_tiles(tiles.bool())
    already = masks.rows_fit(present) & masks.columns_fit(present)
    return present.where(already & (present & ~pattern).bool(), pattern)
