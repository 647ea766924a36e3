"""Recognising DTensor, FSDP1 and FSDP2, whose imports are slow. No model has one before that."""

import sys
from typing import Any

from torch import Tensor, nn

from lightning_sp24.internals import deepspeed


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and issubclass(cls, module.FSDPModule)


def unsharded_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that a module had before it was passed to `fully_shard`."""
    return cls.__bases__[-1] if is_fsdp_class(cls) else cls


def is_fsdp1(layer: nn.Module) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and isinstance(layer, module.FullyShardedDataParallel)


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or ZeRO 3 has left only a flat slice of the parameter."""
    return hasattr(parameter, "_fsdp_flattened") or deepspeed.is_partitioned(parameter)


def flat_parameters(wrapper: nn.Module) -> list[tuple[Any, Any]]:
    """Each unit of FSDP1 with its flat parameter, the only account of where the slices lie."""
    units: list[Any] = [module for module in wrapper.modules() if is_fsdp1(module)]
    return [(unit, unit._handle.flat_param) for unit in units if unit._handle]


def whole_shapes(wrapper: nn.Module) -> dict[int, tuple[int, ...]]:
    """The shape that each flattened parameter had, by its id."""
    partitioned: Any = filter(deepspeed.is_partitioned, wrapper.parameters())
    return {id(parameter): parameter.ds_shape for parameter in partitioned} | {
        id(parameter): shape
        for _, flat in flat_parameters(wrapper)
        for parameter, shape in zip(flat._params or (), flat._shapes, strict=False)
    }


def is_shard(placement: Any) -> bool:
    return hasattr(placement, "dim")  # the placement's `is_shard` denies it of a strided one


def blocks(placement: Any) -> int:
    """How many blocks of a packed layer, such as a gate and an up projection, are split apart."""
    return int(getattr(placement, "split_factor", 1))
