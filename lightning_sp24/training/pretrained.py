"""Telling trained weights from an initialisation, by their values alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.weights.stack import Stack, by_expert
from lightning_sp24.weights.store import WeightStore

_MOST_SAMPLES = 16
_LEAST_TRAINED_FRACTION = 0.25
# Measured: the MLP layers of nine published models have 0.05 or more, and medians from 0.29.
_LEAST_EXCESS = 0.03
_STANDARD_DEVIATIONS = 8


def are_trained(stores: Sequence[WeightStore]) -> bool:
    """Whether pruning by magnitude would undo training. A collective, if they are sharded."""
    sample = stores[:: math.ceil(len(stores) / _MOST_SAMPLES) or 1]
    sizes = {store: math.prod(store.shape) for store in sample}
    trained = sum(size for store, size in sizes.items() if is_trained_and_dense(_sample(store)))
    return trained > _LEAST_TRAINED_FRACTION * sum(sizes.values())


def _sample(store: WeightStore) -> Tensor:
    """The weight, or a stack's first expert: taken together, experts look independent."""
    if isinstance(stack := store.layer, Stack):
        return by_expert(store.read(), stack.experts, stack.is_transposed)[0]
    return store.read()


def is_trained_and_dense(matrix: Tensor) -> bool:
    """Training correlates a weight's rows, which no initialisation does.

    With independent entries of any distribution and a norm of 1, the squared norm of the Gram
    matrix is 1/rows + 1/columns, to a relative deviation of 1/sqrt(entries). An orthogonal matrix
    has less, and a constant one gives NaN.
    """
    if masks.is_24(matrix):
        return False
    with torch.autocast(matrix.device.type, enabled=False):
        wide = (matrix.t() if matrix.shape[0] > matrix.shape[1] else matrix).float()
        wide = wide - wide.mean()
        wide /= wide.norm()
        excess = (wide @ wide.t()).square().sum() / sum(1 / side for side in wide.shape) - 1
    return bool(excess > _LEAST_EXCESS + _STANDARD_DEVIATIONS / math.sqrt(wide.numel()))
