"""A layer in plain torch operations, for the tools that cannot carry ours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import masks
from lightning_sp24.backends import selection
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.errors import warn
from lightning_sp24.gradient_mode import GradientMode


def is_needed() -> bool:
    return is_recording() or torch._C._are_functorch_transforms_active()


def is_recording() -> bool:
    """Whether `torch.jit.trace` or the ONNX exporter is."""
    if torch.compiler.is_exporting():
        return _exports_to_onnx()
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


@torch.compiler.assume_constant_result  # Dynamo itself would answer no
def _exports_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def linear(
    config: LayerConfig, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor | None
) -> Tensor:
    """`kept` is the mask as a boolean matrix, unless the call is to choose one."""
    matrix = weight.t() if config.transposed else weight
    if config.target == "weight":
        return F.linear(x, _masked(config, matrix, kept), bias)
    return F.linear(_masked(config, x.reshape(-1, x.shape[-1]), kept).view(x.shape), matrix, bias)


def _masked(config: LayerConfig, matrix: Tensor, kept: Tensor | None) -> Tensor:
    if kept is None:
        warn("Under torch.func, 2:4 layers multiply their masked operand on dense kernels.")
        kept = masks.expand(selection.select(matrix.detach(), config.rule), *matrix.shape)
    is_straight_through = config.gradient is GradientMode.STE and not is_recording()
    return matrix.where(kept, matrix - matrix.detach() if is_straight_through else 0)
