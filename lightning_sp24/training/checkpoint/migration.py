"""What the older formats left out. These values are those of their releases, and never change."""

from collections.abc import Mapping
from typing import Any

from lightning_sp24.training.options import Options

_RECIPE = {
    "sparse_from": 0.0,
    "longest_start": 1000,
    "gemms": None,
    "tail_from": None,
    "tail_gemms": None,
    "is_frozen": False,
    "masked_decay": 0.0,
    "pattern": "transposable",
    "calibrates": False,
    "forgets_pruned": False,
    "takes_attention": False,
}
_UNTIL_FORMAT_5: dict[str, dict[str, Any]] = {
    "sparse": {"sparse_from": 0.15, "masked_decay": 2e-4},
    "speedup": {
        "sparse_from": 0.2,
        "tail_from": 0.85,
        "masked_decay": 2e-4,
        "forgets_pruned": True,
    },
    "prune": {"sparse_from": 0.1, "is_frozen": True, "pattern": "rowwise", "calibrates": True},
    "keep": {"is_frozen": True},
}
_ALL_SPARSE = {"longest_start": 20, "gemms": "forward+dgrad+wgrad"}
_SPEEDUP = _ALL_SPARSE | {"sparse_from": 0.1, "tail_gemms": "dgrad+wgrad"}

_FIELDS_BY_FORMAT: dict[int, dict[str, dict[str, Any]]] = {
    2: {"run": {"calibration": None}, "layer": {"input_norms": None, "kept": None}},
    3: {"calibration": {"samples": {}}},
    5: {"run": {"teacher": None, "calibrates": False}},
    6: {"run": {"began_trained": False, "older_recipes": True}},
    7: {"calibration": {"stack_grams": {}, "stack_tokens": {}}},
    8: {
        "run": {"steps_taken": None, "sparse_operands": {}, "bystanders": []},
        "calibration": {"calls": {}},
    },
}


def to_current(stored: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Fills in what an older format lacks. Before format 8, the `options` named the recipe.

    Whatever is damaged is passed on, for the reader to name.
    """
    absent: dict[str, dict[str, Any]] = {"run": {}, "layer": {}, "calibration": {}}
    for since, additions in _FIELDS_BY_FORMAT.items():
        for part, fields in additions.items():
            absent[part] |= fields if stored["format"] < since else {}
    run = absent["run"] | dict(stored)
    if isinstance(run.get("calibration"), Mapping):
        run["calibration"] = absent["calibration"] | dict(run["calibration"])
    if isinstance(run.get("layers"), Mapping):
        run["layers"] = {
            name: _layer(entry, absent["layer"]) for name, entry in run["layers"].items()
        }
    return run | {"recipe": _recipe(run, options)}


def _layer(entry: object, absent: dict[str, Any]) -> object:
    if not isinstance(entry, Mapping):
        return entry
    layer = absent | dict(entry)
    if layer.get("trained") is None:
        layer["trained"] = True
    if layer.get("used") is False:  # its mask had been chosen, and not applied
        layer["mask"] = layer["previous_mask"] = None
    return layer


def _recipe(run: Mapping[str, Any], options: Options) -> dict[str, Any]:
    name = options.recipe or ("prune" if options.is_default and run.get("calibrates") else "sparse")
    values = _RECIPE | _UNTIL_FORMAT_5[name] | {"name": name}
    if run.get("older_recipes") or options.prunes_activations:
        return values
    if name == "speedup":
        is_trained = bool(run.get("began_trained"))
        form = {"tail_from": 0.0 if is_trained else 0.5, "takes_attention": not is_trained}
        return values | _SPEEDUP | form
    is_in_fp8 = name == "sparse" and options.converter.config.fp8 == "all"
    return values | _ALL_SPARSE if is_in_fp8 else values
