"""Finding the weight that the optimizer updates, under each way of sharding a model."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lightning_sp24.nn import sharded, structure
from lightning_sp24.training.shards import Part, Shard, Slice, part_of


class Master:
    """The weight of a layer that holds it whole."""

    is_gathered = False
    """Whether the forward pass sees only a short-lived copy."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer: Any = layer

    @property
    def parameter(self) -> Tensor:
        return self._layer.weight

    def part(self, like_parameter: Tensor | None = None) -> Part:
        """This rank's part of the weight, or of its gradient."""
        return part_of(self._layer, self.parameter if like_parameter is None else like_parameter)

    def whole_bias(self) -> Tensor | None:
        """A collective."""
        if self._layer.bias is None:
            return None
        part = self._bias_part()
        return part.gather(part.local).flatten()

    def _bias_part(self) -> Part:
        column = self._layer.bias.detach().unsqueeze(1)
        return Shard(column, transposed=False) if sharded.is_dtensor(column) else Part(column)


class _Fsdp2Master(Master):
    is_gathered = True

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._shard: Tensor = self._layer.weight

    @property
    def parameter(self) -> Tensor:
        weight = self._layer.weight  # which moving the model to another device may replace
        return weight if sharded.is_dtensor(weight) else self._shard


class _Fsdp1Master(Master):
    is_gathered = True

    def __init__(self, layer: nn.Module, unit: Any, start: int, bias_start: int | None) -> None:
        super().__init__(layer)
        self._slice: Tensor = self._layer.weight
        self._place = start, unit.process_group, unit.compute_device
        self._bias, self._bias_start = self._layer.bias, bias_start

    @property
    def parameter(self) -> Tensor:
        return self._slice

    def part(self, like_parameter: Tensor | None = None) -> Part:
        own = self._slice if like_parameter is None else like_parameter
        if own.dim() == 2:  # NO_SHARD, or a single rank
            return part_of(self._layer, own)
        in_features, out_features = structure.features(self._layer)
        transposed = not isinstance(self._layer, nn.Linear)
        return Slice(own.detach(), (out_features, in_features), transposed, *self._place)

    def _bias_part(self) -> Part:
        if self._slice.dim() == 2 or self._bias_start is None:
            return super()._bias_part()
        _, out_features = structure.features(self._layer)
        return Slice(
            self._bias.detach(), (out_features, 1), False, self._bias_start, *self._place[1:]
        )


def find_masters(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, Master]:
    slices = {
        id(parameter): (unit, info.intra_param_start_idx or 0)
        for unit, flat in _flat_parameters(wrapper)
        for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True)
    }

    def find(layer: nn.Module) -> Master:
        if id(layer.weight) in slices:
            _, bias_start = slices.get(id(layer.bias), (None, None))
            return _Fsdp1Master(layer, *slices[id(layer.weight)], bias_start)
        return _Fsdp2Master(layer) if sharded.is_dtensor(layer.weight) else Master(layer)

    return {layer: find(layer) for layer in layers}


def entries_on_other_ranks(wrapper: nn.Module) -> int:
    """What counting the model's parameters misses under FSDP1, whose slices hide their shapes."""
    return sum(
        sum(flat._numels) - sum(parameter.numel() for parameter in flat._params)
        for _, flat in _flat_parameters(wrapper)
    )


def reshard(wrapper: nn.Module) -> None:
    """Free the gathered weights that a pass without gradients leaves to stand in for the shards."""
    modules: Iterable[Any] = wrapper.modules()
    for module in modules:
        if sharded.is_fsdp_class(type(module)):
            module.reshard()
    for unit, _ in _flat_parameters(wrapper):
        if (
            unit._is_root
            and unit._handle.uses_sharded_strategy
            and not unit._handle.needs_unshard()
        ):
            unit._handle.reshard(True)


def _flat_parameters(wrapper: nn.Module) -> list[tuple[Any, Any]]:
    """FSDP1 has no public account of where its slices lie."""
    units: list[Any] = [module for module in wrapper.modules() if sharded.is_fsdp1(module)]
    return [(unit, unit._handle.flat_param) for unit in units if unit._handle]
