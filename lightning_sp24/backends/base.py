"""What a backend provides."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_sp24.activations import Activation
from lightning_sp24.rules import Rule

FP8_LINE = 16
"""Dense FP8 operands have their lines zero-padded to a multiple of this."""

# Forward values need the precision of e4m3, and gradients the range of e5m2.
FP8_FORWARD = torch.float8_e4m3fn
FP8_BACKWARD = torch.float8_e5m2
GRADIENT_HEADROOM = 2  # an entry of the estimate is the sum of two magnitudes


class Packed(NamedTuple):
    """A pruned matrix in one backend's own storage.

    `rows` serves GEMMs that sum along the matrix's rows, and `columns` is the same for its
    transpose. Either is None if it was not asked for. FP8 values are to be multiplied by `scale`.
    """

    rows: Tensor | None
    columns: Tensor | None
    mask: Tensor
    scale: Tensor | None = None


class Operand(NamedTuple):
    """A matrix whose rows run along the summed axis: dense or packed, 16-bit or FP8."""

    data: Tensor
    scale: Tensor | None = None
    packed_rows: int | None = None
    packed_dtype: torch.dtype | None = None


class Forms(NamedTuple):
    """Which forms of a matrix `prepare` should write."""

    cast: bool = False
    cast_t: bool = False
    estimate: bool = False
    column_sums: bool = False


class Prepared(NamedTuple):
    cast: Tensor | None
    """The matrix in FP8, with padded lines."""
    cast_t: Tensor | None
    """Its transpose, likewise."""
    estimate: Tensor | None
    """The packed, unbiased 1:2 estimate of its transpose."""
    column_sums: Tensor | None
    """In fp32 at least."""


class WithAmax(NamedTuple):
    """A GEMM's contiguous result, whose rows are a multiple of eight long."""

    values: Tensor
    amax: Tensor | None
    """Its largest magnitude, if and only if what is made of it is to be FP8."""


class Result(NamedTuple):
    """What an MLP's activation gives, in the forms that were asked for."""

    plain: Tensor | None
    prepared: Prepared
    scale: Tensor | None


class Wanted(NamedTuple):
    plain: bool = False
    forms: Forms = Forms()


class Backend(Protocol):
    """Backends trust their arguments: `lightning_sp24.ops` and its callers check them."""

    name: str

    def sparsify(
        self,
        matrix: Tensor,
        dtype: torch.dtype,
        keep: Rule | Tensor,
        rows: bool,
        columns: bool,
        scale: Tensor | None = None,
    ) -> Packed:
        """Prune by a rule or under a compact mask, cast to `dtype`, and pack.

        `columns` needs a mask that is 2:4 along columns. FP8 values are divided by `scale`.
        """

    def prepare(
        self, matrix: Tensor, dtype: torch.dtype, scale: Tensor | None, forms: Forms
    ) -> Prepared:
        """The forms in which an activation or a gradient enters the GEMMs."""

    def column_sums(self, matrix: Tensor) -> Tensor:
        """In fp32 at least."""

    def fp8_scale(self, matrix: Tensor, dtype: torch.dtype, headroom: int = 1) -> Tensor:
        """The power of two that makes a matrix fit an FP8 dtype. Infinite if it is not finite."""

    def amax(self, matrix: Tensor) -> Tensor:
        """The largest magnitude, in fp32. NaN if there is one."""

    def apply_mask(
        self, source: Tensor, mask: Tensor, kept: float, pruned: float, out: Tensor
    ) -> None:
        """`out = source * (kept if M else pruned)`, where `out` may be `source`."""

    def dequantize(self, matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """An FP8 matrix times its scale."""

    def activate(
        self,
        activation: Activation,
        source: WithAmax,
        factor: WithAmax | None,
        hidden: Wanted,
        grad: WithAmax | None = None,
        gradients: Wanted | None = None,
        joined: bool = False,
    ) -> list[Result]:
        """`activation(source) * factor`, then, with its `grad`, the gradients of `source` and of
        `factor`. It may overwrite `grad`. The hidden values are plain, or else cast.

        If they are `joined`, the factor is the right half of `source`, and there is one gradient.
        """

    def add(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        """Their sum, in `dtype`."""

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised storage for one orientation, on the device of `like`."""

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """One orientation of a packed matrix as a new, contiguous dense tensor."""

    def map_values(
        self,
        function: Callable[..., Tensor],
        storages: Sequence[Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> Tensor:
        """Apply a point-wise function that keeps zero at zero to storages with one mask."""

    def matmul(
        self,
        storage: Tensor,
        rows: int,
        dense: Tensor,
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`.

        The result is contiguous, in the operands' dtype or in fp32. The bias is added along its
        last axis.
        """

    def scaled_matmul(
        self,
        storage: Tensor,
        sparse_dtype: torch.dtype,
        rows: int,
        dense: Tensor,
        scales: tuple[Tensor, Tensor],
        bias: Tensor | None,
        sparse_first: bool,
        out_dtype: torch.dtype,
        fast_accum: bool,
        amax: Tensor | None = None,
    ) -> Tensor:
        """`matmul` for FP8 operands. Both scales multiply the result, before the bias.

        The largest magnitude of a 16-bit result is written to `largest`.
        """

    def dense_matmul(
        self,
        left: Tensor,
        right: Tensor,
        scales: tuple[Tensor, Tensor] | None,
        bias: Tensor | None,
        out_dtype: torch.dtype,
    ) -> Tensor:
        """`left @ right.T + bias`, with `scales` for FP8."""
