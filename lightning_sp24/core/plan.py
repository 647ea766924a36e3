"""Checking a call of a block, and deciding what it runs. An eager call does this once."""

import functools
import math
from typing import Any, NamedTuple

import torch

from lightning_sp24 import backends
from lightning_sp24.activations import Activation
from lightning_sp24.backends.base import FP8_LINE, Activating, Pruning
from lightning_sp24.core.gemms import MVUE, Gemm, Gemms
from lightning_sp24.core.linear import Layer, weight_grad_dtype
from lightning_sp24.ops.gemm import under_autocast
from lightning_sp24.rules import Rule

Facts = tuple[torch.Size, torch.dtype, torch.device, bool]
"""A tensor's shape, dtype and device, and whether it requires a gradient."""
AdapterFacts = tuple[int, Facts, Facts, bool]
"""The index of an adapter's layer, its A and its B, and whether it has dropout."""

_MOST_MERGED_RANK = 32  # past it, adding an adapter costs the cast more than the passes it saves
_JOINED_HALF = 64  # the activation kernel takes each half of a joined layer in whole blocks


class Request(NamedTuple):
    """What one layer brings to a call. `Layer` explains the fields."""

    gemms: Gemms
    backend: str
    transposed: bool
    repacks: bool
    keeps_weight: bool
    weight: Facts
    bias: Facts | None


class Plan(NamedTuple):
    """A block is `down(act(up(x)))`, or `down(act(gate(x)) * up(x))`, or has no activation. It is
    then one layer, or siblings that have one input and an output each.

    A block that `routes` first gathers each expert's tokens, and at last sums each token's results
    by its scores. Gate and up may be joined, as the two halves of one layer.
    """

    layers: tuple[Layer, ...]
    activation: Activation | None
    routes: bool
    scores_grad: bool
    input_grad: torch.dtype | None
    kept_casts: int
    """How many of its weights' casts it hands out."""
    replays: bool
    """Whether each pass is made of our own launches alone, and so can be one C call."""
    adapted: tuple[int, ...] = ()
    """For each LoRA adapter, the index of its layer."""
    adapter_grad: torch.dtype | None = None
    """The dtype of all the adapters' gradients, or None if none is needed."""
    merged: tuple[int, ...] = ()
    """The indices of the layers whose one adapter is added to the weight as that is cast."""
    skips_output: bool = False
    """Whether an MLP computes only what backward needs, and leaves its output unwritten."""

    @property
    def first_layers(self) -> tuple[Layer, ...]:
        """The layers that read the block's input."""
        return self.layers if self.activation is None else self.layers[:-1]

    @property
    def last_layers(self) -> tuple[Layer, ...]:
        """The layers that write the block's outputs."""
        return self.layers if self.activation is None else self.layers[-1:]

    @property
    def saves_inner(self) -> bool:
        """Whether backward needs the activation's input, to compute the hidden values again."""
        down = self.layers[-1]
        return self.activation is not None and (down.input_grad, down.weight_grad) != (None, None)

    @property
    def activating(self) -> Activating:
        first, down = self.layers[0], self.layers[-1]
        assert self.activation is not None
        is_joined = first.out_features != down.in_features
        pruning = (down.gemms.forward.sparse == "input") + down.gemms.masks_gradient_of("input")
        return Activating(self.activation, first.gemms.forward.fp8, is_joined, Pruning(pruning))


def make_plan(
    x: Facts,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    activation: Activation | None,
    is_joined: bool,
    scores_learn: bool | None,
    adapters: tuple[AdapterFacts, ...],
    *fields: tuple[Any, ...],
) -> Plan | None:
    """None if torch should run a layer, or if the layers of a block have to run one by one.

    `fields` are those of each layer's `Request`, and only a block that routes has a `scores_learn`.
    This function sees nothing else, so a cached plan cannot meet a call that it does not fit.
    """
    requests, routes = [Request(*request) for request in fields], scores_learn is not None
    firsts = requests if activation is None else requests[:-1]
    outputs = sum([_features(request)[0] for request in firsts]) if activation is None else None
    layers = [_plan_layer(request, x, autocast, grad_enabled, outputs) for request in firsts]
    first = layers[0]
    learning = [a[1] for _, a, b, _ in adapters if grad_enabled and (a[3] or b[3])]
    adapter_grad = torch.float32 if torch.float32 in learning else first.dtype if learning else None
    if activation is not None:
        learns = (first.input_grad, first.weight_grad, first.bias_grad, adapter_grad) != (None,) * 4
        width = _features(requests[-1])[1] if routes else first.out_features // (1 + is_joined)
        hidden = torch.Size((*x[0][:-1], width)), first.dtype, x[2], learns
        layers.append(_plan_layer(requests[-1], hidden, autocast, grad_enabled, None))
        if math.prod(x[0]) == 0 or not _can_fuse(layers, routes):
            return None
        layers = _with_sparse_hidden_values(layers)
    elif layers[1:] and not (math.prod(x[0]) and _are_siblings(layers)):
        return None
    if not (first.experts or any(layer.is_ours for layer in layers)):
        return None
    if not all(_can_join(layers[index], a, b, x, autocast) for index, a, b, _ in adapters):
        return None
    return Plan(
        tuple(layers),
        activation,
        routes,
        grad_enabled and bool(scores_learn),
        first.input_grad,
        sum([layer.keeps_weight for layer in layers]),
        all(map(_can_replay, layers)),
        tuple([adapter[0] for adapter in adapters]),
        adapter_grad,
        tuple([index for index, layer in enumerate(layers) if _merges(layer, index, adapters)]),
    )


cached_plan = functools.lru_cache(maxsize=8192)(make_plan)


def gemms_on(device: torch.device, backend: str, gemms: Gemms) -> Gemms:
    """The GEMMs that this device runs. Those that are sparse only for speed may become dense."""
    if not gemms.only_for_speed or backends.sparsity_pays(backend, device, gemms.has_fp8):
        return gemms
    dense = Gemm(fp8=gemms.has_fp8)
    forward = dense if gemms.training_only else gemms.forward
    return Gemms(forward, dense, dense, gemms.gradient, gemms.training_only)


def _plan_layer(
    request: Request,
    x: Facts,
    autocast: torch.dtype | None,
    grad_enabled: bool,
    outputs: int | None,
) -> Layer:
    """`outputs` counts those of the layer and any siblings, and is None in an MLP."""
    _check(request, x, autocast)
    x_shape, x_dtype, _, x_learns = x
    weight_shape, weight_dtype, device, weight_learns = request.weight
    (out_features, in_features), bias = _features(request), request.bias
    gemms = gemms_on(device, request.backend, request.gemms)
    experts = int(weight_shape[0]) if len(weight_shape) == 3 else 0
    dtype = under_autocast(weight_dtype, autocast)

    prunes_input, fp8 = gemms.forward.sparse == "input", gemms.has_fp8
    source = x_dtype if prunes_input else weight_dtype
    backend = backends.for_gemms(request.backend, device, source, dtype, fp8, gemms.is_sparse)
    if experts:
        backend = backends.for_experts(backend, device, (out_features, in_features), dtype.itemsize)
    else:
        width = outputs or out_features
        narrower = width if prunes_input else min(width, in_features)
        backend = backends.for_layer(backend, request.backend, math.prod(x_shape[:-1]) * narrower)
    if backend == "dense":
        gemms = gemms.on_dense_kernels()
    elif not gemms.forward.sparse and (in_features % FP8_LINE or out_features % FP8_LINE):
        gemms = gemms.in_16_bits()
    # In FP8 or in an MLP, the pass that packs a gradient runs in any case.
    repays_packing = gemms.forward.fp8 or outputs is None or in_features >= backends.FEWEST_INPUTS
    may_choose = gemms.only_for_speed and request.backend == "auto" and backend == "native"
    if may_choose and not repays_packing:
        gemms = gemms.on_dense_kernels()

    weight_grad = weight_grad_dtype(weight_dtype, dtype)
    is_used_as_is = weight_dtype == dtype and not (gemms.masks_weight or gemms.forward.fp8)
    is_frozen = weight_dtype == dtype and not (weight_learns or experts)
    return Layer(
        gemms,
        backend,
        dtype,
        out_features,
        in_features,
        experts,
        request.transposed,
        request.repacks or is_used_as_is or is_frozen,
        request.keeps_weight and (gemms.forward.fp8 or not is_frozen),
        request.gemms.is_sparse,
        input_grad=x_dtype if grad_enabled and x_learns else None,
        weight_grad=weight_grad if grad_enabled and weight_learns else None,
        bias_grad=bias[1] if bias is not None and grad_enabled and bias[3] else None,
        is_frozen=is_frozen,
    )


def _features(request: Request) -> tuple[int, int]:
    """The numbers of outputs and inputs, of one expert if the weight is a stack."""
    *_, rows, cols = request.weight[0]
    return (int(cols), int(rows)) if request.transposed else (int(rows), int(cols))


def _with_sparse_hidden_values(layers: list[Layer]) -> list[Layer]:
    """Take the sparse operands of an MLP from its hidden values, where that loses less."""
    first, down = layers[0], layers[-1]
    dgrad, wgrad = first.gemms.dgrad, down.gemms.wgrad
    if wgrad.method == MVUE:  # they are sparser than the gradient of the MLP's output
        down = down._replace(gemms=down.gemms._replace(wgrad=Gemm("input", MVUE, wgrad.fp8)))
    if down.gemms.masks_gradient_of("input") and dgrad.sparse is None:  # which is 2:4 then
        first = first._replace(gemms=first.gemms._replace(dgrad=dgrad.top_of("gradient")))
    return [first] * (len(layers) - 1) + [down]


def _can_fuse(layers: list[Layer], routes: bool) -> bool:
    """Whether the activation kernel can stand between these layers, and write their operands."""
    first, down = layers[0], layers[-1]
    fp8 = first.gemms.forward.fp8
    if first.gemms.forward.sparse == "input":
        return False
    for layer in layers:
        forward, dgrad, wgrad = layer.gemms[:3]
        is_top = forward.method == Rule.ROWWISE_ABS and layer.backend != "dense"
        if layer.backend != first.backend or (forward.sparse == "input" and not is_top):
            return False
        if forward.fp8 != fp8 or wgrad.fp8 != fp8 or (dgrad.fp8 and not fp8):
            return False
    if routes:
        return first.backend != "dense" and first.in_features == down.out_features
    is_joined = first.out_features != down.in_features
    if is_joined and (first.out_features % (2 * _JOINED_HALF) or first.bias_grad is not None):
        return False
    sizes = first.in_features, down.in_features
    has_whole_vectors = all(size > 0 and size % 8 == 0 for size in sizes)
    return has_whole_vectors and first.backend != "cusparselt" and layers[-2] == first


def _are_siblings(layers: list[Layer]) -> bool:
    """Whether the layers take their input in the same forms, and its gradients can be added."""
    first = layers[0]
    are_alike = all((layer.gemms, layer.input) == (first.gemms, first.input) for layer in layers)
    return are_alike and first.in_features % 8 == 0 and first.gemms.forward.sparse != "input"


def _can_join(layer: Layer, a: Facts, b: Facts, x: Facts, autocast: torch.dtype | None) -> bool:
    """Whether an adapter fits its layer and the kernels, and would use the layer's dtype anyway."""
    rank, inputs = a[0][0], layer.in_features
    fits = a[0] == (rank, inputs) and b[0] == (layer.out_features, rank) and a[2] == b[2] == x[2]
    is_alike = under_autocast(a[1], autocast) == under_autocast(b[1], autocast) == layer.dtype
    has_kernels = layer.dtype.itemsize <= 4 and inputs % 8 == 0 and rank * math.prod(x[0]) > 0
    return fits and is_alike and has_kernels and layer.gemms.forward.sparse != "input"


def _merges(layer: Layer, index: int, adapters: tuple[AdapterFacts, ...]) -> bool:
    """Whether the weight is frozen and dense in FP8, and has one adapter that is a plain sum."""
    forward, dgrad = layer.gemms[:2]
    is_dense_fp8 = forward.fp8 and dgrad.fp8 and "weight" not in (forward.sparse, dgrad.sparse)
    fits = [
        a[0][0] <= _MOST_MERGED_RANK and not drops for at, a, _, drops in adapters if at == index
    ]
    return layer.is_frozen and is_dense_fp8 and not layer.transposed and fits == [True]


def _can_replay(layer: Layer) -> bool:
    """Whether a layer launches only our kernels. Experts' temporaries are too large to replay."""
    outputs, inputs = layer.out_features, layer.in_features
    is_padded = layer.gemms.forward.fp8 and (inputs % FP8_LINE or outputs % FP8_LINE)
    is_ours = layer.backend in ("native", "dense") and layer.dtype.itemsize == 2
    return is_ours and inputs * outputs > 0 and not (is_padded or layer.experts)


def _check(request: Request, x: Facts, autocast: torch.dtype | None) -> None:
    """Raise unless the tensors fit each other. The kernels take raw pointers, and would not."""
    (shape, x_dtype, x_device, _), (_, dtype, device, _) = x, request.weight
    (out_features, in_features), bias = _features(request), request.bias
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
    if any(under_autocast(other, autocast) != under_autocast(dtype, autocast) for other in others):
        raise RuntimeError(
            f"The input ({x_dtype}), the weight ({dtype}) and any bias need one dtype. Cast them, "
            "or use autocast."
        )
