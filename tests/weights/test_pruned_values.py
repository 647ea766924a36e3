import pytest
import torch

from lightning_sp24 import masks
from tests import oracle


@pytest.mark.parametrize("shape", [(0, 8), (3, 5), (22, 9), (64, 16)], ids=str)
@pytest.mark.parametrize("entries", [1, 100, 10_000])
def test_any_size_of_band_gives_the_values_in_row_major_order(shape, entries, monkeypatch):
    monkeypatch.setattr(masks, "_BAND_ENTRIES", entries)
    matrix, kept = torch.randn(shape[::-1]).t(), torch.rand(shape) < 0.5
    values = masks.pruned_values(matrix, mask := masks.compress(kept))
    oracle.assert_same(values, matrix[~kept] if len(matrix) else None)
    oracle.assert_same(masked := masks.with_pruned_values(matrix, mask, None), matrix * kept)
    oracle.assert_same(masks.with_pruned_values(masked, mask, values), matrix)
