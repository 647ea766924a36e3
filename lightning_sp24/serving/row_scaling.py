"""FP8 with a scale for each row of a matrix: an output of a weight, or a token of an input.

Scales are powers of two. So scaling rounds nothing, a rounded weight is exact in its 16-bit dtype,
and rounding it again leaves it as it is.
"""

import torch
from torch import Tensor

from lightning_sp24.backends.base import FP8_FORWARD

# Just under 2 / 448, so that a row's largest magnitude is scaled to above 224 and at most 448.
FACTOR = (2 - 2**-19) / torch.finfo(FP8_FORWARD).max
_EXPONENT_BITS = 0x7F800000


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 values of a [rows, cols] matrix, and the fp32 scales that multiply its rows.

    A row that is not finite gets an infinite scale, which turns all of it into NaN.
    """
    bounds = matrix.abs().amax(1).float().clamp(min=1e-24) * FACTOR
    scales = (bounds.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return (matrix / scales.unsqueeze(1)).to(FP8_FORWARD), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max  # which fp16's largest values are rounded past
    return (values.float() * scales.unsqueeze(1)).clamp(-largest, largest).to(dtype)


def rounded(matrix: Tensor) -> Tensor:
    """The matrix in its own dtype, with FP8's values. Gradients pass as if it were unchanged."""
    values = matrix.detach()
    return dequantize(*quantize(values), matrix.dtype) + (matrix - values)
