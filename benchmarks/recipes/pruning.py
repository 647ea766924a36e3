"""The settings that both studies of fine-tuning compare."""

from collections.abc import Mapping
from typing import Any

from benchmarks.recipes.runs import Setting
from lightning_sp24 import Phase

OPTIONS: dict[str, Mapping[str, Any] | None] = {
    "dense": None,
    "speedup": {"recipe": "speedup"},
    "speedup, FP8": {"recipe": "speedup", "fp8": "all"},
    "fixed magnitude": {"schedule": [Phase(0, "dense", mask_interval=None)], "pattern": "rowwise"},
    "prune": {"recipe": "prune"},
    "distilled": {"recipe": "prune", "distill": True},
}


def setting(name: str, learning_rate: float, pruned_layers: str) -> Setting:
    """A setting by its name. "speedup" prunes no layer, and so chooses its own."""
    options = OPTIONS[name]
    if options and options.get("recipe") != "speedup":
        options = {**options, "layers": pruned_layers}
    return Setting(learning_rate, options)
