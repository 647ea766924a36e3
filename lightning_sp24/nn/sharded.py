"""Recognising what FSDP has sharded."""

import sys

from torch import nn


# A model can hold none of these types before its module is imported, and that import is slow.
def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp_class(cls: type) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and issubclass(cls, module.FSDPModule)


def is_fsdp1(layer: nn.Module) -> bool:
    module = sys.modules.get("torch.distributed.fsdp")
    return module is not None and isinstance(layer, module.FullyShardedDataParallel)


def unsharded_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that a module had before it was passed to `fully_shard`."""
    return cls.__bases__[-1] if is_fsdp_class(cls) else cls
