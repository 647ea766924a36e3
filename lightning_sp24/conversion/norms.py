"""Putting `core/norm.py` in the place of the known norms that stand beside converted layers.

Under autocast a norm gives fp32, which each layer behind it then rounds to 16 bits. Where nothing
else reads the result, the norm writes those 16 bits itself.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.backends.base import Norm
from lightning_sp24.backends.kernels import SOURCE_DTYPES, WIDEST_NORM
from lightning_sp24.conversion import blocks
from lightning_sp24.conversion.lora import AdaptedLayer, base_of
from lightning_sp24.conversion.override import Override
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.core.norm import normalize
from lightning_sp24.nn.guards import Guards
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.saving import ConvertedModule
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.weights.layer_state import LayerState

# Our call costs the CPU more than one of torch's does, so it replaces one only for a large input.
FEWEST_ENTRIES = 1 << 23


class FusedNorm(Override):
    """Takes a norm's eager training calls, while a `neighbour` among the layers runs our GEMMs."""

    def __init__(
        self, norm: nn.Module, code: blocks.NormCode, parent: nn.Module, neighbour: LayerState
    ) -> None:
        super().__init__(norm, "forward")
        self._code, self._forward = code, type(norm).forward
        self._parent, self._neighbour = parent, neighbour
        self._dtypes: dict[tuple[object, ...], torch.dtype] = {}
        self._guards: Guards | None = None
        self._adapted: list[AdaptedLayer] = []

    def find_readers(self) -> None:
        """Call it once the other overrides are in place, as the guards expect them to stay."""
        readers = blocks.readers_of(self._module, self._parent)
        parts = [part for reader in readers for part in reader.children() if _has_weights(part)]
        layers = [part for part in parts if blocks.norm_code(part) is None]
        if layers and all(map(_casts_its_input, layers)):
            guards = self._guards = Guards()
            self._adapted = [own for own in map(Override.of, layers) if type(own) is AdaptedLayer]
            guards.pin_attribute(type(self._parent), "forward")
            for module in (self._parent, *readers):
                guards.expect_item(vars(module), "_modules", dict(module._modules))
            for module in (self._module, *readers, *layers):
                guards.expect_plain_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_on = self._module.training and self._neighbour.gemms != DENSE
        fuses = not torch.compiler.is_compiling() and is_on and len(args) == 1 and not kwargs
        y = self._fused(args[0]) if fuses and ops.all_eager(args[0]) else None
        return self.call_own(*args, **kwargs) if y is None else y

    def _fused(self, x: Tensor) -> Tensor | None:
        norm, code, requested = self._module, self._code, self._neighbour.config.backend
        backend = backends.for_masks(requested, device := x.device, x.dtype)
        is_small = requested == "auto" and x.numel() < FEWEST_ENTRIES
        if backend not in ("native", requested) or (code.is_one_kernel and is_small):
            return None
        weight, bias = [getattr(norm, name) if name else None for name in code.parameters]
        given = [parameter for parameter in (weight, bias) if parameter is not None]
        if type(norm).forward is not self._forward or not _fits(norm, x, given):
            return None
        autocast = autocast_on(device)
        kinds = device.type, autocast, x.dtype, *[parameter.dtype for parameter in given]
        if kinds not in self._dtypes:  # classes differ in where they round
            with torch.no_grad():  # a recomputation would not save the same
                self._dtypes[kinds] = self.call_own(x.new_empty((0, x.shape[-1]))).dtype
        dtype = self._dtypes[kinds]
        if autocast and dtype == torch.float32 and self._only_layers_read():
            dtype = autocast
        eps = getattr(norm, code.eps) if isinstance(code.eps, str) else code.eps
        if not isinstance(eps, float):
            return None
        return normalize(backend, Norm(dtype, eps, code.centers, code.adds_one), x, weight, bias)

    def _only_layers_read(self) -> bool:
        are_plain = all(layer.adapters(0) is not None for layer in self._adapted)
        return are_plain and self._guards is not None and self._guards.hold()


def fuse_norms(model: nn.Module) -> list[FusedNorm]:
    """Override each known norm whose parent has a converted layer somewhere beneath it."""
    fused, beneath = [], dict[nn.Module, LayerState]()
    for module in reversed(list(model.modules())):
        states = [beneath[child] for child in module.children() if child in beneath]
        states += module.sp24_states().values() if isinstance(module, ConvertedModule) else ()
        for child in module.children() if states else ():
            if "forward" not in vars(child) and (code := blocks.norm_code(child)):
                fused.append(FusedNorm(child, code, module, states[0]))
        if states:
            beneath[module] = states[0]
    return fused


def _fits(norm: nn.Module, x: Tensor, parameters: list[Tensor]) -> bool:
    """Whether the kernel takes these tensors, and the norm is along the last axis alone."""
    if x.is_nested or not (x.is_contiguous() and x.dim() and x.numel()):
        return False
    shape = x.shape[-1:]
    return (
        shape[0] % 8 == 0
        and shape[0] <= WIDEST_NORM
        and vars(norm).get("normalized_shape", shape) == shape
        and ops.all_eager(x, *parameters)
        and all(
            (each.shape, each.device, each.dtype) == (shape, x.device, parameters[0].dtype)
            and each.dtype in SOURCE_DTYPES
            for each in parameters
        )
    )


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _casts_its_input(module: nn.Module) -> bool:
    layer = base_of(module)
    if isinstance(layer, SparseLayer):
        return type(layer).forward is SparseLayer.forward and not layer.sp24.config.casts_weight
    return type(layer) is nn.Linear
