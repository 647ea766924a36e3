"""Reading what a module's method computes, by running its code on proxies.

The code may use only the instructions listed here, which change no object and cannot tell two
tensors apart. All that it reads becomes a guard. While those hold it has no other branch, and no
side effect that a replay would miss.
"""

import dis
import inspect
import operator
import re
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from lightning_sp24.conversion import blocks
from lightning_sp24.conversion.lora import base_of
from lightning_sp24.nn.guards import Guards, class_attribute, full_name, is_unpatched
from lightning_sp24.nn.known_activations import identify
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.packed_base import PackedMatrix

_CONSTANTS = (bool, float, int, str, type(None))
_INSTRUCTIONS = re.compile(
    r"LOAD_(ATTR|CONST|FAST.*|GLOBAL|METHOD|SMALL_INT)|STORE_FAST.*|BINARY_(OP|SUBSCR)|COMPARE_OP"
    r"|(PRE)?CALL(_KW)?|KW_NAMES|PUSH_NULL|RETURN_(CONST|VALUE)|BUILD_TUPLE|UNPACK_SEQUENCE"
    r"|(POP_)?JUMP_.*|NOT_TAKEN|TO_BOOL|UNARY_NOT|(FOR|GET|POP)_ITER|END_FOR"
    r"|COPY|EXTENDED_ARG|NOP|POP_TOP|RESUME|SWAP"
)
# The classes that are called instead of read. They never return None, and change no other module.
_CALLED = re.compile(
    r"torch\.nn\.modules\.(?!container|.*Identity).*|transformers\.activations\..*"
    r"|(diffusers|timm|transformers)\..*(Conv1D|DropPath|LayerScale|Norm)"
)


def _refuse(*_: object) -> NoReturn:
    raise TypeError("it tests a tensor or a module, or changes one in place")


def left_half(x: Tensor) -> Tensor:
    return x.chunk(2, -1)[0]


def right_half(x: Tensor) -> Tensor:
    return x.chunk(2, -1)[1]


class Step:
    """A call, and the proxy for the tensor that it returns."""

    __bool__ = __eq__ = __iadd__ = __imul__ = _refuse
    __hash__ = object.__hash__

    def __init__(self, steps: list["Step"], function: Any, *inputs: "Step") -> None:
        if not all(isinstance(source, Step) for source in inputs):
            raise TypeError("it passes something other than a tensor")
        self._steps, self.function, self.inputs = steps, function, inputs
        steps.append(self)

    def __getattr__(self, name: str) -> NoReturn:
        raise TypeError(f"it uses a tensor's `{name}`")

    def __add__(self, other: "Step") -> "Step":
        return Step(self._steps, operator.add, self, other)

    def __mul__(self, other: "Step | float") -> "Step":
        if isinstance(other, int | float):
            return Step(self._steps, partial(operator.mul, other), self)
        return Step(self._steps, operator.mul, self, other)

    __rmul__ = __mul__

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Step", "Step"]:
        if (chunks, dim) != (2, -1):
            raise TypeError("it uses a tensor's `chunk`")
        return Step(self._steps, left_half, self), Step(self._steps, right_half, self)


class Trace:
    """The steps of a method that is given tensors. It raises for code that it cannot vouch for."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.steps: list[Step] = []
        self.guards = Guards()
        patch: Any = vars(module).get(name)  # Liger binds its `forward` to each MLP
        is_bound = getattr(patch, "__self__", None) is module
        is_known = patch is None or (is_bound and blocks.description(patch) is not patch)
        if not is_known or "__getstate__" in vars(module):
            raise TypeError("another tool has replaced it")
        method = patch.__func__ if patch else self.guards.pin(class_attribute, module, name)
        self.arguments = [Step(self.steps, None) for _ in range(method.__code__.co_argcount - 1)]
        self.steps.clear()
        self.result: Step = self._run(module, method, *self.arguments)
        if not isinstance(self.result, Step):
            raise TypeError("it does not return one tensor")

    def _run(self, module: nn.Module, method: Any, *args: Any, **kwargs: Any) -> Any:
        if type(method) is not FunctionType:
            raise TypeError("it is not a plain function")
        self.guards.pin_attribute(method, "__code__")  # which reloading in a notebook replaces
        method, names = blocks.description(method), {}
        for instruction in dis.get_instructions(method):
            opname, name = instruction.opname, instruction.argval
            if not _INSTRUCTIONS.fullmatch(opname):
                raise TypeError(f"it uses Python's {opname}")
            if opname == "LOAD_GLOBAL":
                names[name] = self._proxy(name, value := method.__globals__.get(name))
                self.guards.expect_item(method.__globals__, name, value)
        for name in method.__code__.co_names:
            is_variable = name in names and isinstance(names[name], _CONSTANTS)
            if is_variable or name.startswith("__"):
                raise TypeError(f"it uses `{name}`")
        defaults = method.__defaults__ and self.guards.pin_attribute(method, "__defaults__")
        defaults = tuple(self._proxy("a default", value) for value in defaults or ())
        function = FunctionType(method.__code__, names, argdefs=defaults)
        return function(self._proxy("self", module), *args, **kwargs)

    def _proxy(self, name: str, value: Any) -> Any:
        """What the code gets for a value: the constant itself, or an object that reports to us."""
        if type(value) in _CONSTANTS:
            return value
        if type(value) is nn.ModuleList:
            return self._entries(value)
        if not isinstance(value, nn.Module | ModuleType) and identify(value, self.guards) is None:
            raise TypeError(f"it uses `{name}`")
        members = {
            "__getattr__": lambda _, attribute: self._read(value, attribute),
            "__call__": lambda _, *args, **kwargs: self._call(value, *args, **kwargs),
            "__iter__": lambda _: iter(self._entries(value)),
        }
        return type(name, (), members | {"__bool__": _refuse, "__eq__": _refuse})()

    def _entries(self, container: Any) -> tuple[Any, ...]:
        if type(container).__iter__ not in (nn.ModuleList.__iter__, nn.Sequential.__iter__):
            raise TypeError(f"it loops over a {type(container).__name__}")
        return tuple(self._proxy("entry", entry) for entry in self.guards.pin(list, container))

    def _read(self, source: Any, name: str) -> Any:
        if name == "training":  # the mode that has to be fast, whichever the model is in now
            self.guards.expect_item(vars(source), name, True)
            return True
        inherited = inspect.getattr_static(type(source), name, None)
        if isinstance(inherited, FunctionType) and name not in vars(source):
            return partial(self._run, source, self.guards.pin_method(source, name))
        if hasattr(inherited, "__get__") or not hasattr(source, name):
            raise TypeError(f"it uses `{name}`")
        if name not in vars(source).get("_modules", ()):
            return self._proxy(name, self.guards.pin_attribute(source, name))
        # Cheaper at each call than `Module.__getattr__`: the children, and that nothing hides one.
        self.guards.expect_item(vars(source), "_modules", dict(source._modules))
        self.guards.pin_method(source, name)
        return self._proxy(name, getattr(source, name))

    def _call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(callee, nn.Module):
            if not kwargs.keys() <= {"approximate", "inplace"}:
                raise TypeError("it passes a tensor by keyword")
            return Step(self.steps, partial(callee, **kwargs), *args)
        cls = type(callee)
        if cls.__call__ is not nn.Module.__call__:
            raise TypeError(f"a call of its {cls.__name__} is more than a forward")
        if cls is nn.Dropout and is_unpatched(cls) and callee.p == 0:
            self.guards.pin_attribute(callee, "p")
            self.guards.expect_plain_call(callee)
            return args[0]
        is_leaf = _CALLED.fullmatch(full_name(cls)) and is_unpatched(cls) and not callee._modules
        is_ours = cls.forward is SparseLayer.forward or isinstance(callee, PackedMatrix)
        if (is_leaf or is_ours or base_of(callee) is not callee) and len(args) == 1 and not kwargs:
            return Step(self.steps, callee, *args)
        if "forward" in vars(callee):
            raise TypeError(f"the forward of its {cls.__name__} has been replaced")
        self.guards.expect_plain_call(callee)
        return self._run(callee, cls.forward, *args, **kwargs)
