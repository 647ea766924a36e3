"""FP8 with a scale for each row of a matrix: an output of a weight, or a token of an input.

A row that is not finite gets a scale that is not either, which turns all of it into NaN.
"""

import torch
from torch import Tensor

from lightning_sp24.backends.base import FP8_FORWARD

_LARGEST = torch.finfo(FP8_FORWARD).max
_EXPONENT_BITS = 0x7F800000


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 values of a [rows, cols] weight, and the fp32 scales that multiply its rows.

    Those are powers of two, which take a row's largest magnitude to above 224 and at most to 448.
    So a rounded weight is exact in its 16-bit dtype, and rounding it again leaves it as it is.
    """
    bounds = _amax(weight) * ((2 - 2**-19) / _LARGEST)
    scales = (bounds.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return (weight / scales.unsqueeze(1)).to(FP8_FORWARD), scales


def quantize_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The same with each row's largest magnitude at 448, which keeps an outlier exact."""
    scales = _amax(tokens) * (1 / _LARGEST)
    return (tokens * scales.reciprocal().unsqueeze(1)).to(FP8_FORWARD), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max  # which fp16's largest values are rounded past
    return (values.float() * scales.unsqueeze(1)).clamp(-largest, largest).to(dtype)


def rounded(tokens: Tensor) -> Tensor:
    """The tokens in their own dtype, with FP8's values. Gradients pass as if nothing changed."""
    values = tokens.detach()
    return dequantize(*quantize_tokens(values), tokens.dtype) + (tokens - values)


def _amax(matrix: Tensor) -> Tensor:
    return matrix.abs().amax(1).float().clamp(min=1e-24)
