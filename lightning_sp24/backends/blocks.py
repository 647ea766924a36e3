"""The kernels' storage (`csrc/format.cuh`) in plain torch, for devices without them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks

_BLOCK = 64
_METADATA_BYTES = 512

# Axes: block row, 16 rows, 8 rows, row, block column, core, group, entry.
_VALUE_ORDER = (0, 4, 1, 2, 5, 3, 6, 7)
_METADATA_ORDER = (0, 4, 1, 3, 5, 2, 6, 7)


def pack(matrix: Tensor) -> Tensor:
    """The storage of a matrix that is 2:4 along its rows. It pads no FP8 rows to two blocks."""
    rows, cols = matrix.shape
    if matrix.itemsize == 1:  # as bytes, which torch can gather, and without negative zeros
        matrix = matrix.view(torch.uint8).masked_fill(matrix.view(torch.uint8) == 0x80, 0)
    padded = F.pad(matrix, (0, -cols % (2 * _BLOCK // matrix.itemsize), 0, -rows % _BLOCK))
    height, width = (size // _BLOCK for size in padded.shape)
    groups = padded.reshape(height, 4, 2, 8, width, 2 * matrix.itemsize, -1, 4)
    values, positions = masks.two_of_four(groups)
    values = values.permute(_VALUE_ORDER).reshape(height, width, -1)
    pairs = positions.permute(_METADATA_ORDER).reshape(height, width, -1, 4)
    metadata = (pairs << _shifts(matrix.device)).sum(-1, dtype=torch.uint8)
    return torch.cat((values.view(torch.uint8), metadata), -1)


def unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    height, width, _ = storage.shape
    shape = height, 4, 2, 8, width, 2 * dtype.itemsize, 8 // dtype.itemsize, 2
    bits = storage[..., :-_METADATA_BYTES].view(dtype if dtype.itemsize == 2 else torch.uint8)
    values = _arrange(bits, shape, _VALUE_ORDER)
    pairs = storage[..., -_METADATA_BYTES:, None] >> _shifts(storage.device) & 3
    positions = _arrange(pairs, shape, _METADATA_ORDER)
    groups = values.new_zeros((*shape[:-1], 4)).scatter_(-1, positions.long(), values)
    return groups.view(height * _BLOCK, width * _BLOCK)[:rows, :cols].contiguous().view(dtype)


def _shifts(device: torch.device) -> Tensor:
    """The bit offsets of the four positions in a byte of metadata."""
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=device)


def _arrange(stored: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """Undoes `permute(order)` and the flattening of a tensor of that shape."""
    return stored.reshape([shape[axis] for axis in order]).movedim(tuple(range(len(order))), order)
