"""Layers whose weight FSDP gathers for each pass and frees in between."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.nn.linear import SparseLayer


# A model can hold none of these types before its module is imported, and that import is slow.
def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and issubclass(cls, module.FSDPModule)


def is_fsdp1(layer: nn.Module) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and isinstance(layer, module.FullyShardedDataParallel)


def unsharded_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that a module had before it was passed to `fully_shard`."""
    return cls.__bases__[-1] if is_fsdp_class(cls) else cls


def repack_in_backward(layer: SparseLayer) -> None:
    """Stop a layer from saving its packed weight for the backward pass. It needs a held mask.

    Saved copies would add up to a quarter of the whole fp32 model on every rank.
    """
    sparse_class: type = type(layer)
    layer.__class__ = _repacking_class(sparse_class)


class _Repacking(SparseLayer):
    def _sparse_weight(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        output = super()._sparse_weight(x.detach(), weight, dtype)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return output
        state = self.sp24
        backend = backends.for_layer(state.backend, weight, dtype, x.shape[0] * min(weight.shape))
        return _InputGradient.apply(
            output, x, weight.detach(), state.mask, state.rule.transposable, backend
        )


@functools.cache
def _repacking_class(cls: type) -> type[SparseLayer]:
    return type(cls.__name__, (_Repacking, cls), {})


class _InputGradient(torch.autograd.Function):
    """Passes `output` through, and gives `x` its gradient from the weight as gathered again."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        x: Tensor,
        weight: Tensor,
        mask: Tensor,
        transposable: bool,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(weight, mask)
        ctx.transposable, ctx.backend = transposable, backend
        if torch.compiler.is_compiling():
            return output.clone()
        ctx.mark_dirty(output)  # or it would count as a view, which may not be modified in place
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, mask = ctx.saved_tensors
        out_features, in_features = weight.shape
        backend, transposable = ctx.backend, ctx.transposable
        packed = ops.sparsify(
            weight, grad.dtype, mask, backend, rows=not transposable, columns=transposable
        )
        if packed.columns is not None:
            grad_x = ops.matmul(packed.columns, in_features, grad, None, False, backend)
        else:
            assert packed.rows is not None
            grad_x = grad @ ops.unpack(packed.rows, out_features, in_features, grad.dtype, backend)
        return grad, grad_x, None, None, None, None
