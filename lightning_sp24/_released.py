"""The names under which released versions pickled things that have moved or changed since."""

import importlib
import sys
from typing import Any

from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.weights.sparse_weight import SparseWeight

_MOVED = {
    **{
        f"nn.{name}": f"conversion.{name}"
        for name in ("convert", "inference", "lora", "merge_guard", "report", "selection")
    },
    "nn.products": "_released",
    "nn.state": "_released",
    "training.history": "training.metrics.history",
    "training.padding": "pruning.padding",
    "training.state_dicts": "nn.state_dict",
    "usage": "ops.usage",
}


class Products:
    """Holds `weight_grad` and `fp8`."""


class LayerState:
    """Turns into a `SparseWeight` as it is unpickled, and learns its orientation from its layer."""

    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        options = (old[key] for key in ("target", "rule", "gradient", "backend"))
        config = LayerConfig(*options, **vars(old["products"]), enabled=old["enabled"])  # type: ignore[misc]
        self.__class__ = SparseWeight
        self.__init__(config, old["usage"], old["mask"], old["known_used"])


for _old, _new in _MOVED.items():
    sys.modules[f"lightning_sp24.{_old}"] = importlib.import_module(f"lightning_sp24.{_new}")
