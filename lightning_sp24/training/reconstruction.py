"""Pruning a weight to 2:4 so that its outputs on the calibration inputs change least.

The objective is SparseGPT's: minimise |X (W - Z)^T|^2 over 2:4 matrices Z, which needs only the
Gram matrix X^T X. It is solved by ADMM, whose steps are whole matrix products. So the number of
launches does not grow with the layer, nothing waits for the host, and any rule can choose the mask.

A Gram matrix is held as its diagonal blocks, [blocks, width, width]. With a width of 1 nothing can
be compensated, and what remains is Wanda.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.rules import Rule

_DAMPING = 0.01  # keeps a rarely active input from taking a huge correction
_PENALTY = 0.5
_ITERATIONS = 40
_CHOOSING_ITERATIONS = 30  # the rest only fit the kept values


def gram_shape(features: int, widest: int) -> tuple[int, int, int]:
    """Equal blocks, none wider than `widest`, that split no group of four."""
    if widest == 1:
        return features, 1, 1
    blocks = -(-features // widest)
    width = 4 * -(-features // (4 * blocks))
    return blocks, width, width


def add_to_gram_(gram: Tensor, inputs: Tensor) -> None:
    """`inputs` is [tokens, features], in fp32."""
    blocks, width, _ = gram.shape
    if width == 1:
        gram += inputs.square().sum(0).view_as(gram)
    else:
        split = _pad(inputs, blocks * width).view(-1, blocks, width).transpose(0, 1)
        gram.baddbmm_(split.mT, split)


def input_norms(gram: Tensor, features: int) -> Tensor:
    """The damped norm of each input feature, scaled to a mean of about 1."""
    norms = _diagonal(gram)[:features].sqrt()
    return ((norms / norms.mean()).square() + _DAMPING).sqrt()


def pruner(gram: Tensor, features: int) -> Callable[[Tensor, Rule, str], Tensor]:
    """A function from rows of a weight, a rule and a back end to those rows pruned, in fp32."""
    blocks, width, _ = gram.shape
    norms = input_norms(gram, features)

    def by_score(weight: Tensor, rule: Rule, backend: str) -> Tensor:
        mask = ops.select_mask((weight * norms).float().square(), rule, backend)
        return ops.apply_mask(weight.float(), mask, backend)

    if width == 1:
        return by_score

    # With every input scaled to norm 1, a weight's magnitude is its score, and one penalty suits
    # every layer.
    mean_norm = _diagonal(gram)[:features].sqrt().mean()
    scale = _pad(1 / (norms * mean_norm), blocks * width).view(blocks, width)
    system = gram * scale.unsqueeze(1) * scale.unsqueeze(2)
    system.diagonal(dim1=1, dim2=2).fill_(1 + _PENALTY)
    pull = torch.linalg.inv_ex(system).inverse.mul_(_PENALTY)

    def with_compensation(weight: Tensor, rule: Rule, backend: str) -> Tensor:
        dense = _pad((weight * norms).float(), blocks * width).contiguous()
        sparse, dual = dense, torch.zeros_like(dense)
        for iteration in range(1, _ITERATIONS + 1):
            offset = (sparse - dual).sub_(dense).view(-1, blocks, width).transpose(0, 1)
            target = dual.add_(dense)
            target.view(-1, blocks, width).add_((offset @ pull).transpose(0, 1))
            if iteration <= _CHOOSING_ITERATIONS:
                mask = ops.select_mask(target.square(), rule, backend)
            # The losers fade out, so that the choice can follow the compensation.
            fade = max(1 - iteration / _CHOOSING_ITERATIONS, 0.0)
            sparse = ops.apply_mask(target, mask, backend, (1.0, fade))
            dual = target.sub_(sparse)
        return sparse[:, :features] / norms

    return with_compensation


def _diagonal(gram: Tensor) -> Tensor:
    return gram.diagonal(dim1=1, dim2=2).flatten()


def _pad(rows: Tensor, length: int) -> Tensor:
    return rows if rows.shape[-1] == length else F.pad(rows, (0, length - rows.shape[-1]))
