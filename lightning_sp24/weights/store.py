"""Where a weight's master copy lives. This is the interface, and the store of a whole weight.

`distributed/` has a subclass for each engine. Matrices are [out, in]. A mask covers the matrix that
the layer multiplies by, which is the whole weight unless that is split, and is the same on all
ranks that multiply by it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.weights.stack import Stack, as_matrix

SelectInto = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Writes the mask of each matrix, by a rule that looks at one tile at a time."""


def is_transposed(layer: nn.Module) -> bool:
    """transformers' Conv1D stores its weight as [in, out]. A stack says how it is stored."""
    return not isinstance(layer, nn.Linear) and bool(getattr(layer, "is_transposed", True))


def oriented(layer: nn.Module, like_weight: Tensor) -> Tensor:
    """Turns a tensor from the stored orientation of `layer`'s weight to [out, in].

    It turns one back too, unless the layer is a stack.
    """
    return as_matrix(like_weight, is_transposed(layer))


def features(layer: Any) -> tuple[int, int]:
    """A layer's numbers of inputs and outputs. Sharding may have flattened its weight."""
    if isinstance(layer, Stack):  # of the one matrix that it is seen as
        inputs, outputs, count = layer.in_features, layer.out_features, layer.experts
        return (count * inputs, outputs) if layer.is_transposed else (inputs, count * outputs)
    return (layer.nx, layer.nf) if is_transposed(layer) else (layer.in_features, layer.out_features)


class WeightStore:
    is_sharded = False
    """Whether the master copy is spread over ranks. Then reading is a collective."""
    is_gathered = False
    """Whether the forward pass sees only a short-lived copy, which nothing may outlive."""
    is_split = False
    """Whether each rank multiplies by a shard only, as in tensor parallelism."""
    state_dict_has_views = True
    """Whether a write to a dense model's `state_dict()` would reach the weight."""
    holds_whole_tiles = True
    """Whether this rank's part is made of 4x4 tiles of the weight."""
    parts = 1
    """How many ranks' parts make up the weight."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer
        self.shape = features(layer)[::-1]
        self.device: torch.device = self.parameter.device
        """Where the layer computes, which is not where an offloaded shard is kept."""

    @property
    def parameter(self) -> Tensor:
        """What the optimizer updates."""
        return self.layer.weight

    @property
    def mask_device(self) -> torch.device:
        """The mask of a whole weight follows it when the model is moved."""
        return self.device if self.is_sharded else self.parameter.device

    @property
    def held_shape(self) -> tuple[int, int]:
        """The shape of the matrix that the layer multiplies by."""
        return self.shape

    @property
    def has_gradient(self) -> bool:
        """Whether the weight has a gradient. Ranks agree on it once gradients are reduced."""
        return self.parameter.grad is not None

    @property
    def gradient(self) -> Tensor | None:
        """This rank's part of what the optimizer is about to apply."""
        return None if (grad := self.parameter.grad) is None else self.local(grad)

    @property
    def kind(self) -> tuple[object, ...]:
        """Stores of one kind can choose their masks together."""
        form = isinstance(self.layer, Stack), is_transposed(self.layer)
        return type(self), form, self.device, self.parameter.dtype

    def local(self, like_parameter: Tensor | None = None) -> Tensor:
        """A view of this rank's part of the weight, or of its gradient."""
        tensor = self.parameter if like_parameter is None else like_parameter
        return oriented(self.layer, tensor.detach())

    def copies(self) -> list[Tensor]:
        """What the layer computes with, if that is not the master: whole, or as `local` is."""
        return []

    def matrices(self) -> list[Tensor]:
        """All that this rank holds of the weight, and has to keep masked."""
        return [self.local(), *self.copies()]

    def after_write(self) -> None:
        """The `matrices` have changed."""

    def mask_of(self, matrix: Tensor, mask: Tensor) -> Tensor:
        """The mask of one of the `matrices`: compact, or boolean if that cuts through tiles."""
        if matrix.shape == self.held_shape:
            return mask.to(matrix.device)
        cut = self.cut_mask(mask).to(matrix.device)
        return cut if self.holds_whole_tiles else masks.expand(cut, *matrix.shape).contiguous()

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a whole matrix."""
        return whole

    def cut_mask(self, mask: Tensor) -> Tensor:
        """The compact mask of this rank's part."""
        return mask

    def gather(self, local: Tensor) -> Tensor:
        """The whole matrix of which `local` is this rank's part."""
        return local

    def held_mask(self, whole: Tensor) -> Tensor:
        """The part of the whole weight's compact mask that this rank multiplies by."""
        return whole

    def whole_mask(self, held: Tensor) -> Tensor:
        return held

    def whole_bias(self) -> Tensor | None:
        return None if self.layer.bias is None else self.layer.bias.detach()

    @classmethod
    def select_masks(cls, parts: Mapping[Self, Tensor], select: SelectInto) -> list[Tensor]:
        """The masks of the matrices of which `parts` are this rank's, for stores of one `kind`."""
        select(list(parts.values()), out := [store.new_mask() for store in parts])
        return out

    # What follows is the same for every engine.

    def read(self) -> Tensor:
        return self.gather(self.local())

    def write(self, whole: Tensor) -> None:
        for matrix in self.matrices():
            matrix.copy_(whole if matrix.shape == self.shape else self.cut(whole))

    def new_mask(self) -> Tensor:
        with torch.inference_mode(False):  # it is written in place, and saved for backward
            shape = masks.compact_shape(*self.held_shape)
            return torch.empty(shape, dtype=torch.int16, device=self.mask_device)

    def nonzeros(self) -> Tensor:
        """The non-zero entries of the whole weight, as a compact mask."""

        def select(matrices: Sequence[Tensor], out: Sequence[Tensor]) -> None:
            for matrix, mask in zip(matrices, out, strict=True):
                mask.copy_(masks.compress(matrix != 0))

        return self.whole_mask(*self.select_masks({self: self.local()}, select))
