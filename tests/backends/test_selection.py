"""The reference's selection rules against brute force."""

import pytest
import torch
from hypothesis import given

from lightning_sp24 import masks
from lightning_sp24.backends.selection import select
from lightning_sp24.rules import Rule
from tests import oracle
from tests.strategies import FINITE_KINDS, matrices

RANKING_RULES = {
    Rule.GREEDY_ABS: {"signed": False},
    Rule.GREEDY_SIGNED: {"signed": True},
    Rule.ROWWISE_ABS: {"signed": False, "column_quota": 4},
    Rule.ROWWISE_SIGNED: {"signed": True, "column_quota": 4},
    Rule.CAUSAL: {"signed": True, "row_quotas": (1, 1, 2, 2), "row_by_row": True},
}


def kept(matrix, rule=Rule.OPTIMAL):
    return masks.expand(select(matrix, rule), *matrix.shape)


@pytest.mark.parametrize("rule", RANKING_RULES, ids=lambda rule: rule.name)
@given(matrix=matrices("cpu", largest=24))
def test_ranking_rules(rule, matrix):
    assert torch.equal(kept(matrix, rule), oracle.greedy_mask(matrix, **RANKING_RULES[rule]))


@given(matrix=matrices("cpu", kinds=FINITE_KINDS))
def test_optimal_keeps_the_largest_sum(matrix):
    mask, size = kept(matrix), matrix.double().abs()
    best = oracle.tiles(size * oracle.optimal_mask(matrix)).sum(-1)
    resolution = oracle.tiles(size).amax(-1).clamp(min=2**-126) * 2**-18
    assert oracle.is_24_both_ways(mask)
    assert (oracle.tiles(size * mask).sum(-1) >= best - 8 * resolution).all()


def test_optimal_ties_go_to_the_earliest_entries():
    matrix = torch.randint(1, 4, (200, 120)).float()
    assert torch.equal(kept(matrix), oracle.optimal_mask(matrix))


def test_large_matrices_are_the_same_in_chunks():
    matrix = torch.randint(1, 999, (1101, 1000)).float()
    assert torch.equal(kept(matrix), oracle.optimal_mask(matrix))


@pytest.mark.parametrize("rule", [Rule.OPTIMAL, Rule.GREEDY_ABS, Rule.ROWWISE_ABS])
def test_every_tile_that_is_already_24_keeps_all_its_values(rule):
    every_tile = (torch.arange(1 << 16)[:, None] >> torch.arange(16) & 1).view(-1, 4, 4)
    fits = (every_tile.sum(1).amax(1) <= 2) & (every_tile.sum(2).amax(1) <= 2)
    present = every_tile[fits].view(-1, 4).bool()
    matrix = present * torch.randn(present.shape) * 10.0 ** torch.randint(-30, 30, present.shape)
    assert torch.equal(matrix * kept(matrix, rule), matrix)


@given(matrix=matrices("cpu", kinds=["non-finite"]))
def test_optimal_keeps_a_non_finite_entry_of_every_tile_that_has_one(matrix):
    bad = ~matrix.isfinite()
    assert torch.equal(oracle.tiles(bad & kept(matrix)).any(-1), oracle.tiles(bad).any(-1))


@given(matrix=matrices("cpu", kinds=["normal"]))
def test_compact_masks(matrix):
    flags = matrix > 0
    mask = masks.compress(flags)
    assert torch.equal(masks.expand(mask, *flags.shape), flags)
    assert torch.equal(masks.transpose(mask), masks.compress(flags.t()))
    assert masks.count(mask) == flags.sum()
    by_row = oracle.tiles(flags).unflatten(-1, (4, 4)).sum(-1)
    assert torch.equal(masks.rows_fit(mask), by_row.amax(-1) <= 2)
