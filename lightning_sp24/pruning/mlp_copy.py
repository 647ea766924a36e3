"""Running a model's MLP with other weights, apart from its hooks, compilation and sharding."""

import copy
import inspect
from collections.abc import Collection, Mapping
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.conversion.structure import uncompiled
from lightning_sp24.nn.linear import SparseLayer, is_users_subclass, keep_forward_called
from lightning_sp24.weights.store import features

Weights = Mapping[str, Tensor]
"""By a layer's name. Matrices are [out, in]."""


class Projection(nn.Module):
    """Stands in for a linear layer, and notes the input and output of each call."""

    weight: Tensor
    bias: Tensor | None
    calls: list[tuple[Tensor, Tensor]]

    def __init__(self) -> None:
        super().__init__()
        self.lend(torch.empty(0), None)

    def lend(self, weight: Tensor, bias: Tensor | None) -> None:
        vars(self).update(weight=weight, bias=bias, calls=[])  # without registering a parameter

    def forward(self, input: Tensor) -> Tensor:
        output = F.linear(input, self.weight, self.bias)
        self.calls.append((input, output))
        return output


class Mlp:
    """Layers that read a token, a function without weights, and a last layer that writes it."""

    last: str

    def __init__(self, module: nn.Module, names: Mapping[nn.Module, str]) -> None:
        layers = [part for part in module.modules() if part in names]
        self.shapes = {names[layer]: features(layer)[::-1] for layer in layers}
        self.width = features(layers[0])[0]
        self._projections = {names[layer]: Projection() for layer in layers}
        self._module = bare_copy(module, {it: self._projections[names[it]] for it in layers})

    @property
    def first(self) -> str:
        return next(name for name in self.shapes if name != self.last)

    def probe(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Find the last layer by a trial run. False if the module does not behave as an MLP."""
        generator = torch.Generator(device).manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        weights = {name: noise(*shape) / shape[1] ** 0.5 for name, shape in self.shapes.items()}
        rows = noise(8, self.width).requires_grad_()
        try:
            # With an optional argument, the model could be computing something else.
            (_,) = inspect.signature(self._module.forward).parameters
            output, calls = self._trace(rows, weights, {})
            (self.last,) = (name for name, ((seen, _),) in calls.items() if not _same(seen, rows))
            torch.autograd.grad(output.sum(), rows)
            alone = self(rows[[5, 2]], weights, {})[1]
            is_tokenwise = (alone - output[[5, 2]]).norm() < 0.05 * alone.norm()
        except Exception:  # the model's own code, which may want other arguments or shapes
            return False
        return bool(is_tokenwise) and _same(output, calls[self.last][0][1])

    def __call__(self, rows: Tensor, weights: Weights, biases: Weights) -> tuple[Tensor, Tensor]:
        """The last layer's input and output, for [tokens, features], in the dtype of those."""
        output, calls = self._trace(rows, weights, biases)
        hidden = [seen.flatten(0, -2) for seen, _ in calls[self.last]]
        return hidden[0] if len(hidden) == 1 else torch.cat(hidden), output

    def _trace(
        self, rows: Tensor, weights: Weights, biases: Weights
    ) -> tuple[Tensor, dict[str, list[tuple[Tensor, Tensor]]]]:
        for name, projection in self._projections.items():
            bias = biases[name].to(rows.dtype) if name in biases else None
            projection.lend(weights[name].to(rows.dtype), bias)
        try:
            output = self._module(rows.unsqueeze(0)).flatten(0, -2).to(rows.dtype)
            return output, {name: it.calls for name, it in self._projections.items()}
        finally:
            for projection in self._projections.values():
                projection.lend(torch.empty(0), None)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.flatten().equal(other.flatten())


def can_copy(whole: nn.Module, layers: Collection[nn.Module]) -> bool:
    """A copy would lose whatever wrappers, inner hooks and other weights do."""
    return all(
        (part is whole or not has_hooks(part))
        and ("forward" not in vars(part) or _is_method(part.forward, part))
        and not (isinstance(part, SparseLayer) and is_users_subclass(part))
        and (part in layers or not (part._parameters or part._buffers))
        for part in whole.modules()
    )


def has_hooks(module: nn.Module) -> bool:
    hooks = {*module._forward_pre_hooks.values(), *module._forward_hooks.values()}
    # ZeRO-3's only gather and free the weights.
    hooks = {it for it in hooks if not getattr(it, "__module__", "").startswith("deepspeed.")}
    return bool(hooks - {keep_forward_called})


def _is_method(value: Any, module: nn.Module) -> bool:
    """As Liger patches one in. With a closure, a copy of it could still reach the original."""
    is_bound = isinstance(value, MethodType) and value.__self__ is module
    return is_bound and getattr(value.__func__, "__closure__", ()) is None


def bare_copy(module: nn.Module, stand_ins: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """In evaluation mode. `copy` would not do: FSDP refuses it, and hooks would come along."""
    if module in stand_ins:
        return stand_ins[module]
    module = uncompiled(module)
    bare = object.__new__(type(module))
    for key, value in vars(module).items():  # some modules collect results in a container
        vars(bare)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
        if _is_method(value, module):
            vars(bare)[key] = MethodType(value.__func__, bare)
    bare._compiled_call_impl = None
    vars(bare).pop("_output_capturing_hooks_installed", None)  # so transformers adds its own again
    nn.Module.__init__(bare)
    bare.training = False
    for name, child in module._modules.items():
        bare._modules[name] = None if child is None else bare_copy(child, stand_ins)
    return bare
