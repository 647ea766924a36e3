"""The kernels' 16-bit storage (`csrc/format.cuh`) in plain torch, for devices without them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks

_BLOCK = 64
_VALUE_BYTES = _BLOCK * _BLOCK

# Axes: block row, 16 rows, 8 rows, row, block column, four groups, group, entry.
_VALUE_ORDER = (0, 4, 1, 2, 5, 3, 6, 7)
_METADATA_ORDER = (0, 4, 1, 3, 5, 2, 6, 7)


def pack(matrix: Tensor) -> Tensor:
    """The storage of a matrix that is 2:4 along its rows."""
    rows, cols = matrix.shape
    padded = F.pad(matrix, (0, -cols % _BLOCK, 0, -rows % _BLOCK))
    height, width = (size // _BLOCK for size in padded.shape)
    values, positions = masks.two_of_four(padded.reshape(height, 4, 2, 8, width, 4, 4, 4))
    values = values.permute(_VALUE_ORDER).reshape(height, width, -1)
    pairs = positions.permute(_METADATA_ORDER).reshape(height, width, -1, 4)
    metadata = (pairs << _shifts(matrix.device)).sum(-1, dtype=torch.uint8)
    return torch.cat((values.view(torch.uint8), metadata), -1)


def unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    height, width, _ = storage.shape
    shape = height, 4, 2, 8, width, 4, 4, 2
    values = _arrange(storage[..., :_VALUE_BYTES].view(dtype), shape, _VALUE_ORDER)
    pairs = storage[..., _VALUE_BYTES:, None] >> _shifts(storage.device) & 3
    positions = _arrange(pairs, shape, _METADATA_ORDER)
    groups = values.new_zeros((*shape[:-1], 4)).scatter_(-1, positions.long(), values)
    return groups.view(height * _BLOCK, width * _BLOCK)[:rows, :cols].contiguous()


def _shifts(device: torch.device) -> Tensor:
    """The bit offsets of the four positions in a byte of metadata."""
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=device)


def _arrange(stored: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """Undoes `permute(order)` and the flattening of a tensor of that shape."""
    return stored.reshape([shape[axis] for axis in order]).movedim(tuple(range(len(order))), order)
