"""A flattened weight over four ranks, which are threads here, against the whole matrix."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_sp24 import masks
from lightning_sp24.distributed.flat import FlatStore


@pytest.mark.parametrize("cuts", [(5, 70, 130), (32, 32, 100), (0, 64, 192)], ids=str)
def test_every_rank_finds_all_non_zeros_wherever_the_runs_end(cuts):
    layer, meeting = nn.Linear(8, 24), dist.HashStore()
    whole = layer.weight.detach().mul_(torch.rand(24, 8) < 0.5)
    runs = [range(*ends) for ends in pairwise((0, *cuts, whole.numel()))]

    def as_rank(rank):
        store = FlatStore(layer, runs, dist.ProcessGroupGloo(meeting, rank, len(runs)))
        store.local = lambda: store.cut(whole)
        return store.read(), masks.expand(store.nonzeros(), *whole.shape)

    with ThreadPoolExecutor(len(runs)) as ranks:
        for values, non_zeros in ranks.map(as_rank, range(len(runs))):
            assert values.equal(whole)
            assert non_zeros.equal(whole != 0)
