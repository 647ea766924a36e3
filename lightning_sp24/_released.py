"""Names that released versions pickled or offered, and that have moved or changed since."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from lightning_sp24.backends import noise
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights import layer_state

_MOVED = {
    **{
        f"nn.{name}": f"conversion.{name}"
        for name in ("convert", "inference", "lora", "merge_guard", "report", "selection")
    },
    "autograd.config": "core.config",
    "weights.sparse_weight": "_released",
    "nn.products": "_released",
    "nn.state": "_released",
    "pruning.observer": "pruning.in_run.observer",
    "pruning.saved": "pruning.in_run.saved",
    "training.history": "training.metrics.history",
    "training.padding": "pruning.padding",
    "training.state_dicts": "nn.state_dict",
    "usage": "ops.usage",
}


SparseWeight = layer_state.LayerState


@dataclass(frozen=True)
class Products:
    weight_grad: str = "exact"
    fp8: bool = False


def use_products(self: SparseLayer, products: Products) -> None:
    checked = LayerConfig.parse(*self.sp24.config[:4], products.weight_grad, products.fp8)
    self.sp24.configure(weight_grad=checked.weight_grad, fp8=checked.fp8)
    if checked.weight_grad == "mvue":
        noise.restart(self.weight.device)


class LayerState:
    """Turns into a `LayerState` as it is unpickled, and learns its orientation from its layer."""

    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        options = (old[key] for key in ("target", "rule", "gradient", "backend"))
        config = LayerConfig(*options, **vars(old["products"]), enabled=old["enabled"])  # type: ignore[misc]
        self.__class__ = SparseWeight
        self.__init__(config, old["usage"], old["mask"], old["known_used"])


SparseLayer.use_products = use_products  # type: ignore[attr-defined]
for _old, _new in _MOVED.items():
    sys.modules[f"lightning_sp24.{_old}"] = importlib.import_module(f"lightning_sp24.{_new}")
