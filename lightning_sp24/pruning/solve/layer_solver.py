"""Pruning a weight to 2:4 so that the loss on the calibration batches changes least.

With H the Gram matrix of a layer's inputs, and G that of its output gradients, the aim is the 2:4
matrix Z with the least trace(G (W - Z) H (W - Z)^T). Without G, that is SparseGPT's objective. It
is solved by ADMM, whose steps are whole GEMMs: the number of launches does not grow with
the layer, no step synchronises with the CPU, and any rule can choose the mask.

A Gram matrix is held as its diagonal blocks, [blocks, width, width]. With a width of 1 nothing can
be compensated, and what remains is Wanda.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.rules import Rule

# Damping keeps a feature that the batches rarely used from taking a huge correction.
INPUT_DAMPING = 0.01
OUTPUT_DAMPING = 0.5
# Under a low penalty the mask keeps changing, and finds better ones. A high one settles it.
_FIRST_PENALTY, _LAST_PENALTY = 0.1, 0.8
_ITERATIONS = 40


def gemm_dtype(device: torch.device) -> torch.dtype:
    """Rounding to bf16 is far below the error of pruning, and puts the work on tensor cores."""
    is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_fast else torch.float32


def gram_shape(features: int, widest: int) -> tuple[int, int, int]:
    """Equal blocks, none wider than `widest`, that split no group of four."""
    if widest == 1:
        return features, 1, 1
    blocks = -(-features // widest)
    width = 4 * -(-features // (4 * blocks))
    return blocks, width, width


def add_to_gram_(gram: Tensor, rows: Tensor) -> None:
    """Adds `rows.T @ rows` to a Gram matrix's blocks. `rows` is [tokens, features], in fp32."""
    blocks, width, _ = gram.shape
    if width == 1:
        gram += rows.square().sum(0).view_as(gram)
    elif blocks == 1:
        padded = F.pad(rows, (0, width - rows.shape[1])).to(gemm_dtype(rows.device))
        add_product_(gram[0], padded, padded)
    else:
        split = F.pad(rows, (0, blocks * width - rows.shape[1])).unflatten(1, (blocks, width))
        gram.baddbmm_(split.permute(1, 2, 0), split.transpose(0, 1))


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, over tokens, for a total in fp32."""
    if (dtype := gemm_dtype(total.device)) == total.dtype:
        total.addmm_(left.T.to(dtype), right.to(dtype))
    else:
        torch.addmm(total, left.to(dtype).T, right.to(dtype), out_dtype=total.dtype, out=total)


class Curvature(NamedTuple):
    """A damped Gram matrix: each feature's norm, and the eigensystem of their correlations.

    Scaled by the norms, a weight's magnitude is its score, and one penalty suits every layer.
    """

    norms: Tensor
    values: Tensor
    vectors: Tensor | None
    """None if the features count as uncorrelated."""

    @classmethod
    def of(cls, gram: Tensor, features: int, damping: float) -> Self | None:
        """The curvature of a Gram matrix, or None if that is zero or not finite."""
        raw = gram.diagonal(dim1=1, dim2=2).sqrt()
        unit = raw.sum() / features
        norms = ((raw / unit).square() + damping).sqrt()
        if not norms.isfinite().all():
            return None
        if gram.shape[1] == 1:
            return cls(norms, torch.ones_like(norms), None)
        correlations = (gram / (unit * norms).unsqueeze(1)).div_((unit * norms).unsqueeze(2))
        correlations.diagonal(dim1=1, dim2=2).fill_(1)
        try:
            values, vectors = torch.linalg.eigh(correlations)
        except torch.linalg.LinAlgError:  # many equal eigenvalues can defeat it in fp32
            values, vectors = map(Tensor.float, torch.linalg.eigh(correlations.double()))
        return cls(norms, values.clamp(min=0), vectors.to(gemm_dtype(gram.device)))

    @classmethod
    def flat(cls, features: int, device: torch.device) -> Self:
        ones = torch.ones(-(-features // 4), 4, dtype=torch.float32, device=device)
        return cls(ones, ones, None)

    def blocks(self, chosen: slice) -> "Curvature":
        vectors = None if self.vectors is None else self.vectors[chosen]
        return Curvature(self.norms[chosen], self.values[chosen], vectors)

    def matrix(self, features: int) -> Tensor:
        """The damped Gram matrix itself, up to a factor."""
        if self.vectors is None:
            return self.norms.flatten()[:features].square().diag()
        scaled = self.norms.unsqueeze(2) * self.vectors
        blocks = (scaled * self.values.unsqueeze(1)) @ scaled.mT
        return torch.block_diag(*blocks)[:features, :features]


def regress(gram: Tensor, cross: Tensor, damping: float) -> Tensor | None:
    """The [out, in] weight of a ridge regression, or None if it fails. It overwrites `gram`."""
    gram.diagonal().add_(damping * gram.diagonal().mean())
    factor, failure = torch.linalg.cholesky_ex(gram)
    if failure:
        return None
    weight = cross.cholesky_solve(factor).T
    return weight if weight.isfinite().all() else None


def prune(
    weight: Tensor, inputs: Curvature, outputs: Curvature, rule: Rule | Tensor, backend: str
) -> Tensor:
    """The 2:4 matrix, in fp32, that best replaces `weight`. `rule` may be the entries to keep."""
    rows, cols = weight.shape
    scale = torch.outer(outputs.norms.flatten(), inputs.norms.flatten())
    padding = 0, scale.shape[1] - cols, 0, scale.shape[0] - rows
    dense = scale * F.pad(weight.float(), padding)
    kept = F.pad(rule.to(dense.device), padding) if isinstance(rule, Tensor) else rule

    def mask(matrix: Tensor) -> Tensor:
        if isinstance(kept, Tensor):
            return matrix * kept
        return ops.apply_mask(matrix, ops.select_mask(matrix.square(), kept, backend), backend)

    return _compensate(dense, inputs, outputs, mask).div_(scale)[:rows, :cols]


def _compensate(
    dense: Tensor, inputs: Curvature, outputs: Curvature, mask: Callable[[Tensor], Tensor]
) -> Tensor:
    right, left = inputs.vectors, outputs.vectors
    if right is None:
        return mask(dense)
    curvature = torch.outer(outputs.values.flatten(), inputs.values.flatten())
    growth = (_LAST_PENALTY / _FIRST_PENALTY) ** (1 / _ITERATIONS)
    sparse, dual, penalty = dense, torch.zeros_like(dense), _FIRST_PENALTY
    for _ in range(_ITERATIONS):
        penalty *= growth
        dual /= growth  # which is held in units of the penalty
        # Move toward the sparse matrix, as far as the curvature in each direction allows.
        offset = (sparse - dual).sub_(dense).to(right.dtype)
        offset = _multiply(None if left is None else left.mT, offset, right)
        offset /= curvature.div(penalty).add_(1)
        target = dual.add_(dense).add_(_multiply(left, offset, right.mT))
        sparse = mask(target)
        dual = target.sub_(sparse)
    return sparse


def _multiply(left: Tensor | None, matrix: Tensor, right: Tensor) -> Tensor:
    """`left @ matrix @ right`, for factors that are held as their diagonal blocks."""
    if left is not None:
        matrix = (left @ matrix.unflatten(0, left.shape[:2])).flatten(0, 1)
    return (matrix.unflatten(1, right.shape[:2]).transpose(0, 1) @ right).transpose(0, 1).flatten(1)
