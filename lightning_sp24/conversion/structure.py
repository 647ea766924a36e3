"""Recognising linear layers, MLP blocks and heads from a model's structure."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights.store import features

_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_HEAD_NAMES = {"classifier", "cls", "head", "heads", "lm_head", "pooler", "qa_outputs", "score"}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_NOT_MLP = ("Attention", "Attn", "Mamba")  # their projections can have an MLP's proportions


def clean_name(name: str) -> str:
    """A module's name without the levels that compilation, sharding and checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def is_conv1d(cls: type) -> bool:
    """Whether this is transformers' Conv1D, a linear layer that stores its weight transposed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or any(map(is_conv1d, type(module).__mro__))


def dense_class(layer: nn.Module) -> type[nn.Module]:
    return layer.dense_class if isinstance(layer, SparseLayer) else type(layer)


def adapted_layer(module: nn.Module) -> nn.Module | None:
    """The original layer, if `module` is a PEFT wrapper."""
    base = dict(module._modules.items()).get("base_layer")  # TorchScript's mapping has no `get`
    return None if base is None else adapted_layer(base) or base


class _Unclaimed(NamedTuple):
    layer: nn.Module
    depth: int


def find_mlp_layers(model: nn.Module) -> set[nn.Module]:
    """The layers of plain, gated and fused-gate MLPs, told by their proportions."""
    found: set[nn.Module] = set()

    def visit(module: nn.Module) -> list[_Unclaimed]:
        layer = adapted_layer(module) or module
        if is_linear(layer):
            return [_Unclaimed(layer, 0)]
        # Grandchildren count because BERT keeps its two layers under different parents.
        nearby = [
            _Unclaimed(item.layer, item.depth + 1)
            for child in module.children()
            for item in visit(child)
            if item.depth < 2
        ]
        if isinstance(module, _CONTAINERS) or any(n in type(module).__name__ for n in _NOT_MLP):
            return []
        found.update(_pair_up([item.layer for item in nearby]))
        return [item for item in nearby if item.layer not in found]

    visit(model)
    return found


def _pair_up(layers: list[nn.Module]) -> set[nn.Module]:
    claimed: set[nn.Module] = set()
    opened: dict[int, list[nn.Module]] = defaultdict(list)  # by input width
    for index, layer in enumerate(layers):
        hidden, width = features(layer)
        if hidden == width or layer in claimed:
            continue
        openers = [opener for opener in opened[width][-2:] if opener not in claimed]
        # Some gated MLPs register their second input layer last: w1, w2, w3.
        following = layers[index + 1 : index + 3]
        if len(openers) == len(following) == 1 and features(following[0]) == (width, hidden):
            openers += following
        outputs = [features(opener)[1] for opener in openers]
        if outputs == [hidden, hidden]:
            claimed.update(openers, [layer])
        elif outputs[-1:] == [2 * hidden] or (outputs[-1:] == [hidden] and hidden > width):
            claimed.update((openers[-1], layer))
        else:
            opened[hidden].append(layer)
    return claimed


def find_heads(model: nn.Module, mlp_layers: set[nn.Module]) -> set[nn.Module]:
    """The layers that produce a model's predictions."""
    heads: set[nn.Module] = set()
    layers = []
    for name, module in model.named_modules():
        if is_linear(module):
            layers.append(module)
            parts = name.split(".")
            if any(part in _HEAD_NAMES or part.endswith("_head") for part in parts):
                heads.add(module)
        elif hasattr(type(module), "get_output_embeddings"):
            owner: Any = module
            heads.add(owner.get_output_embeddings())
    if len(layers) > 1 and layers[-1] not in mlp_layers:
        inputs, outputs = features(layers[-1])
        if outputs < inputs:
            heads.add(layers[-1])
    return heads
