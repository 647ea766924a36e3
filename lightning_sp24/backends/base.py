"""The records that the backends take and give."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24.activations import Activation

FP8_LINE = 16
"""Dense FP8 operands have their lines zero-padded to a multiple of this."""

# Forward values need the precision of e4m3, and gradients the range of e5m2.
FP8_FORWARD = torch.float8_e4m3fn
FP8_BACKWARD = torch.float8_e5m2
HEADROOM = 2  # an entry of the estimate can be twice the largest magnitude


class Packed(NamedTuple):
    """A pruned matrix in one backend's own storage.

    `rows` serves GEMMs that sum along the matrix's rows, and `columns` is the same for its
    transpose. Either is None if it was not asked for.
    """

    rows: Tensor | None
    columns: Tensor | None
    mask: Tensor


class Operand(NamedTuple):
    """A matrix whose rows run along the summed axis: dense or packed, 16-bit or FP8."""

    data: Tensor
    scale: Tensor | None = None
    packed_rows: int | None = None
    packed_dtype: torch.dtype | None = None


class Scaled(NamedTuple):
    """What a sparse GEMM needs besides, if its operands are FP8."""

    sparse_dtype: torch.dtype
    scales: tuple[Tensor, Tensor]
    """Both multiply the result, before the bias is added."""
    fast_accum: bool = True
    is_wgrad: bool = False
    """Whether all terms of a sum may agree in sign, which calls for more care in adding them."""


class Forms(NamedTuple):
    """Which forms of a matrix a kernel should write. `Prepared` describes them."""

    cast: bool = False
    cast_t: bool = False
    top: bool = False
    estimate: bool = False
    column_sums: bool = False
    plain: bool = False


class Prepared(NamedTuple):
    """A matrix in the forms that were asked for."""

    cast: Tensor | None = None
    """The matrix in FP8, with padded lines."""
    cast_t: Tensor | None = None
    """Its transpose, likewise."""
    top: Tensor | None = None
    """The two largest magnitudes of each four in a row, packed."""
    estimate: Tensor | None = None
    """The packed, unbiased 2:4 estimate of its transpose."""
    column_sums: Tensor | None = None
    """In fp32 at least."""
    plain: Tensor | None = None
    """The matrix itself. Only a kernel that computes the matrix writes this, and the scale."""
    scale: Tensor | None = None


class WithAmax(NamedTuple):
    """A contiguous matrix, whose rows are a multiple of eight long."""

    values: Tensor
    amax: Tensor | None
    """Its largest magnitude, if and only if what is made of it is to be FP8."""


class Pruning(IntEnum):
    """What forward does to an MLP's hidden values. The values are those of `Sp24Pruning`."""

    NONE = 0
    TOP = 1
    TOP_WITH_GRADIENTS = 2
    """No gradient flows back through a pruned value."""


class Activating(NamedTuple):
    """What happens between an MLP's layers."""

    activation: Activation
    is_fp8: bool = False
    is_joined: bool = False
    """Whether the factor is the right half of the source, which then has the one gradient."""
    pruning: Pruning = Pruning.NONE


class Norm(NamedTuple):
    """What a norm computes, apart from its weight and its bias."""

    dtype: torch.dtype
    """That of its result."""
    eps: float
    centers: bool
    """Whether it subtracts the mean, as LayerNorm does and RMSNorm does not."""
    adds_one: bool
    """Whether it multiplies by one plus its weight."""


class LowRank(NamedTuple):
    """What an adapter adds to a weight: `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: Tensor


class Term(NamedTuple):
    """A cross-entropy or a divergence of some logits. The tensors have a row for each token."""

    targets: Tensor
    """The labels, or the teacher's logits."""
    log_sums: Tensor
    """The logarithm of each softmax's denominator. With a teacher, the student's and its own."""
    weights: Tensor
    """The factor on each softmax minus its target, in fp32. Where it is zero, nothing is read."""
    temperature: float = 1.0


class Loss(NamedTuple):
    """What the gradient of a head's output depends on. It has one term, or the sum of both."""

    logits: Tensor
    cross_entropy: Term | None
    divergence: Term | None
    slope: float = 1.0
    curvature: float = 0.0
    """A logit's derivative by the head's output is `slope - curvature * logit ** 2`."""


def headroom_for(dtype: torch.dtype, estimates: bool) -> int:
    """Gradients always get it, so that their scale does not depend on the GEMMs."""
    return HEADROOM if estimates or dtype == FP8_BACKWARD else 1


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
