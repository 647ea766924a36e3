"""The ADMM of the releases so far, with which a resumed run has to end just where theirs did."""

import torch

from lightning_sp24 import ops
from lightning_sp24.pruning.solve.layer_solver import _multiply


def compensate(dense, inputs, outputs, rule, backend):
    right, left = inputs.vectors, outputs.vectors
    give = 0.4 / (torch.outer(outputs.values.flatten(), inputs.values.flatten()) + 0.4)
    sparse, dual = dense, torch.zeros_like(dense)
    for iteration in range(1, 41):
        offset = _multiply(None if left is None else left.mT, sparse - dual - dense, right) * give
        target = dual + dense + _multiply(left, offset, right.mT)
        if iteration <= 30:
            mask = ops.select_mask(target.square(), rule, backend)
        sparse = ops.apply_mask(target, mask, backend, (1.0, max(1 - iteration / 30, 0.0)))
        dual = target - sparse
    return sparse
