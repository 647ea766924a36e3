"""What a back end provides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_sp24.rules import Rule


class Packed(NamedTuple):
    """A pruned matrix in one back end's own storage.

    `rows` serves products that sum along the matrix's rows, and `columns` is the same for its
    transpose. Either is None if it was not asked for.
    """

    rows: Tensor | None
    columns: Tensor | None
    mask: Tensor


class Backend(Protocol):
    """Back ends trust their arguments: `lightning_sp24.ops` and its callers check them."""

    name: str

    def sparsify(
        self, matrix: Tensor, dtype: torch.dtype, keep: Rule | Tensor, rows: bool, columns: bool
    ) -> Packed:
        """Prune by a rule or under a compact mask, cast to `dtype`, and pack.

        `columns` needs a mask that is 2:4 along columns.
        """

    def empty_storage(self, like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised storage for one orientation, on the device of `like`."""

    def unpack(self, storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """One orientation of a packed matrix as a new, contiguous dense tensor."""

    def matmul(
        self, storage: Tensor, rows: int, dense: Tensor, bias: Tensor | None, sparse_first: bool
    ) -> Tensor:
        """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`.

        The result is contiguous, and the bias is added along its last axis.
        """
