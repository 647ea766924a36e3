"""Views and copies of a Sparse24Tensor."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.internals import pytorch
from lightning_sp24.tensor.subclass import (
    FP8,
    Sparse24Tensor,
    Unsupported,
    implements,
    pack_like,
    unpacked,
)

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, FP8)
_DTYPES = (*_KERNEL_DTYPES, torch.float32, torch.float64)


def _view(
    func: Any, args: tuple[Any, ...], shape: Sequence[int], flip: bool = False
) -> Sparse24Tensor:
    tensor: Sparse24Tensor = args[0]
    layout = tensor.format._replace(transposed=tensor.format.transposed != flip)
    parts = tensor.packed_rows, tensor.packed_columns, tensor.compact_mask
    # A view is an inference tensor only if its base is one, whatever the mode.
    differs = torch.is_inference_mode_enabled() != tensor.is_inference()
    with torch.inference_mode(tensor.is_inference()) if differs else contextlib.nullcontext():
        view = Sparse24Tensor(shape, *parts, layout)
    return pytorch.with_aliasing(func, args, {}, view)


@implements("alias", "detach")
def _alias(func: Any, tensor: Sparse24Tensor) -> Tensor:
    return _view(func, (tensor,), tensor.shape)


@implements("t", "transpose.int", "permute")
def _transpose(func: Any, tensor: Sparse24Tensor, *axes: Any) -> Tensor:
    # A meta tensor checks the axes with torch's own messages, and shows whether they were swapped.
    flip = func(torch.empty((2,) * tensor.dim(), device="meta"), *axes).is_contiguous() is False
    if flip and tensor.dim() != 2:
        raise Unsupported("only a matrix can be transposed")
    return _view(func, (tensor, *axes), tensor.shape[::-1] if flip else tensor.shape, flip)


@implements("view", "_unsafe_view")
def _reshape(func: Any, tensor: Sparse24Tensor, size: list[int]) -> Tensor:
    known = math.prod(n for n in size if not (isinstance(n, int) and n == -1))
    shape = [tensor.numel() // max(known, 1) if isinstance(n, int) and n == -1 else n for n in size]
    if tensor.format.transposed:
        keeps_matrix = shape == list(tensor.shape)
    else:
        keeps_matrix = len(shape) > 1 and shape[-1] == tensor.shape[-1]
    if not keeps_matrix or math.prod(shape) != tensor.numel():
        raise Unsupported(
            f"a view of {tuple(tensor.shape)} as {tuple(size)} would break its groups"
        )
    return _view(func, (tensor, size), shape)


@implements("clone", "_to_copy")
def _copy(
    func: Any,
    tensor: Sparse24Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    dtype, device = dtype or tensor.dtype, device or tensor.device
    if dtype not in _DTYPES or layout not in (None, torch.strided):
        raise Unsupported(f"it cannot hold {dtype} in the {layout or torch.strided} layout")
    if pin_memory or memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        raise Unsupported("packed storage can be neither pinned nor channels-last")
    if memory_format == torch.contiguous_format and tensor.format.transposed:
        return _stored_as_it_appears(_copy(func, tensor, dtype=dtype, device=device))

    if (dtype, device) == (tensor.dtype, tensor.device):
        columns = None if tensor.packed_columns is None else tensor.packed_columns.clone()
        # The mask is never written, and sharing it proves cheaply that two masks are the same.
        parts = tensor.packed_rows.clone(), columns, tensor.compact_mask
        return Sparse24Tensor(tensor.shape, *parts, tensor.format)

    # Always blocking on the way to the CPU, where the values are packed again at once.
    dense = unpacked(tensor).to(device, dtype, non_blocking=non_blocking and device.type != "cpu")
    requested = tensor.format.requested
    if dtype not in _KERNEL_DTYPES or backends.for_masks(requested, device, torch.half) != "native":
        requested = "reference" if requested == "reference" else "auto"
    return pack_like(dense, tensor, requested)


def _stored_as_it_appears(tensor: Any) -> Tensor:
    """A transposed tensor with contiguous strides: the two orientations change places."""
    if tensor.packed_columns is None:
        raise Unsupported("the transpose of a row-wise mask cannot be made contiguous")
    parts = tensor.packed_columns, tensor.packed_rows, masks.transpose(tensor.compact_mask)
    return Sparse24Tensor(tensor.shape, *parts, tensor.format._replace(transposed=False))


@implements("ones_like", "zeros_like", "empty_like")
@implements("randn_like", "new_empty_strided", "new_zeros")
def _ordinary_tensor_like(func: Any, tensor: Sparse24Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A dense tensor of the same shape, which autograd asks for to make gradients."""
    template = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return func(template, *args, **kwargs)
