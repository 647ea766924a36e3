"""Warning when "auto" selects something other than the bulk of a model's MLPs."""

import math
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sp24 import distributed, tables
from lightning_sp24.conversion import experts, structure
from lightning_sp24.errors import listing
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features

# Fractions of a model without its embeddings and heads. A transformer's MLPs hold over half of
# that, and a diffusion transformer's a quarter.
_LEAST_FOR_MLPS = 0.2
_LEAST_FOR_FALLBACK = 0.5
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Weight(NamedTuple):
    name: str
    owner: nn.Module
    size: int
    is_stack: bool
    """Whether it holds several matrices, as the experts of an MoE do."""
    is_slice: bool
    """Whether `size` counts only this rank's part, as the whole is unknown."""


def doubts(
    model: nn.Module, selected: Set[nn.Module], excluded: Set[nn.Module], fallback: Set[nn.Module]
) -> str:
    """What a user should know about a selection by "auto", if anything.

    `excluded` layers would have been selected, so their absence is no surprise. `fallback` has
    the layers that were taken only for want of an MLP.
    """
    weights = list(list_weights(model))
    outside_body = structure.find_heads(model, set(selected)) | _vocabulary_layers(model)
    intended = selected | excluded
    left = [it for it in weights if it.owner not in intended and it.owner not in outside_body]
    least = _LEAST_FOR_FALLBACK if fallback else _LEAST_FOR_MLPS
    is_sliver = _size(intended) < least * (_size(intended) + sum(it.size for it in left))
    stacks = [it for it in left if it.is_stack]
    has_experts = any(
        isinstance(it.owner, Stack) or _EXPERTS.search(it.name + type(it.owner).__name__)
        for it in stacks
    )
    attention = [name for name, it in structure.attention_layers(model) if it in fallback]
    if not (is_sliver or has_experts or attention):
        return ""

    fraction = _size(selected) / max(sum(it.size for it in weights), 1)
    bound = "at most " * any(it.is_slice for it in weights)
    text = f"layers='auto' covers {bound}{fraction:.1%} of the model's parameters."
    if fallback:
        including = f", including attention or its like: {_grouped(attention)}" * bool(attention)
        text += f" It found no MLP, so it takes every linear layer but the heads{including}."
    if stacks:
        kind = "The experts" if has_experts else "Some weights, as MoE experts do,"
        names = _grouped([it.name for it in stacks])
        text += f" {kind} lie in 3-D parameters, which are not covered: {names}."
    elif is_sliver:
        largest = sorted(left, key=lambda it: -it.size)
        text += f" The largest that stay dense are {_grouped([it.name for it in largest])}."
    return f"{text} Choose with `layers` ('mlp', 'all' or globs), which also ends this warning."


def list_weights(model: nn.Module) -> Iterator[Weight]:
    """Each parameter once, with its whole size even where sharding has left only a flat slice."""
    seen: set[int] = set()
    shapes = distributed.whole_shapes(model)
    for prefix, module in model.named_modules():
        stacks = {id(it.weight): it for it in experts.stacks_of(module)}
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if is_lazy(parameter) or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            shape, is_slice = shapes.get(id(parameter), parameter.shape), False
            is_stack = len(shape) == 3 and min(shape) > 1 and not hasattr(module, "kernel_size")
            if parameter is module._parameters.get("weight") and structure.is_linear(module):
                shape = features(module)
            elif isinstance(module, _TABLES) and parameter is module._parameters.get("weight"):
                shape = (module.num_embeddings, module.embedding_dim)
            elif id(parameter) not in shapes and hasattr(parameter, "_fsdp_flattened"):
                # The outermost unit lies above the model, so only the class is left to go by.
                is_stack, is_slice = "Experts" in type(module).__name__, True
            owner = stacks.get(id(parameter), module)
            yield Weight(structure.clean_name(name), owner, math.prod(shape), is_stack, is_slice)


def _vocabulary_layers(model: nn.Module) -> set[nn.Module]:
    """The embedding tables, and the layers with an output for each row of one."""
    embeddings = [module for module in model.modules() if isinstance(module, _TABLES)]
    rows = {table.num_embeddings for table in embeddings}
    layers = filter(structure.is_linear, model.modules())
    return {*embeddings, *(layer for layer in layers if features(layer)[1] in rows)}


def _size(layers: Set[nn.Module]) -> int:
    return sum(math.prod(features(layer)) for layer in layers)


def _grouped(names: list[str]) -> str:
    return listing(dict.fromkeys(map(tables.without_indices, names)), limit=4)
