"""A linear layer is three GEMMs. With T tokens, I input features and O output features:

    forward   y  = x W^T + b     [T, I] by [O, I], summed over I, gives [T, O]
    dgrad     dx = g W           [T, O] by [I, O], summed over O, gives [T, I]
    wgrad     dW = g^T x         [O, T] by [I, T], summed over T, gives [O, I]

Here g is the gradient of y. Each GEMM sums along the rows of both operands, and runs on sparse
tensor cores if one of them keeps only two of every four entries along that axis. `Gemms` says which
one does, if any, and `operands.py` casts and packs it.

With `ends`, the weight is a stack of experts and the tokens are sorted by expert. Each expert then
has the same three GEMMs on its own tokens, and `ends` says where those stop.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24.backends import BACKENDS
from lightning_sp24.backends.base import FP8_BACKWARD, FP8_FORWARD, LowRank, Operand, Scaled
from lightning_sp24.backends.grouped import GROUPED
from lightning_sp24.core.gemms import DENSE, Gemm, Gemms, Role
from lightning_sp24.core.operands import (
    Cast,
    Format,
    Formats,
    Operands,
    Saved,
    columns_of,
    required,
    rows_of,
)


class Layer(NamedTuple):
    """All that one call of a layer depends on, apart from the values of its tensors."""

    gemms: Gemms
    backend: str
    dtype: torch.dtype
    out_features: int
    in_features: int
    experts: int
    """0 unless the weight is a stack, whose features are those of one expert."""
    transposed: bool
    """Whether the weight is stored as [in, out]."""
    repacks: bool
    """Whether backward packs the weight again."""
    keeps_weight: bool
    """Whether the packed weight is handed out, for the call that recomputes this one."""
    counts_as_sparse: bool
    """Whether a sparse GEMM was asked for, even if dense kernels are faster at this size."""
    input_grad: torch.dtype | None
    """The dtype of each gradient, or None if it is not needed."""
    weight_grad: torch.dtype | None
    bias_grad: torch.dtype | None
    is_frozen: bool = False
    """Whether the weight is frozen in `dtype`. To save memory, no cast of it is then held."""

    @property
    def is_ours(self) -> bool:
        """Whether the call is more than torch's own layer would run."""
        return self.counts_as_sparse or self.gemms != DENSE

    @property
    def weight_shape(self) -> tuple[int, int]:
        """Outputs and inputs of the whole weight, in which experts lie side by side or stacked."""
        if self.transposed:
            return self.out_features, max(self.experts, 1) * self.in_features
        return max(self.experts, 1) * self.out_features, self.in_features

    @property
    def input(self) -> Formats:
        """x enters forward, and its transpose enters wgrad."""
        rows, columns = self._format("input", self.gemms.forward), None
        if self.weight_grad is not None:
            columns = self._format("input", self.gemms.wgrad)
        return Formats(self.backend, self.dtype, rows, columns)

    @property
    def weight(self) -> Formats:
        """W enters forward, and its transpose enters dgrad."""
        rows, columns = self._format("weight", self.gemms.forward), None
        if self.input_grad is not None or self.keeps_weight:
            columns = self._format("weight", self.gemms.dgrad)
        return Formats(
            self.backend, self.dtype, rows, columns, False, self.transposed, self.repacks
        )

    @property
    def gradient(self) -> Formats:
        """g enters dgrad, and its transpose enters wgrad. Its column sums are the bias gradient."""
        rows = None if self.input_grad is None else self._format("gradient", self.gemms.dgrad)
        columns = None if self.weight_grad is None else self._format("gradient", self.gemms.wgrad)
        return Formats(self.backend, self.dtype, rows, columns, self.bias_grad is not None)

    def _format(self, role: Role, gemm: Gemm) -> Format:
        fp8 = FP8_BACKWARD if role == "gradient" else FP8_FORWARD
        return Format(fp8 if gemm.fp8 else self.dtype, gemm.method if gemm.sparse == role else None)


def weight_grad_dtype(stored: torch.dtype, compute: torch.dtype) -> torch.dtype:
    """wgrad writes fp32 at no extra cost, so that autograd need not cast."""
    return torch.float32 if stored == torch.float32 else compute


def forward(
    layer: Layer, x: Operand, weight: Cast, bias: Tensor | None, ends: Tensor | None = None
) -> Tensor:
    """y = x W^T + b, as [T, O], from x as [T, I]."""
    right = rows_of(layer.weight, weight, layer.weight_shape[0])  # [O, I]
    if ends is None:
        return _matmul(layer, x, right, layer.dtype, bias)
    shape = layer.out_features, layer.in_features
    return GROUPED[layer.backend].by_stack(x, right, ends, shape, layer.dtype)


def dgrad(
    layer: Layer,
    grad: Operands,
    weight: Saved,
    input_mask: Tensor | None = None,
    ends: Tensor | None = None,
    update: LowRank | None = None,
) -> Tensor:
    """dx = g (W + update), as [T, I], and zero outside any `input_mask`."""
    left = required(grad.rows)  # [T, O]
    right = columns_of(layer.weight, weight, layer.weight_shape, update)  # [I, O]
    if ends is not None:
        shape = layer.in_features, layer.out_features
        return GROUPED[layer.backend].by_stack(left, right, ends, shape, layer.dtype)
    result = _matmul(layer, left, right, layer.dtype)
    if input_mask is not None:
        _zero_pruned_(layer, result, input_mask)
    return result


def wgrad(
    layer: Layer, grad: Operands, x: Operand, weight_mask: Tensor | None, ends: Tensor | None = None
) -> Tensor:
    """dW = g^T x, from x as [I, T]. It has the weight's layout, so autograd need not copy it."""
    dtype = required(layer.weight_grad)
    left = required(grad.columns)  # [O, T]
    if ends is not None:
        result = GROUPED[layer.backend].sums(left, x, ends, layer.transposed, dtype)
    elif layer.transposed:
        result = _matmul(layer, x, left, dtype, is_wgrad=True)
    else:
        result = _matmul(layer, left, x, dtype, is_wgrad=True)
    if layer.gemms.masks_gradient_of("weight"):
        _zero_pruned_(layer, layer.weight.matrix(result), required(weight_mask))
    return result.unflatten(0, (layer.experts, -1)) if layer.experts else result


def _matmul(
    layer: Layer,
    left: Operand,
    right: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    is_wgrad: bool = False,
) -> Tensor:
    """`left @ right.T + bias`, where either operand may be the packed one."""
    backend, sparse_first = BACKENDS[layer.backend], left.packed_rows is not None
    sparse, dense = (left, right) if sparse_first else (right, left)
    scales = None if sparse.scale is None else (sparse.scale, required(dense.scale))
    if (rows := sparse.packed_rows) is None:
        return backend.dense_matmul(left.data, right.data, scales and scales[::-1], bias, dtype)
    fp8 = scales and Scaled(required(sparse.packed_dtype), scales, is_wgrad=is_wgrad)
    return backend.matmul(sparse.data, rows, dense.data, bias, sparse_first, dtype, fp8)


def _zero_pruned_(layer: Layer, gradient: Tensor, mask: Tensor) -> None:
    BACKENDS[layer.backend].apply_mask(gradient, mask, 1.0, 0.0, gradient)
