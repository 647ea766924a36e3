"""The teacher: the user's own, or the model as it was before pruning, in 16 bits a weight."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.structure import clean_name, uncompiled
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.nn.experts import SparseExperts
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.ops.usage import Usage
from lightning_sp24.pruning.isolation import bare_copy
from lightning_sp24.weights.layer_state import LayerState

Snapshot = dict[str, Tensor]
"""A model's parameters and persistent buffers, whole, by name."""


def take_snapshot(model: nn.Module, device: torch.device) -> Snapshot:
    """A collective if the model is sharded. It gathers one weight at a time."""
    return {name: _compact(it, device) for name, it in named_tensors(model).items()}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    buffers = (
        (f"{prefix}.{name}".lstrip("."), it)
        for prefix, module in model.named_modules()
        for name, it in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    )
    return {clean_name(name): it for name, it in chain(model.named_parameters(), buffers)}


def _compact(tensor: Tensor, device: torch.device) -> Tensor:
    whole: Any = tensor.detach().to(device)
    whole = whole.full_tensor() if is_dtensor(whole) else whole
    if not (isinstance(tensor, nn.Parameter) and whole.is_floating_point() and whole.itemsize > 2):
        return whole.clone()
    rounded = whole.half()  # which keeps three bits more than bf16
    return rounded if rounded.isfinite().all() else whole.bfloat16()


class _Widening(dict[str, Any]):
    """A module's parameters, each of which has its own dtype again for as long as it is in use.

    So the teacher computes as the student does. The entries themselves take no memory.
    """

    def __init__(self) -> None:
        self.stored: Snapshot = {}

    def __getitem__(self, name: str) -> Tensor | None:
        entry = super().__getitem__(name)
        return None if entry is None else self.stored[name].to(entry.dtype)


def frozen_copy(network: nn.Module, model: nn.Module, snapshot: Mapping[str, Tensor]) -> nn.Module:
    """Of a `network` inside the `model`, with no hooks, sharding or compilation."""
    values = {id(it): snapshot[name] for name, it in named_tensors(model).items()}

    def fill(bare: nn.Module, module: nn.Module) -> None:
        bare._parameters = parameters = _Widening()
        for name, it in module._parameters.items():
            parameters[name] = None
            if it is not None:
                parameters.stored[name] = stored = values[id(it)]
                parameters[name] = stored.new_empty((), dtype=it.dtype).expand(stored.shape)
        bare._buffers = {name: values.get(id(it), it) for name, it in module._buffers.items()}
        # What other tools, and the fused MLPs, have put in a method's place would call the student.
        for name, it in vars(module).items():
            if callable(getattr(type(module), name, None)) and vars(bare).get(name) is it:
                vars(bare).pop(name, None)
        if isinstance(bare, SparseLayer):
            state = bare.sp24
            bare.sp24 = LayerState(
                state.config, DENSE, state.transposed, Usage(torch.device("cpu"))
            )
        elif isinstance(bare, SparseExperts):
            bare.sp24_stacks = {}
        for name, child in module._modules.items():
            if child is not None:
                fill(bare.get_submodule(name), uncompiled(child))

    fill(copy := bare_copy(network, {}), uncompiled(network))
    return copy


@contextlib.contextmanager
def evaluating(teacher: nn.Module) -> Iterator[None]:
    training = [it for it in teacher.modules() if it.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
