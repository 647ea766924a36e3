"""Batched GEMMs. torch would broadcast the matrix over the batch, which a packed one cannot be,
so these fold the batch into one GEMM instead. They run above autograd.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if input.dim() > 2 and other.dim() == 2:
        return torch.mm(input.flatten(0, -2), other).view(*input.shape[:-1], other.shape[1])
    if input.dim() == 2 and other.dim() > 2:
        return _matmul(other.mT, input.t()).mT.contiguous()
    return torch.matmul(input, other)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() > 2 and weight.dim() == 2:
        if bias is not None and bias.dim() > 1:
            result = _linear(input, weight)
            return result + bias.to(result.dtype).expand_as(result)
        return F.linear(input.flatten(0, -2), weight, bias).view(*input.shape[:-1], weight.shape[0])
    return F.linear(input, weight, bias)


FOLDED: dict[object, Callable[..., Tensor]] = {
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    F.linear: _linear,
}
