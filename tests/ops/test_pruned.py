"""Splitting, merging and refreshing, against boolean masks in plain torch."""

import pytest
import torch

from lightning_sp24 import masks, ops
from lightning_sp24.rules import Rule
from tests import oracle
from tests.strategies import LAYOUTS, lay_out

SHAPES = [(4, 4), (1, 9), (70, 44), (131, 263), (128, 256)]
RULES = {Rule.OPTIMAL: oracle.optimal_mask, Rule.ROWWISE_ABS: oracle.rowwise_mask}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weights(device, dtype, layout):
    return [lay_out(torch.randn(shape, device=device).to(dtype), layout) for shape in SHAPES]


def split(matrices, rule, holds=True):
    parts = [
        ops.Part(matrix, ops.select_mask(matrix, rule, "reference"), None) for matrix in matrices
    ]
    parts = [part._replace(pruned=part.new_pruned() + 7) if holds else part for part in parts]
    ops.split_(parts, "auto")
    return parts


def kept(part):
    return masks.expand(part.mask, *part.values.shape)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_merging_undoes_splitting(device, rule, dtype, layout):
    matrices = weights(device, dtype, layout)
    whole = [matrix.clone() for matrix in matrices]
    parts = split(matrices, rule)
    for part, before in zip(parts, whole, strict=True):
        oracle.assert_same(part.values, before.where(kept(part), 0))
        norms = part.pruned.double().norm(), before.masked_fill(kept(part), 0).double().norm()
        torch.testing.assert_close(*norms)
    ops.merge_(parts, rule, "auto")
    oracle.assert_same(matrices, whole)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_refresh_chooses_from_the_whole_weight(device, rule, dtype, layout):
    matrices = weights(device, dtype, layout)
    parts = split(matrices, rule)
    ops.merge_(parts, None, "auto")
    for matrix in matrices:
        matrix.add_(0.1 * torch.randn_like(matrix))
    whole, old = [matrix.clone() for matrix in matrices], [part.mask.clone() for part in parts]
    ops.split_(parts, "auto")
    ops.refresh_(parts, previous := [torch.empty_like(mask) for mask in old], rule, "auto")
    oracle.assert_same(previous, old)
    for part, before in zip(parts, whole, strict=True):
        oracle.assert_same(part.mask, ops.select_mask(before, rule, "reference"))
        oracle.assert_same(part.values, before.where(kept(part), 0))
    ops.merge_(parts, None, "auto")
    oracle.assert_same(matrices, whole)


@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_a_non_zero_at_a_pruned_place_wins_and_mends_its_tile(device, rule, holds):
    whole = torch.randn(72, 136, device=device)
    (part,) = split([whole.clone()], rule, holds)
    before, (row, column) = kept(part), (~kept(part)).nonzero()[-1]
    part.values[row, column] = whole[row, column] = 100
    written = part.values.clone()
    ops.merge_([part], rule, "auto")
    oracle.assert_same(part.values, whole if holds else written)
    before[-4:, -4:] = RULES[rule](written)[-4:, -4:]
    assert kept(part)[row, column]
    assert kept(part).equal(before)


def test_a_piece_that_cuts_through_tiles(device):
    whole, mask = torch.randn(1, 11, device=device), torch.rand(1, 11, device=device) < 0.3
    part = ops.Part(whole.clone(), mask, None)
    ops.split_([part := part._replace(pruned=part.new_pruned())], "auto")
    assert part.values.equal(whole * mask)
    ops.merge_([part], None, "auto")
    assert part.values.equal(whole)


def test_more_weights_than_one_launch_takes(device):
    matrices = list(torch.randn(300, 8, 8, device=device))
    whole = [matrix.clone() for matrix in matrices]
    parts = split(matrices, Rule.ROWWISE_ABS)
    assert all(map(oracle.rows_are_24, matrices))
    ops.merge_(parts, None, "auto")
    oracle.assert_same(matrices, whole)
