"""Telling whether a subclass of nn.Linear computes what nn.Linear does, but for a cast.

Comparing outputs would not do: a LoRA-like layer starts as the plain one, and dropout hides in
evaluation. So `forward` is run where all that it can reach is a symbol, and anything else raises.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, SimpleNamespace

import torch
from torch import nn

from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.packed_base import PackedMatrix

_RESERVED = {*dir(SparseLayer), *dir(PackedMatrix), "weight", "bias"}
_RESERVED -= {"__init__", "__repr__", "extra_repr", "forward", "__annotate_func__"}
_KEYWORDS = ("input", "weight", "bias", "dtype")

# Every step that a linear map may take, and its result.
_STEPS: dict[tuple[object, ...], str] = {
    **{("cast", name, *to): name for name in ("W", "Wt", "b") for to in ((), ("x",), ("dtype",))},
    **{("transpose", "W", *axes): "Wt" for axes in ((), (0, 1), (1, 0), (-1, -2), (-2, -1))},
    ("dtype", "x"): "dtype",
    ("matmul", "x", "Wt"): "xWt",
    ("linear", "x", "W"): "xWt",
    ("linear", "x", "W", None): "xWt",
    ("linear", "x", "W", "b"): "xWt+b",
    ("add", "xWt", "b"): "xWt+b",
    ("add", "b", "xWt"): "xWt+b",
}


def _step(operation: str) -> Callable[..., "_Symbol"]:
    def take(*operands: object, **named: object) -> "_Symbol":
        operands += tuple(named[key] for key in sorted(named, key=_KEYWORDS.index))
        names = (value.term if isinstance(value, _Symbol) else value for value in operands)
        casts = {value.is_cast for value in operands if isinstance(value, _Symbol)}
        # A sum of two dtypes has the wider one, and a second cast keeps the first one's rounding.
        if (operation == "add" and len(casts) > 1) or (operation == "cast" and any(casts)):
            raise TypeError(operation)
        return _Symbol(_STEPS[operation, *names], operation == "cast" or any(casts))

    return take


@dataclass(frozen=True, eq=False)
class _Symbol:
    """Takes a tensor's place, and raises at any operation that is not in `_STEPS`."""

    term: str
    is_cast: bool = False

    t = transpose = _step("transpose")
    T = mT = property(t)
    dtype = property(_step("dtype"))
    to = type = type_as = bfloat16 = half = float = _step("cast")
    matmul = __matmul__ = _step("matmul")
    add = __add__ = _step("add")
    __bool__ = __eq__ = _step("branch")  # type: ignore[assignment]


@dataclass(frozen=True)
class _Layer:
    weight: _Symbol
    bias: _Symbol | None


_TORCH = SimpleNamespace(**{name: _step(name) for name in ("add", "linear", "matmul", "transpose")})
_TORCH.nn = _TORCH.functional = _TORCH
_GLOBALS = {id(module): _TORCH for module in (torch, nn, nn.functional)}
_GLOBALS |= {id(nn.functional.linear): _TORCH.linear, id(torch.matmul): _TORCH.matmul}


def is_plain_linear(layer: nn.Module, cls: type) -> bool:
    """Whether `layer`, as an instance of `cls`, is sure to be no more than a linear map."""
    added = [vars(base) for base in cls.__mro__ if base not in nn.Linear.__mro__]
    overrides = [members[name] for members in added for name in members.keys() & _RESERVED]
    has_code = any(callable(part) or isinstance(part, classmethod | property) for part in overrides)
    return (
        type(cls) is type  # conversion derives a class from it
        and not has_code
        and layer._parameters.keys() == {"weight", "bias"}
        and _output(layer).term in ("xWt", "xWt+b")
    )


def casts_weight(layer: nn.Module) -> bool:
    """Whether the layer's own `forward` multiplies in its input's dtype, whatever the weight's."""
    return _output(layer).is_cast


def ignores_bias(layer: nn.Module) -> bool:
    """Whether the layer has a bias that its own `forward` does not add."""
    return _output(layer).term == "xWt" and layer._parameters.get("bias") is not None


def _output(layer: nn.Module) -> _Symbol:
    cls = getattr(layer, "dense_class", type(layer))
    forwards = [vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)]
    bias = None if layer._parameters.get("bias") is None else _Symbol("b")
    try:
        output = _run(forwards, _Layer(_Symbol("W"), bias), _Symbol("x"))
    except Exception:  # the user's code has left the known steps
        output = None
    return output if isinstance(output, _Symbol) else _Symbol("unknown")


def _run(forwards: list[FunctionType], layer: _Layer, input: _Symbol) -> object:
    """Calls the first of a class's `forwards` without its globals, closure and builtins."""
    forward, *inherited = forwards
    code, parent = forward.__code__, SimpleNamespace(forward=partial(_run, inherited, layer))
    if code.co_exceptiontable or len(inspect.signature(forward).parameters) != 2:
        return None
    known = (item for item in forward.__globals__.items() if id(item[1]) in _GLOBALS)
    scope = {name: _GLOBALS[id(value)] for name, value in known}
    cells = (CellType(object) if name == "__class__" else CellType() for name in code.co_freevars)
    builtins = {"__builtins__": {"super": lambda: parent}}
    return FunctionType(code, scope | builtins, closure=tuple(cells))(layer, input)
