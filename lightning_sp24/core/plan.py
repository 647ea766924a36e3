"""Checking a call of a layer, and deciding what it runs. An eager call does this once."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import backends
from lightning_sp24.backends.base import FP8_LINE
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.ops.gemm import autocast_on, under_autocast

# A tensor's shape, dtype and device, and whether it requires a gradient.
Facts = tuple[torch.Size, torch.dtype, torch.device, bool]


class Plan(NamedTuple):
    """Of the input and the weight, one is the sparse operand and the other the dense one."""

    backend: str
    dtype: torch.dtype
    out_features: int
    in_features: int
    transposed: bool
    sparse_input: bool
    rule: int
    fp8: bool
    estimates: bool
    transposable: bool
    """Whether backward multiplies by the packed transpose. Otherwise it unpacks."""
    repacks: bool
    masks_gradient: bool
    input_grad: torch.dtype | None
    """The dtype of each gradient, or None if it is not needed."""
    weight_grad: torch.dtype | None
    bias_grad: torch.dtype | None
    gives_rows: bool
    """Which parts of the packed operand outlive the forward pass."""
    gives_columns: bool
    gives_mask: bool
    replays: bool
    """Whether each pass is made of our own launches alone, and so can be one C call."""
    prunes: bool = True
    """Otherwise forward only casts the weight, and `gives_columns` its transpose in FP8."""
    shares_input: bool = False
    """Whether the cast input is worth handing on to a sibling."""
    sparse_backward: bool = False
    """Whether the call counts as a sparse one although it does not prune."""
    prunes_in_dgrad: bool = False
    """Whether dgrad alone multiplies by a pruned weight."""
    experts: int = 1
    """Of a stack. The features are those of one expert."""

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The whole weight's outputs and inputs."""
        if self.transposed:
            return self.out_features, self.experts * self.in_features
        return self.experts * self.out_features, self.in_features


def plan_for(
    config: LayerConfig,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_eager: bool,
    caches: bool = False,
    training: bool = False,
) -> Plan:
    """With `caches`, later calls will reuse the packed weight."""
    device = weight.device
    return (_cached if is_eager else make_plan)(
        config,
        (x.shape, x.dtype, x.device, x.requires_grad),
        (weight.shape, weight.dtype, device, weight.requires_grad),
        None if bias is None else (bias.shape, bias.dtype, bias.device, bias.requires_grad),
        autocast_on(device),
        torch.is_grad_enabled(),
        caches,
        training,
    )


def make_plan(
    config: LayerConfig,
    x: Facts,
    weight: Facts,
    bias: Facts | None,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    caches: bool,
    training: bool,
) -> Plan:
    """It sees only its arguments, so a cached plan cannot meet a call that it does not fit."""
    x_shape, x_dtype, _, x_learns = x
    weight_shape, weight_dtype, device, weight_learns = weight
    *experts, out_features, in_features = weight_shape
    if config.transposed:
        out_features, in_features = in_features, out_features
    dtype = under_autocast(weight_dtype, autocast)
    _check(x, weight, bias, out_features, in_features, autocast)

    sparse_input, tokens = config.target == "activation", math.prod(x_shape[:-1])
    source = x_dtype if sparse_input else weight_dtype
    backend = backends.for_gemms(config.backend, device, source, dtype, config.fp8)
    narrower = out_features if sparse_input else min(out_features, in_features)
    if experts:
        sides = int(out_features), int(in_features)
        backend = backends.for_experts(backend, device, sides, dtype.itemsize)
    else:
        backend = backends.for_layer(backend, config.backend, tokens * narrower)
    # Dense kernels would gain nothing from an estimate, from rounding to FP8 or from a transpose.
    is_sparse, prunes = backend != "dense", config.enabled
    is_whole_lines = not (in_features % FP8_LINE or out_features % FP8_LINE)
    fp8 = is_sparse and config.fp8 and (prunes or is_whole_lines)
    backward = "" if prunes else config.sparse_backward
    estimates = is_sparse and (config.weight_grad == "mvue" if prunes else "wgrad" in backward)
    prunes_in_dgrad = is_sparse and "dgrad" in backward
    transposable = is_sparse and (config.rule.transposable if prunes else fp8)
    needs_no_cast = not (prunes or fp8) and weight_dtype == dtype
    repacks, caches = config.repacks or prunes_in_dgrad or needs_no_cast, caches and prunes

    x_learns, weight_learns = grad_enabled and x_learns, grad_enabled and weight_learns
    masks_gradient = prunes and config.gradient is not GradientMode.STE
    saves_packed = (weight_learns if sparse_input else x_learns) and not repacks
    # The GEMM writes fp32 at no extra cost, so that autograd need not cast.
    weight_grad = torch.float32 if weight_dtype == torch.float32 else dtype
    is_covered = in_features * out_features > 0 and (is_whole_lines or not fp8)
    return Plan(
        backend,
        dtype,
        int(out_features),
        int(in_features),
        config.transposed,
        sparse_input,
        config.rule.value,
        fp8,
        estimates,
        transposable,
        repacks,
        masks_gradient,
        input_grad=x_dtype if x_learns else None,
        weight_grad=weight_grad if weight_learns else None,
        bias_grad=bias[1] if bias is not None and grad_enabled and bias[3] else None,
        gives_rows=caches or (saves_packed and not transposable),
        # Reentrant checkpointing runs without gradients first, then again with them.
        gives_columns=transposable and (saves_packed or (caches and training and not repacks)),
        gives_mask=sparse_input or (grad_enabled and prunes and (masks_gradient or repacks)),
        replays=backend in ("native", "dense") and dtype.itemsize == 2 and is_covered,
        prunes=prunes,
        shares_input=config.shares_input and not sparse_input and (fp8 or x_dtype != dtype),
        sparse_backward=bool(backward),
        prunes_in_dgrad=prunes_in_dgrad,
        experts=int(math.prod(experts)),
    )


_cached = functools.lru_cache(maxsize=8192)(make_plan)


def _check(
    x: Facts,
    weight: Facts,
    bias: Facts | None,
    out_features: int,
    in_features: int,
    autocast: torch.dtype | None,
) -> None:
    """The kernels take raw pointers, so nothing else would check this."""
    (shape, x_dtype, x_device, _), (_, dtype, device, _) = x, weight
    if len(shape) == 0 or shape[-1] != in_features:
        raise RuntimeError(
            f"A layer with {in_features} input features got an input of shape {tuple(shape)}."
        )
    if x_device != device:
        raise RuntimeError(f"The input is on {x_device}, but the weight is on {device}.")
    if bias is not None and (bias[0] != (out_features,) or bias[2] != device):
        raise RuntimeError(
            f"A {tuple(bias[0])} bias on {bias[2]} does not fit a {(out_features, in_features)} "
            f"weight on {device}."
        )
    others = [x_dtype] if bias is None else [x_dtype, bias[1]]
    if any(under_autocast(it, autocast) != under_autocast(dtype, autocast) for it in others):
        raise RuntimeError(
            f"The input ({x_dtype}), the weight ({dtype}) and any bias need one dtype. Cast them, "
            "or use autocast."
        )
