"""Telling whether a subclass of nn.Linear computes exactly what nn.Linear does.

Comparing outputs would not do: a LoRA-like layer starts as the plain one, and dropout hides in
evaluation. So its `forward` must be unable to read any state, and is then run on symbols.
"""

import builtins
import dis
import inspect
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.packed_base import PackedMatrix

_MAY_DEFINE = {"__init__", "__repr__", "extra_repr", "forward", "reset_parameters"}
_MAY_DEFINE |= {"__annotate_func__"}  # which Python 3.14 adds
_ATTRIBUTES = {"weight", "bias", "T", "mT", "t", "transpose", "matmul", "add", "linear"}
_ATTRIBUTES |= {"nn", "functional", "Linear", "forward"}
_GLOBALS = (torch, nn, F, F.linear, torch.matmul, super)
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")

# Every step that a plain linear map may take, and its result.
_STEPS: dict[tuple[object, ...], str] = {
    ("t", "W"): "Wt",
    **{("transpose", "W", *axes): "Wt" for axes in ((0, 1), (1, 0), (-1, -2), (-2, -1))},
    ("matmul", "x", "Wt"): "xWt",
    ("linear", "x", "W"): "xWt",
    ("linear", "x", "W", None): "xWt",
    ("linear", "x", "W", "b"): "xWt+b",
    ("add", "xWt", "b"): "xWt+b",
    ("add", "b", "xWt"): "xWt+b",
}


def is_plain_linear(layer: nn.Module, cls: type) -> bool:
    """Whether `layer`, as an instance of `cls`, is certain to compute `x @ weight.T + bias`."""
    added = [base for base in cls.__mro__ if base not in nn.Linear.__mro__]
    return (
        issubclass(cls, nn.Linear)
        and type(cls) is type  # conversion derives a class from it
        and _holds_only_weight_and_bias(layer)
        and all(_is_harmless(name, it, cls) for base in added for name, it in vars(base).items())
        and _is_affine(cls, has_bias=layer._parameters["bias"] is not None)
    )


def _holds_only_weight_and_bias(layer: Any) -> bool:
    if layer._buffers or layer._modules or layer._parameters.keys() != {"weight", "bias"}:
        return False
    if (weight := layer._parameters["weight"]) is None or is_lazy(weight):
        return False
    is_flattened = weight.dim() == 1  # by FSDP1
    return is_flattened or weight.shape == (layer.out_features, layer.in_features)


def _is_harmless(name: str, member: object, cls: type) -> bool:
    if name == "forward":
        return isinstance(member, FunctionType) and _reads_no_state(member, cls)
    if isinstance(member, FunctionType) and any("hook" in n for n in member.__code__.co_names):
        return False
    if name in _MAY_DEFINE:
        return True
    if name.startswith("__"):  # Python's own entries in a class are not functions
        return name != "__slots__" and not (callable(member) or isinstance(member, classmethod))
    return name not in _ATTRIBUTES and not any(
        hasattr(ours, name) for ours in (SparseLayer, PackedMatrix)
    )


def _reads_no_state(forward: FunctionType, cls: type) -> bool:
    """Whether it can reach only its input, the weight, the bias and a few functions of torch."""
    code, scope = forward.__code__, vars(builtins) | forward.__globals__
    takes_more = code.co_argcount != 2 or code.co_kwonlyargcount or _takes_any_arguments(code)
    if takes_more or code.co_exceptiontable or any(isinstance(c, CodeType) for c in code.co_consts):
        return False
    reached = [None if it == CellType() else it.cell_contents for it in forward.__closure__ or ()]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            reached.append(scope.get(instruction.argval))
        elif instruction.opcode in dis.hasname and not (
            instruction.opname in _READS_ATTRIBUTE and instruction.argval in _ATTRIBUTES
        ):
            return False
    return set(map(id, reached)) <= set(map(id, (*_GLOBALS, *cls.__mro__)))


def _takes_any_arguments(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))


def _is_affine(cls: type, has_bias: bool) -> bool:
    blank: Any = object.__new__(cls)
    vars(blank).update(weight=_Symbol("W"), bias=_Symbol("b") if has_bias else None)
    try:
        return blank.forward(_Symbol("x")).name == ("xWt+b" if has_bias else "xWt")
    except Exception:  # the user's code has left the known steps
        return False


def _step(operation: str) -> Callable[..., "_Symbol"]:
    def take(*operands: object) -> "_Symbol":
        names = (it.name if isinstance(it, _Symbol) else it for it in operands)
        return _Symbol(_STEPS[operation, *names])

    return take


class _Symbol:
    """Stands in for a tensor, and raises at any operation that is not in `_STEPS`."""

    def __init__(self, name: str) -> None:
        self.name = name

    t = _step("t")
    T = mT = property(t)
    transpose = _step("transpose")
    matmul = __matmul__ = _step("matmul")
    add = __add__ = _step("add")
    # Otherwise a branch on a tensor's values would go one way unnoticed.
    __bool__: Any = _step("bool")
    __eq__: Any = _step("eq")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> "_Symbol":
        named = dict(kwargs or {})
        rest = [named.pop(name) for name in ("input", "weight", "bias") if name in named]
        return _step(function.__name__)(*args, *rest, *named)
