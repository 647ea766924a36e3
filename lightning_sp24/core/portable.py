"""A layer in plain torch operations, for the tools that cannot carry ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.backends import selection
from lightning_sp24.core.gemms import Gemms
from lightning_sp24.errors import warn
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.internals import pytorch
from lightning_sp24.rules import Rule


def is_needed() -> bool:
    return is_recording() or pytorch.is_under_functorch()


def is_recording() -> bool:
    """Whether `torch.jit.trace` or the ONNX exporter is recording."""
    if torch.compiler.is_exporting():
        return _exports_to_onnx()
    return not torch.compiler.is_compiling() and pytorch.is_jit_tracing()


@torch.compiler.assume_constant_result  # Dynamo itself would answer no
def _exports_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def linear(
    gemms: Gemms, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    """A layer whose forward GEMM prunes by a rule. A recording holds the mask as a constant."""
    matrix = weight.t() if transposed else weight
    if is_recording():
        return F.linear(x, matrix.where(_constant_mask(gemms, weight, transposed), 0), bias)
    warn("Under torch.func, 2:4 layers multiply their masked operand on dense kernels.")
    if gemms.masks_weight:
        return F.linear(x, masked(gemms, matrix), bias)
    return F.linear(masked(gemms, x.reshape(-1, x.shape[-1])).view(x.shape), matrix, bias)


def masked(gemms: Gemms, matrix: Tensor) -> Tensor:
    """The matrix that forward prunes, with the gradient that `gemms` asks for."""
    pruned = matrix - matrix.detach() if gemms.gradient == GradientMode.STE else 0
    return matrix.where(_kept(gemms, matrix), pruned)


def _kept(gemms: Gemms, matrix: Tensor) -> Tensor:
    assert isinstance(gemms.forward.method, Rule)
    return masks.expand(selection.select(matrix.detach(), gemms.forward.method), *matrix.shape)


def _constant_mask(gemms: Gemms, weight: Tensor, transposed: bool) -> Tensor:
    if not (gemms.masks_weight and isinstance(weight, nn.Parameter)) or pytorch.is_fake(weight):
        raise RuntimeError(
            "torch.jit.trace and ONNX export cannot record a layer that chooses its mask at "
            "every call. Call lightning_sp24.restore() on a copy of the model, and export that."
        )
    trace = pytorch.get_jit_trace()
    pytorch.set_jit_trace(None)
    try:
        return _kept(gemms, weight.t() if transposed else weight)
    finally:
        pytorch.set_jit_trace(trace)
