"""What the pickles of released versions name, and has moved or changed since."""

import importlib
import sys
from collections import namedtuple
from dataclasses import dataclass
from typing import Any, Self

import torch

from lightning_sp24 import ops
from lightning_sp24.core import config
from lightning_sp24.training import recipes
from lightning_sp24.weights import layer_state
from lightning_sp24.weights.store import is_transposed

_MOVED = {
    **{
        f"nn.{name}": f"conversion.{name}"
        for name in ("convert", "merge_guard", "report", "selection")
    },
    "autograd.config": "_released",
    "conversion.inference": "serving.inference",
    "conversion.lora": "pruning.lora",
    "nn.inference": "serving.inference",
    "nn.packed": "serving.packed",
    "nn.packed_experts": "serving.packed_experts",
    "nn.products": "_released",
    "nn.state": "_released",
    "nn.state_dict": "_released",
    "pruning.observer": "pruning.in_run.observer",
    "pruning.saved": "pruning.in_run.saved",
    "training.history": "training.metrics.history",
    "training.metrics.switches": "_released",
    "training.padding": "pruning.padding",
    "training.state_dicts": "_released",
    "usage": "ops.usage",
    "weights.sparse_weight": "_released",
}


class LayerConfig(config.LayerConfig):
    """The older tuple, with six more fields: the first was `enabled`, the fourth fp8="all"."""

    enabled: bool

    def __new__(cls, *fields: Any) -> Self:
        options: Any = *fields[:5], "all" if any(fields[9:10]) else fields[5]
        self = super().__new__(cls, *options)
        self.enabled = all(fields[6:7])
        return self


@dataclass
class SparseWeight:
    config: LayerConfig
    usage: Any
    mask: torch.Tensor | None = None
    known_used: bool = False

    def unpickled_in(self, layer: Any) -> layer_state.LayerState:
        current = config.LayerConfig(*self.config)
        gemms = current.gemms(self.config.enabled)
        state = layer_state.LayerState(current, gemms, is_transposed(layer), self.usage)
        if self.mask is not None and gemms.masks_weight:  # a run's, over the unmasked weight
            ops.apply_mask_(layer.matrix.detach(), self.mask, current.backend)
        # Its hook masked the state dict.
        for key, hook in list(getattr(layer, "parent", layer)._state_dict_hooks.items()):
            if hook is _mask_entry:
                del getattr(layer, "parent", layer)._state_dict_hooks[key]
        return state


class Products:
    """Holds `weight_grad` and `fp8`."""


class LayerState(SparseWeight):
    def __setstate__(self, old: dict[str, Any]) -> None:
        fields = old | vars(old["products"])
        names = "target", "rule", "gradient", "backend", "weight_grad", "fp8", "enabled"
        self.config = LayerConfig(*(fields[name] for name in names))
        self.usage, self.mask = old["usage"], old["mask"]


def _mask_entry(*_: object) -> None:
    """A state dict's hook, which is dropped as its layer is unpickled."""


Switch = namedtuple("Switch", "step before after")  # the losses in a summary
vars(recipes)["_growing_decay"] = None  # in the recipe that a callback held, and no longer reads
for _old, _new in _MOVED.items():
    sys.modules[f"lightning_sp24.{_old}"] = importlib.import_module(f"lightning_sp24.{_new}")
