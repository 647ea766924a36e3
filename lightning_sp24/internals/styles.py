"""Reading how torch and transformers have prepared a layer for tensor parallelism.

Neither keeps its style on the layer, so it is found in the closures of their functions.
"""

import functools
from types import CellType
from typing import Any, NamedTuple

from torch import nn

_STYLES = ("ColwiseParallel", "RowwiseParallel")


class Style(NamedTuple):
    """All that a plain column-wise or row-wise style does around the layer's own forward."""

    input_layout: Any
    output_layout: Any
    gives_local: bool


def style_of(layer: nn.Module) -> Style | None:
    """The layer's tensor-parallel style, or None if anything else runs with the layer."""
    before, after = list(layer._forward_pre_hooks.values()), list(layer._forward_hooks.values())
    if is_transformers_forward(layer):
        style = _cells(vars(layer)["forward"])["self"].cell_contents
        if before or after or type(style).__name__ not in _STYLES:
            return None
        return Style(style.input_layouts, style.output_layouts, style.use_local_output)
    if "forward" in vars(layer) or len(before) != 1 or len(after) != 1:
        return None
    inputs, outputs = _arguments(before[0], "input"), _arguments(after[0], "output")
    return Style(inputs[0][0], outputs[0][0], outputs[1]) if inputs and outputs else None


def is_transformers_forward(layer: nn.Module) -> bool:
    """Whether transformers' `tp_plan` has wrapped the layer's own forward, and nothing else has."""
    forward = vars(layer).get("forward")
    cells = _cells(forward)
    if not (cells.keys() >= {"original_forward", "self"} and forward.__name__ == "tp_forward"):  # type: ignore[union-attr]
        return False
    inner = cells["original_forward"].cell_contents
    is_bound = getattr(inner, "__self__", None) is layer
    return is_bound or getattr(inner, "func", None) is _forward_of_class


def follow_class(layer: nn.Module) -> None:
    """Makes transformers' wrapper call the present class's forward, and not the dense one."""
    if is_transformers_forward(layer):
        cell = _cells(vars(layer)["forward"])["original_forward"]
        cell.cell_contents = functools.partial(_forward_of_class, layer)


def _forward_of_class(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _arguments(hook: object, side: str) -> tuple[Any, ...]:
    """The arguments with which one of torch's styles prepares a layer's input or output."""
    cell = _cells(hook).get(f"{side}_fn")
    prepare = None if cell is None else cell.cell_contents
    names = [f"{style}._prepare_{side}_fn" for style in _STYLES]
    is_torchs = isinstance(prepare, functools.partial) and (
        getattr(prepare.func, "__qualname__", "") in names
        and prepare.func.__module__.startswith("torch.")
    )
    return prepare.args if is_torchs else ()  # type: ignore[union-attr]


def _cells(function: Any) -> dict[str, CellType]:
    if not (closure := getattr(function, "__closure__", None)):
        return {}
    return dict(zip(function.__code__.co_freevars, closure, strict=True))
