"""The experts that transformers keeps in 3-D parameters, seen as linear layers.

To everything but its GEMMs, a stack is one matrix, a view of the parameter. Stored as
[experts, out, in], it is [experts * out, in]; stored as [experts, in, out], [out, experts * in].
"""

from typing import Any

from torch import Tensor, nn

LAST_PROJECTION = "down_proj"


class Stack(nn.Module):
    """One projection of all the experts of a module. It holds nothing, and no model holds it."""

    parent: Any

    def __init__(self, parent: nn.Module, attribute: str) -> None:
        super().__init__()
        vars(self)["parent"], self.attribute = parent, attribute
        self.is_transposed: bool = gets_sorted_tokens(parent) or vars(parent)["is_transposed"]

    @property
    def experts(self) -> int:
        return self._shape[0]

    @property
    def in_features(self) -> int:
        return self._shape[1 if self.is_transposed else 2]

    @property
    def out_features(self) -> int:
        return self._shape[2 if self.is_transposed else 1]

    @property
    def _shape(self) -> tuple[int, ...]:
        """The whole parameter's shape, or zeros where FSDP1 has left only a flat slice."""
        shape = getattr(self.weight, "ds_shape", self.weight.shape)
        return shape if len(shape) == 3 else (0, 0, 0)

    @property
    def weight(self) -> Tensor:
        return getattr(self.parent, self.attribute)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.parent, self.bias_attribute) if has_bias(self.parent) else None

    @property
    def bias_attribute(self) -> str:
        return f"{self.attribute}_bias"

    @property
    def matrices(self) -> Tensor:
        """A view of the weight as [experts, out, in]."""
        weight = self.weight.detach()
        return weight.mT if self.is_transposed else weight

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stack):
            return NotImplemented
        return self.parent is other.parent and self.attribute == other.attribute

    def __hash__(self) -> int:
        return hash((self.parent, self.attribute))


def as_matrix(like_weight: Tensor, is_transposed: bool) -> Tensor:
    """A view of a weight, or of a stack of them, as one [out, in] matrix."""
    if like_weight.dim() == 3 and not like_weight.is_contiguous():
        raise ValueError(
            "A converted stack of experts has to be contiguous, and one has been given other "
            "strides. Set `parameter.data = parameter.data.contiguous()`."
        )
    matrix = like_weight.flatten(0, 1) if like_weight.dim() == 3 else like_weight
    return matrix.t() if is_transposed else matrix


def by_expert(matrix: Tensor, experts: int, is_transposed: bool) -> tuple[Tensor, ...]:
    """Each expert's part of a stack's matrix, or of its compact mask."""
    return matrix.chunk(experts, dim=int(is_transposed))


def parent_of(layer: nn.Module) -> nn.Module:
    """The module of the model that has the layer's parameters."""
    return layer.parent if isinstance(layer, Stack) else layer


def weight_key(name: str, layer: nn.Module) -> str:
    """The state-dict key of a layer's weight. A stack goes by the name of its parameter."""
    return name if isinstance(layer, Stack) else f"{name}.weight"


def has_bias(parent: nn.Module) -> bool:
    return bool(vars(parent).get("has_bias"))


def gets_sorted_tokens(parent: nn.Module) -> bool:
    """Llama 4 hands every expert all tokens, scaled by their scores, and no routing."""
    return "Llama4TextExperts" in [cls.__name__ for cls in type(parent).__mro__]
