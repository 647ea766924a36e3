"""Recognising the experts that transformers keeps in 3-D parameters."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.weights.watch import PARAMETERS

_FIRST_PROJECTIONS = ("gate_up_proj", "up_proj")
_LAST_PROJECTION = "down_proj"


class Stack(NamedTuple):
    """One projection of all the experts of a module."""

    owner: Any
    attribute: str

    @property
    def is_transposed(self) -> bool:
        return gets_sorted_tokens(self.owner) or self.owner.is_transposed

    @property
    def matrices(self) -> Tensor:
        """A view, [experts, out, in]."""
        weight = getattr(self.owner, self.attribute).detach()
        return weight.mT if self.is_transposed else weight

    @property
    def bias_attribute(self) -> str | None:
        return f"{self.attribute}_bias" if getattr(self.owner, "has_bias", False) else None

    def is_24(self) -> bool:
        matrices = self.matrices
        return not matrices.is_meta and matrices.shape[2] > 2 and all(map(masks.is_24, matrices))


def gets_sorted_tokens(module: nn.Module) -> bool:
    """Llama 4 hands every expert all tokens, scaled by their scores, and no routing."""
    return type(module).__name__ == "Llama4TextExperts"


def find_stacks(model: nn.Module) -> Iterator[tuple[Stack, Stack]]:
    """The first and the last projection of each module of experts, if plain and untied.

    Those in transformers' registry of expert implementations state their own layout.
    """
    owners = Counter(id(it) for module in model.modules() for it in module._parameters.values())
    for module in model.modules():
        if "is_transposed" in vars(module) or gets_sorted_tokens(module):
            plain = [
                name
                for name, it in module._parameters.items()
                if _is_plain_stack(it) and owners[id(it)] == 1
            ]
            first = next((it for it in _FIRST_PROJECTIONS if it in plain), None)
            if first and _LAST_PROJECTION in plain:
                yield Stack(module, first), Stack(module, _LAST_PROJECTION)


def sparse_stacks(model: nn.Module) -> dict[str, Stack]:
    """Those in which every expert is 2:4, by the names of their parameters."""
    prefixes = {module: name for name, module in model.named_modules()}
    stacks = (it for pair in find_stacks(model) for it in pair if it.is_24())
    return {f"{prefixes[it.owner]}.{it.attribute}".lstrip("."): it for it in stacks}


def _is_plain_stack(weight: Any) -> bool:
    if type(weight) not in PARAMETERS or weight.dim() != 3:
        return False
    return weight.is_floating_point() and weight.itemsize > 1  # a byte goes with a scale
