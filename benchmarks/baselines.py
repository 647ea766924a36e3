"""The published one-shot methods for 2:4, written from their papers' algorithms.

Magnitude; Wanda (Sun et al. 2023); SparseGPT (Frantar and Alistarh 2023), with its damping of 1%
and lazy updates of 128 columns. Each block calibrates on the outputs of the pruned ones before it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import blocks
from lightning_sp24.conversion.structure import is_linear
from lightning_sp24.pruning.isolation import Scratch
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.replay import Replay
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.weights.store import oriented

Method = Callable[[Tensor, Tensor], Tensor]
"""Takes an [out, in] weight and the Gram matrix of its inputs."""

_DAMPING = 0.01
_LAZY_COLUMNS = 128


def top_two(scores: Tensor) -> Tensor:
    groups = scores.unflatten(1, (-1, 4))
    kept = torch.zeros_like(groups, dtype=torch.bool)
    return kept.scatter_(2, groups.topk(2).indices, True).flatten(1)


def magnitude(weight: Tensor, gram: Tensor) -> Tensor:
    return weight * top_two(weight.abs())


def wanda(weight: Tensor, gram: Tensor) -> Tensor:
    return weight * top_two(weight.abs() * gram.diagonal().sqrt())


def sparsegpt(weight: Tensor, gram: Tensor) -> Tensor:
    weight, gram = weight.clone(), gram.double()
    gram = gram + torch.diag(_DAMPING * gram.diagonal().mean().expand(len(gram)))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    factor = torch.linalg.cholesky(inverse, upper=True).to(weight.dtype)
    pivots = factor.diagonal()
    for start in range(0, len(gram), _LAZY_COLUMNS):
        end, errors = min(start + _LAZY_COLUMNS, len(gram)), []
        for column in range(start, end):
            if column % 4 == 0:
                group = slice(column, column + 4)
                kept = top_two((weight[:, group] / pivots[group]).abs())
            errors.append(weight[:, column] * ~kept[:, column % 4] / pivots[column])
            weight[:, column + 1 : end] -= errors[-1].outer(factor[column, column + 1 : end])
            weight[:, column] *= kept[:, column % 4]
        weight[:, end:] -= torch.stack(errors, 1) @ factor[start:end, end:]
    return weight


METHODS: dict[str, Method] = {"magnitude": magnitude, "Wanda": wanda, "SparseGPT": sparsegpt}


@torch.no_grad()
def prune_with(method: Method, model: nn.Module, batches: Sequence[Tensor]) -> None:
    """Every linear layer of the model's blocks."""
    grams: dict[Any, Tensor] = {}

    def collect(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = args[0].flatten(0, -2).float()
        grams[layer] = rows.T @ rows + grams.get(layer, 0)

    read = batches[:1] if method is magnitude else batches
    with Scratch(model):
        replay = Replay(Runner(model, None), [Batch((ids,), {}) for ids in read])
        for block in blocks(model):
            with contextlib.ExitStack() as hooks:
                for layer in filter(is_linear, block.modules()):
                    hooks.enter_context(layer.register_forward_pre_hook(collect))
                for index in range(len(read)):
                    replay.visit(block, index)
            while grams:
                layer, gram = grams.popitem()
                matrix = oriented(layer, layer.weight)
                matrix.copy_(method(matrix.float(), gram))
            replay.advance(block)
