"""Where weights live under each engine, and what ranks tell each other.

An engine is a module with `find_stores(wrapper, layers)`, `reshard(wrapper)` and a `WeightStore`.
"""

from collections.abc import Collection

from torch import nn

from lightning_sp24.distributed import fsdp1, fsdp2
from lightning_sp24.weights.store import WeightStore

_ENGINES = fsdp1, fsdp2


def find_stores(wrapper: nn.Module, layers: Collection[nn.Module]) -> dict[nn.Module, WeightStore]:
    found: dict[nn.Module, WeightStore] = {}
    for engine in _ENGINES:
        found |= engine.find_stores(wrapper, layers)
    return {layer: found.get(layer) or WeightStore(layer) for layer in layers}


def reshard(wrapper: nn.Module) -> None:
    """Free the gathered weights that a pass without gradients leaves to stand in for the shards."""
    for engine in _ENGINES:
        engine.reshard(wrapper)
