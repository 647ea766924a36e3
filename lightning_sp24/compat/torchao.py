"""The names and defaults of `torchao.sparsity.training` and of its `autograd` module.

Weights and activations are both ranked by signed value, and weights are saved unmasked.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_sp24.compat._shared import sparsify
from lightning_sp24.errors import did_you_mean, listing, warn
from lightning_sp24.nn.linear import (
    Sparse24ActivationLinear,
    Sparse24Linear,
    SparseLayer,
    keep_forward_called,
)
from lightning_sp24.rules import Rule
from lightning_sp24.tensor import Sparse24Tensor, sparsify24_like

__all__ = [
    "GRADIENT_TYPE",
    "SemiSparseActivationLinear",
    "SemiSparseLinear",
    "semi_structured_sparsify",
    "semi_structured_sparsify_like",
    "swap_linear_with_semi_sparse_linear",
    "swap_semi_sparse_linear_with_linear",
]


class GRADIENT_TYPE(Enum):
    DENSE = 1
    SPARSE = 2
    STE = 3


def semi_structured_sparsify(x: Tensor, algo: str = "", backend: str = "cutlass") -> Sparse24Tensor:
    """`sparsify24`, greedy by signed value and with the straight-through gradient."""
    return sparsify(x, algo, "ste", backend, 1.0, 1.0)


def semi_structured_sparsify_like(
    x: Tensor, pattern: Sparse24Tensor, gradient: GRADIENT_TYPE = GRADIENT_TYPE.SPARSE
) -> Tensor:
    """`x` under the mask of `pattern`."""
    mode = gradient.name.lower() if isinstance(gradient, GRADIENT_TYPE) else gradient
    return sparsify24_like(x, pattern, mode)


class _Swappable(SparseLayer):
    """torchao's way to and from a dense layer: both share the parameters, and neither masks."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._start(self.sp24.config._replace(rule=Rule.GREEDY_SIGNED))

    @classmethod
    def from_dense(cls, linear: nn.Linear) -> Self:
        """A new layer that shares `linear`'s parameters."""
        return super().from_dense(_plain_twin(linear))  # type: ignore[misc]

    @classmethod
    def to_dense(cls, semi_sparse_linear: nn.Linear) -> nn.Linear:  # type: ignore[override]
        """An `nn.Linear` with the unmasked weight. `lightning_sp24.restore` masks it instead."""
        return _plain_twin(semi_sparse_linear)


class SemiSparseLinear(_Swappable, Sparse24Linear):  # type: ignore[misc]
    """An `nn.Linear` that prunes its weight at every call, greedily by signed value."""


class SemiSparseActivationLinear(_Swappable, Sparse24ActivationLinear):  # type: ignore[misc]
    """An `nn.Linear` that prunes its input in 4x4 tiles, which couples four neighbouring tokens."""


def swap_linear_with_semi_sparse_linear(
    model: nn.Module, config: Mapping[str, Any], current: str = ""
) -> None:
    """Replace the linear layers that `config` names, each by `config[name].from_dense(layer)`.

    `current` is the name of `model` within the model that those names start from.
    """
    prefix = f"{current}." if current else ""
    places = {prefix + path: path for path in _linear_layers(model)}
    names = [name for name in config if name.startswith(prefix)]
    if unknown := [name for name in names if name not in places]:
        warn(
            f"`config` names no nn.Linear with {listing(map(repr, unknown))}, so nothing is "
            "swapped there. It takes whole names, not patterns." + did_you_mean(unknown[0], places)
        )
    swaps, bypassed = [], []
    for name in filter(places.__contains__, names):
        path = places[name]
        if not hasattr(config[name], "from_dense"):
            raise TypeError(
                f"config[{name!r}] is {config[name]!r}. Give the class SemiSparseLinear or "
                "SemiSparseActivationLinear."
            )
        if isinstance(model.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention):
            bypassed.append(name)
        else:
            swaps.append((path, config[name].from_dense(model.get_submodule(path))))
    if bypassed:
        warn(
            "nn.MultiheadAttention reads these layers' weights and never calls them, so they stay "
            f"dense, as they do under torchao: {listing(bypassed)}."
        )
    for swap in swaps:  # last, so that an error leaves the model as it was
        model.set_submodule(*swap)


def swap_semi_sparse_linear_with_linear(model: nn.Module, current: str = "") -> None:
    """Go back to dense layers with the unmasked weights, which compute another function.

    `lightning_sp24.restore` keeps the function of a `SemiSparseLinear`.
    """
    for path, layer in _linear_layers(model).items():
        if isinstance(layer, SemiSparseLinear | SemiSparseActivationLinear):
            model.set_submodule(path, layer.to_dense(layer))


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    modules = model.named_modules(remove_duplicate=False)
    return {path: layer for path, layer in modules if path and isinstance(layer, nn.Linear)}


def _plain_twin(layer: nn.Linear) -> nn.Linear:
    """An ordinary layer around the same parameters."""
    kind = type(layer).__name__
    weight = layer._parameters.get("weight") if isinstance(layer, nn.Linear) else None
    if weight is None or is_lazy(weight):
        raise TypeError(
            f"Only an nn.Linear whose weight is an initialised parameter can be swapped, not this "
            f"{kind}. Swap before parametrizing or packing a layer, and after a lazy one has run."
        )
    has_hooks = any(
        hook is not keep_forward_called
        for name, hooks in vars(layer).items()
        if name.endswith("_hooks") and hooks
        for hook in hooks.values()
    )
    forward = getattr(layer.forward, "__func__", None)
    if has_hooks or forward not in (nn.Linear.forward, SparseLayer.forward):
        lost = "hooks" if has_hooks else "own forward"
        warn(
            f"As under torchao, the layer that replaces this {kind} does not have its {lost}. "
            "Swap first, and change the new layer."
        )
    twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
    twin.weight, twin.bias = weight, layer.bias
    return twin.train(layer.training)
