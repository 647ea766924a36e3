"""Finding the experts that transformers keeps in 3-D parameters, and whether we can run them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_sp24 import masks
from lightning_sp24.internals import sharding
from lightning_sp24.nn import routing
from lightning_sp24.nn.experts import SparseExperts, stack_of
from lightning_sp24.nn.known_experts import recognise
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, gets_sorted_tokens


def stacks_of(module: nn.Module) -> tuple[Stack, ...]:
    """The first and the last projection, if this is a module of experts.

    Those in transformers' registry of expert implementations state their own layout.
    """
    if not ("is_transposed" in vars(module) or gets_sorted_tokens(module)):
        return ()
    names = routing.first_projection(module), LAST_PROJECTION
    are_stacks = all(_is_stack(module._parameters.get(name)) for name in names)
    return tuple(stack_of(module, name) for name in names if are_stacks)


def named_layers(
    model: nn.Module, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, and after each module of experts its stacks."""
    for prefix, module in model.named_modules(remove_duplicate=remove_duplicate):
        yield prefix, module
        for stack in stacks_of(module):
            yield f"{prefix}.{stack.attribute}".lstrip("."), stack


def find_stacks(model: nn.Module) -> Iterator[tuple[Stack, ...]]:
    """The stacks of each module of experts whose parameters are neither sharded nor tied."""
    uses = Counter(id(weight) for part in model.modules() for weight in part._parameters.values())
    for stacks in filter(None, map(stacks_of, model.modules())):
        if not any(is_sharded(stack) or uses[id(stack.weight)] > 1 for stack in stacks):
            yield stacks


def is_sharded(stack: Stack) -> bool:
    return sharding.is_dtensor(stack.weight) or sharding.is_flattened(stack.weight)


def sparse_stacks(model: nn.Module) -> dict[str, Stack]:
    """The stacks in which every expert is 2:4, by the names of their parameters."""
    stacks = [stack for pair in find_stacks(model) for stack in pair if not stack.weight.is_meta]
    sparse = {stack for stack in stacks if stack.in_features > 2 and masks.is_24(stack.matrices)}
    layers = named_layers(model)
    return {name: layer for name, layer in layers if isinstance(layer, Stack) and layer in sparse}


def obstacle(stack: Stack) -> str:
    """Why converting the stack would be wrong, as far as a look at its own module tells."""
    parent = stack.parent
    if "forward" in vars(parent):
        return "another tool has replaced their forward"
    before = parent.dense_class if isinstance(parent, SparseExperts) else type(parent)
    if sharding.is_fsdp_class(type(parent)) and not sharding.is_fsdp_class(before):
        return "they were converted before they were sharded"
    if stack.in_features % 4 or stack.out_features % 4:
        return "an expert's sides are not multiples of four"
    if not stack.weight.is_contiguous():
        return "their parameter is not contiguous"
    return known if isinstance(known := recognise(parent), str) else ""


def _is_stack(weight: Any) -> bool:
    if not (type(weight) is nn.Parameter or sharding.is_dtensor(weight)):
        return False
    if not (weight.dim() == 3 or sharding.is_flattened(weight)):
        return False
    return weight.is_floating_point() and weight.itemsize > 1  # a byte goes with a scale
