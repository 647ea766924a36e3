"""Point-wise operations on the packed values of a Sparse24Tensor."""

from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.tensor.subclass import (
    FP8,
    Sparse24Tensor,
    Unsupported,
    as_dense,
    implements,
    pack_like,
    stored_shape,
)


@implements("relu", "gelu", "silu", "gelu_backward", "silu_backward")
def _activation(func: Any, *operands: Tensor, approximate: str = "none") -> Tensor:
    return _map(func.overloadpacket.__name__, *operands, word=approximate)


@implements("threshold_backward")
def _relu_backward(func: Any, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return _map("relu_backward", grad, x, number=threshold)


@implements("mul.Tensor", "mul.Scalar")
def _mul(func: Any, left: Tensor, right: Any) -> Tensor:
    for tensor, factor in ((left, right), (right, left)):
        if isinstance(factor, int | float):
            return _map("scale", tensor, number=factor)
        if isinstance(tensor, Sparse24Tensor) and isinstance(factor, Tensor) and factor.dim() == 0:
            # Packing the factor would round it to the tensor's dtype, which torch does not.
            scaled = as_dense(tensor) * factor
            is_gradient = tensor.format.is_gradient or _in_backward()
            return pack_like(scaled, tensor, tensor.format.requested, is_gradient)
    if not isinstance(right, Tensor):
        raise Unsupported(f"it cannot be multiplied by a {type(right).__name__}")
    return _map("mul", left, right)


@implements("add.Tensor")
def _add(func: Any, left: Tensor, right: Any, *, alpha: float = 1) -> Tensor:
    if not (isinstance(left, Sparse24Tensor) and isinstance(right, Sparse24Tensor)):
        raise Unsupported("adding a number or a dense tensor would fill the pruned entries")
    return _map("add", left, right, number=alpha)


def _map(function: str, *operands: Tensor, number: float = 0.0, word: str = "") -> Tensor:
    sparse = [operand for operand in operands if isinstance(operand, Sparse24Tensor)]
    pattern = sparse[0]
    if any(operand.dtype == FP8 for operand in operands):
        raise Unsupported("FP8 has no point-wise operations")
    if torch.broadcast_shapes(*(operand.shape for operand in operands)) != pattern.shape:
        raise Unsupported("a 2:4 tensor cannot be broadcast")
    for other in sparse[1:]:
        _check_same_mask(pattern, other)

    dtype = torch.result_type(*operands) if len(operands) == 2 else pattern.dtype
    requested = pattern.format.requested
    if dtype.itemsize != 2 and requested != "reference":
        requested = "auto"
    packed = [_in_layout_of(pattern, operand, dtype, requested) for operand in operands]
    first = packed[0]

    rows, cols = stored_shape(first)
    options = function, dtype, first.format.backend, float(number), word
    storage, *others = [operand.packed_rows for operand in packed]
    by_rows = ops.map_values(storage, others, rows, cols, *options)
    by_columns = None
    if columns := [term.packed_columns for term in packed if term.packed_columns is not None]:
        by_columns = ops.map_values(columns[0], columns[1:], cols, rows, *options)
    is_gradient = any(operand.format.is_gradient for operand in sparse) or _in_backward()
    layout = first.format._replace(is_gradient=is_gradient)
    return Sparse24Tensor(pattern.shape, by_rows, by_columns, pattern.compact_mask, layout)


def _in_backward() -> bool:
    # Checkpointing recomputes the forward pass inside backward, but with gradients enabled.
    return ops.is_in_backward() and not torch.is_grad_enabled()


def _in_layout_of(
    pattern: Sparse24Tensor, operand: Tensor, dtype: torch.dtype, requested: str
) -> Sparse24Tensor:
    """The operand under the pattern's mask, stored the same way."""
    if (
        isinstance(operand, Sparse24Tensor)
        and operand.dtype == dtype
        and _storage_kind(operand) == _storage_kind(pattern)
    ):
        return operand
    dense = as_dense(operand).to(pattern.device, dtype).expand(pattern.shape)
    return pack_like(dense, pattern, requested)


def _storage_kind(tensor: Sparse24Tensor) -> tuple[object, ...]:
    return tensor.format.backend, tensor.format.transposed, tensor.packed_columns is None


def _check_same_mask(left: Sparse24Tensor, right: Sparse24Tensor) -> None:
    """Raise unless the masks are equal. Sharing one, as `sparsify24_like` does, makes this free."""
    reason = "the two masks differ (give one the other's mask with sparsify24_like)"
    if left.shape != right.shape or left.device != right.device:
        raise Unsupported("the two tensors differ in shape or device")
    ours, theirs = left.compact_mask, right.compact_mask
    if left.format.transposed != right.format.transposed:
        theirs = masks.transpose(theirs)
    if ours is theirs or ours.is_meta:  # which has no values to compare
        return
    if ops.is_eager(ours) and not (ours.is_cuda and torch.cuda.is_current_stream_capturing()):
        if not torch.equal(ours, theirs):
            raise Unsupported(reason)
    elif left.format.is_gradient or right.format.is_gradient:
        raise Unsupported(reason)  # a graph cannot look, and dense gradients are always right
    else:
        torch._assert_async((ours == theirs).all(), f"Sparse24Tensor: {reason}")
