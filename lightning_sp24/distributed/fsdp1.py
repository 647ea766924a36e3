"""FSDP1: each rank holds a run, perhaps empty, of the flattened weight."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.distributed.flat import FlatStore
from lightning_sp24.internals.sharding import flat_parameters
from lightning_sp24.weights.store import WeightStore


class Fsdp1Store(FlatStore):
    is_gathered = True

    def __init__(self, layer: Any, unit: Any, start: int, bias_start: int | None) -> None:
        """A collective. Under NO_SHARD, or on a single rank, the slice is the whole weight."""
        self._slice, self._bias, self._bias_start = layer.weight, layer.bias, bias_start
        runs = [range(start, start + self._slice.numel())]
        if self._slice.dim() == 1:
            runs *= unit.process_group.size()
            dist.all_gather_object(runs, runs[0], unit.process_group)
        super().__init__(layer, runs, unit.process_group)
        self.device = unit.compute_device

    @property
    def parameter(self) -> Tensor:
        return self._slice

    @property
    def has_gradient(self) -> bool:
        return self._slice.requires_grad  # an empty slice never has one

    def local(self, like_parameter: Tensor | None = None) -> Tensor:
        tensor = self._slice if like_parameter is None else like_parameter
        return super().local(tensor) if tensor.dim() == 2 else self.as_part(tensor.detach())

    def whole_bias(self) -> Tensor | None:
        if self._bias_start is None:
            return super().whole_bias()
        return self._join(self._bias.detach(), self._bias_start, self.shape[0])


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    slices = {
        id(parameter): (unit, info.intra_param_start_idx or 0)
        for unit, flat in flat_parameters(wrapper)
        for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True)
    }
    return {
        layer: Fsdp1Store(layer, *place, slices.get(id(layer.bias), (None, None))[1])
        for layer in layers
        if (place := slices.get(id(layer.weight)))
    }


def reshard(wrapper: nn.Module) -> None:
    for unit, _ in flat_parameters(wrapper):
        handle = unit._handle
        if unit._is_root and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
