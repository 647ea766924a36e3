"""The compact mask: one int16 per 4x4 tile, with bit `4 * row + column` set for a kept entry.

It is the same on every device and backend, and is what checkpoints store.
"""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

_BAND_ENTRIES = 1 << 26
_SET_BITS_FIRST = [
    sorted(range(4), key=lambda place: not bits >> place & 1)[:2] for bits in range(16)
]


def compact_shape(rows: int, cols: int) -> tuple[int, int]:
    return (rows + 3) // 4, (cols + 3) // 4


def to_tiles(matrix: Tensor, padding: float = 0) -> Tensor:
    """Rearrange a matrix as [16, tile rows, tile columns]: one plane per position in the tile."""
    rows, cols = matrix.shape
    if rows % 4 or cols % 4:
        matrix = F.pad(matrix, (0, -cols % 4, 0, -rows % 4), value=padding)
    height, width = compact_shape(rows, cols)
    return matrix.reshape(height, 4, width, 4).permute(1, 3, 0, 2).reshape(16, height, width)


def in_groups(matrix: Tensor) -> Tensor:
    """Split the last axis into groups of four, the last of them padded with zeros."""
    return F.pad(matrix, (0, -matrix.shape[-1] % 4)).unflatten(-1, (-1, 4))


def two_of_four(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The two values of each 2:4 group on the last axis, and their ascending positions as bytes.

    A group with fewer than two non-zeros fills up with zeros.
    """
    in_0, in_1, in_2, in_3 = (groups != 0).unbind(-1)
    first, second = (~in_0).byte() + (in_2 & in_3), 1 + (~(in_0 & in_1)).byte() + in_3
    positions = torch.stack((first, second), -1)
    return groups.gather(-1, positions.long()), positions


def _tile_bits(device: torch.device) -> Tensor:
    return (1 << torch.arange(16, device=device)).to(torch.int16).view(16, 1, 1)


def compress_tiles(kept: Tensor) -> Tensor:
    return (kept * _tile_bits(kept.device)).sum(0, dtype=torch.int16).contiguous()


def compress(kept: Tensor) -> Tensor:
    """The compact form of a boolean matrix."""
    return compress_tiles(to_tiles(kept))


def expand(mask: Tensor, rows: int, cols: int) -> Tensor:
    """The boolean matrix that a compact mask stands for."""
    height, width = mask.shape
    tiles = (mask & _tile_bits(mask.device)).bool().reshape(4, 4, height, width)
    return tiles.permute(2, 0, 3, 1).reshape(4 * height, 4 * width)[:rows, :cols]


def transpose(mask: Tensor) -> Tensor:
    """The compact mask of the transposed matrix."""
    for shift, corner in ((3, 0x0A0A), (6, 0x00CC)):
        swap = (mask ^ (mask >> shift)) & corner
        mask = mask ^ swap ^ (swap << shift)
    return mask.t().contiguous()


def places(mask: Tensor) -> Tensor:
    """For each row's group of four, the places of its first two set bits, or else of clear ones.

    The result is [4 * tile rows, tile columns, 2].
    """
    by_row = torch.stack([(mask >> shift) & 0xF for shift in (0, 4, 8, 12)], dim=1)
    return _places_on(mask.device)[by_row.flatten(0, 1).int()]


@functools.cache
def _places_on(device: torch.device) -> Tensor:
    return torch.tensor(_SET_BITS_FIRST, device=device)


def _row_counts(mask: Tensor) -> Tensor:
    """Each nibble replaced by the number of its bits that are set."""
    pairs = (mask & 0x5555) + ((mask >> 1) & 0x5555)
    return (pairs & 0x3333) + ((pairs >> 2) & 0x3333)


def count(mask: Tensor) -> Tensor:
    """The number of kept entries, as a scalar on the mask's device."""
    rows = _row_counts(mask)
    halves = (rows & 0x0F0F) + ((rows >> 4) & 0x0F0F)
    return ((halves & 0xFF) + (halves >> 8)).sum()


def rows_fit(mask: Tensor) -> Tensor:
    """For each tile, whether every row keeps two entries at most."""
    return (_row_counts(mask) + 0x1111) & 0x4444 == 0


def columns_fit(mask: Tensor) -> Tensor:
    """For each tile, whether every column keeps two entries at most."""
    return rows_fit(transpose(mask)).t()


def is_24(matrix: Tensor) -> bool:
    """Whether every four neighbours in a row hold two non-zeros at most, in a matrix or a stack."""
    if matrix.dim() > 2:  # one at a time, as a stack of experts can have billions of entries
        return all(map(is_24, matrix))
    return bool((in_groups(matrix != 0).sum(-1, dtype=torch.uint8) <= 2).all())


def pattern_of(mask: Tensor) -> str | None:
    """Whether a mask is 2:4 both ways ("transposable"), along rows only ("rowwise") or not."""
    if not rows_fit(mask).all():
        return None
    return "transposable" if columns_fit(mask).all() else "rowwise"


def pruned_values(matrix: Tensor, mask: Tensor) -> Tensor | None:
    """The entries that `mask` prunes, row by row and on the CPU, or None if they are all zero."""
    values = torch.cat([band[pruned].cpu() for band, pruned in _pruned_in_bands(matrix, mask)])
    return values if values.any() else None


def with_pruned_values(matrix: Tensor, mask: Tensor, values: Tensor | None) -> Tensor:
    """A copy of `matrix` with `values` where `mask` prunes it: the inverse of `pruned_values`."""
    result, taken = matrix.clone(), 0
    for band, pruned in _pruned_in_bands(result, mask):
        if values is None:
            band.masked_fill_(pruned, 0)
        else:
            start, taken = taken, taken + int(pruned.sum())
            band.masked_scatter_(pruned, values[start:taken].to(band))
    return result


def _pruned_in_bands(matrix: Tensor, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Bands of rows with their pruned places, as indexing by a mask takes 8 bytes an entry."""
    tiles = max(_BAND_ENTRIES // (4 * max(matrix.shape[1], 1)), 1)
    for band, band_mask in zip(matrix.split(4 * tiles), mask.split(tiles), strict=True):
        yield band, ~expand(band_mask.to(matrix.device), *band.shape)
