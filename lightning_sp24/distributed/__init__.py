"""Where weights live under each engine, and what ranks tell each other.

An engine is a module with `find_stores(wrapper, layers)`, `reshard(wrapper)` and a `WeightStore`.
"""

from collections.abc import Collection

from torch import nn

from lightning_sp24.distributed import fsdp1, fsdp2, tensor_parallel, zero
from lightning_sp24.weights.store import WeightStore

_ENGINES = tensor_parallel, fsdp1, fsdp2, zero


def find_stores(wrapper: nn.Module, layers: Collection[nn.Module]) -> dict[nn.Module, WeightStore]:
    found: dict[nn.Module, WeightStore] = {}
    for engine in _ENGINES:
        found |= engine.find_stores(wrapper, [it for it in layers if it not in found])
    return {layer: found.get(layer) or WeightStore(layer) for layer in layers}


def reshard(wrapper: nn.Module) -> None:
    """Free the gathered weights that a pass without gradients leaves to stand in for the shards."""
    for engine in _ENGINES:
        engine.reshard(wrapper)
