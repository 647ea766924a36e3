"""Warning when "auto" selects something other than the bulk of a model's MLPs."""

import math
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sp24 import tables
from lightning_sp24.conversion import globs, structure
from lightning_sp24.conversion.experts import stacks_of
from lightning_sp24.errors import listing
from lightning_sp24.internals import sharding
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features

# Fractions of a model without its embeddings and heads. A transformer's MLPs hold over half of
# that, and a diffusion transformer's a quarter.
_LEAST_FOR_MLPS = 0.2
_LEAST_FOR_FALLBACK = 0.5
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Weight(NamedTuple):
    name: str
    module: nn.Module
    shape: torch.Size
    is_stack: bool
    """Whether it holds several matrices, as the experts of an MoE do."""
    is_slice: bool
    """Whether `shape` is only of this rank's part, as the whole is unknown."""


def doubts(
    model: nn.Module, selected: Set[nn.Module], excluded: Set[nn.Module], fallback: Set[nn.Module]
) -> str:
    """What a user should know about a selection by "auto", if anything.

    `excluded` layers would have been selected, so their absence is no surprise. `fallback` has
    the layers that were taken only for want of an MLP.
    """
    weights, intended = list(list_weights(model)), selected | excluded
    accounted = intended | structure.find_heads(model, set(selected))
    left = [
        weight
        for weight in weights
        if weight.module not in accounted and not isinstance(weight.module, _TABLES)
    ]
    least = _LEAST_FOR_FALLBACK if fallback else _LEAST_FOR_MLPS
    whole = _size(intended) + sum(weight.shape.numel() for weight in left)
    is_sliver = _size(intended) < least * whole
    experts = [weight for weight in left if weight.is_stack and _is_experts(weight)]
    mixing = fallback & structure.find_attention_layers(model)
    attention = [weight for weight in weights if weight.module in mixing]
    if not (is_sliver or experts or attention):
        return ""

    fraction = _size(selected) / max(sum(weight.shape.numel() for weight in weights), 1)
    bound = "at most " * any(weight.is_slice for weight in weights)
    text = f"layers='auto' covers {bound}{fraction:.1%} of the model's parameters."
    if fallback:
        including = f", including attention or its like: {_grouped(attention)}" * bool(attention)
        text += f" It found no MLP to convert, so it takes what 'all' does{including}."
    if experts:
        text += f" The experts lie in 3-D parameters, which are not covered: {_grouped(experts)}."
    elif is_sliver:
        largest = sorted(left, key=lambda weight: -weight.shape.numel())
        text += f" The largest that stay dense are {_grouped(largest)}."
    return f"{text} Choose with `layers` ('mlp', 'all' or globs), which also ends this warning."


def stacks_note(model: nn.Module, pattern: str) -> str:
    """A sentence on the 3-D parameters that `pattern` names and we cannot convert, if any."""
    stacks = [
        weight
        for weight in list_weights(model)
        if weight.is_stack and not isinstance(weight.module, Stack)
        if globs.matching(pattern, list(globs.lineage(weight.name)))
    ]
    return bool(stacks) * (
        f" {_grouped(stacks)} are 3-D parameters, as MoE experts are. Only those of "
        "transformers' own modules of experts can be made 2:4."
    )


def list_weights(model: nn.Module) -> Iterator[Weight]:
    """Each parameter once, with its whole size even where sharding has left only a flat slice."""
    seen: set[int] = set()
    shapes = sharding.whole_shapes(model)
    for prefix, module in model.named_modules():
        stacks = {id(stack.weight): stack for stack in stacks_of(module)}
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if is_lazy(parameter) or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            shape, is_slice = shapes.get(id(parameter), parameter.shape), False
            is_stack = len(shape) == 3 and min(shape) > 1 and not hasattr(module, "kernel_size")
            if structure.is_linear(module) and parameter is module._parameters.get("weight"):
                shape = features(module)
            elif isinstance(module, _TABLES) and parameter is module._parameters.get("weight"):
                shape = (module.num_embeddings, module.embedding_dim)
            elif id(parameter) not in shapes and sharding.is_flattened(parameter):
                # The outermost unit lies above the model, so only the class is left to go by.
                is_stack, is_slice = "Experts" in type(module).__name__, True
            layer = stacks.get(id(parameter), module)
            yield Weight(structure.clean_name(name), layer, torch.Size(shape), is_stack, is_slice)


def _is_experts(weight: Weight) -> bool:
    return bool(re.search("(?i)expert|moe|stack$", weight.name + type(weight.module).__name__))


def _size(layers: Set[nn.Module]) -> int:
    return sum(math.prod(features(layer)) for layer in layers)


def _grouped(weights: list[Weight]) -> str:
    names = (tables.without_indices(weight.name) for weight in weights if "bias" not in weight.name)
    return listing(dict.fromkeys(names), limit=4)
