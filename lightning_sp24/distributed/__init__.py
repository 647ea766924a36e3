"""Where weights live under each engine, and what ranks tell each other.

Each engine has a module, with its `WeightStore` and a `find_stores(wrapper, layers)`.
"""

from collections.abc import Collection

from torch import nn

from lightning_sp24.distributed import fsdp1, fsdp2, tensor_parallel, zero
from lightning_sp24.weights.store import WeightStore


def find_stores(wrapper: nn.Module, layers: Collection[nn.Module]) -> dict[nn.Module, WeightStore]:
    found: dict[nn.Module, WeightStore] = {}
    for engine in (tensor_parallel, fsdp1, fsdp2, zero):
        found |= engine.find_stores(wrapper, [layer for layer in layers if layer not in found])
    return {layer: found.get(layer) or WeightStore(layer) for layer in layers}


def reshard(wrapper: nn.Module) -> None:
    """Free the gathered weights that a pass without gradients leaves in place of the shards."""
    for engine in (fsdp1, fsdp2, zero):
        engine.reshard(wrapper)
