"""The unbiased 2:4 estimate of least variance (MVUE). `csrc/pack/pick.cuh` rounds alike.

Let S be the sum of a group's four magnitudes, and its level L = min(S / 2, S - the largest). An
entry is kept with the probability min(1, size / L), and then has the magnitude max(size, L). Those
probabilities add up to two. So if the entries are laid end to end, each cut to the length L, two
points that are L apart pick two of them, from one random number.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24.backends import noise


def along_columns(matrix: Tensor) -> Tensor:
    """Keep two of each four neighbours in a column, so that the expectation is the matrix.

    It computes in the matrix's dtype, and is unbiased up to that dtype's rounding of the level.
    """
    rows, cols = matrix.shape
    groups = F.pad(matrix, (0, 0, 0, -rows % 4)).reshape((rows + 3) // 4, 4, cols)
    a, b, c, d = (sizes := groups.abs()).unbind(1)
    left, right = a + b, c + d
    without_largest = (left + c.minimum(d)).minimum(right + a.minimum(b))
    level = (left / 2 + right / 2).minimum(without_largest)

    # Measuring each point from its own end makes the cutting needless.
    uniform = noise.uniform(level)
    from_left, from_right = uniform * level, (1 - uniform) * level
    both_right = ~(from_left < left)
    both_left = ~both_right & ~(from_right < right)
    keeps_a = ~both_right & (both_left | (from_left < a))
    keeps_d = ~both_left & (both_right | (from_right < d))
    keeps_b, keeps_c = both_left | ~(both_right | keeps_a), both_right | ~(both_left | keeps_d)

    kept = torch.stack((keeps_a, keeps_b, keeps_c, keeps_d), 1)
    raised = sizes.maximum(level.unsqueeze(1)).copysign(groups)
    return raised.where(kept, groups * 0).flatten(0, 1)[:rows]  # in which a NaN stays


def along_rows(matrix: Tensor) -> Tensor:
    """The same in a row. The kernel draws for a tile's rows what it would for its columns."""
    rows, cols = matrix.shape
    padded = F.pad(matrix, (0, -cols % 4, 0, -rows % 4))
    return _turn_tiles(along_columns(_turn_tiles(padded)))[:rows, :cols]


def _turn_tiles(matrix: Tensor) -> Tensor:
    return matrix.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).transpose(1, 3).reshape(matrix.shape)
