"""The facts that let our code run in place of a model's own, and whether they still hold."""

import operator
from collections.abc import Callable
from itertools import starmap
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from lightning_sp24.internals import pytorch


class Guards:
    """A list of facts, each a dictionary's item or a function's result, to check at every call."""

    def __init__(self) -> None:
        self._mappings: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._calls: list[tuple[Any, ...]] = []
        self._values: list[object] = []  # those of the items, then those of the calls

    def expect_item(self, mapping: dict[str, Any], key: str, value: object) -> None:
        """Expect `mapping.get(key)` to be `value`."""
        items = zip(self._mappings, self._keys, strict=True)
        if not any(other is mapping and name == key for other, name in items):
            self._values.insert(len(self._keys), value)
            self._mappings.append(mapping)
            self._keys.append(key)

    def pin(self, read: Callable[..., Any], *arguments: object) -> Any:
        """Return `read(*arguments)`, and expect it to stay the same."""
        value = read(*arguments)
        if (read, *arguments) not in self._calls:
            self._calls.append((read, *arguments))
            self._values.append(value)
        return value

    def pin_attribute(self, source: object, name: str) -> Any:
        """Return an attribute, or None if there is none, and expect it to stay the same."""
        if isinstance(getattr(source, name, None), int | float):
            return self.pin(_typed_attribute, source, name)[1]
        return self.pin(getattr, source, name, None)

    def pin_method(self, module: nn.Module, name: str) -> Any:
        """Return the class's function of that name, and expect the module not to override it."""
        self.expect_item(vars(module), name, None)
        return self.pin(class_attribute, module, name)

    def expect_plain_call(self, module: nn.Module) -> None:
        """Expect a call of the module to run its present `forward` alone: its class's, or ours."""
        for hooks in pytorch.CALL_HOOKS:
            self.expect_item(vars(module), hooks, {})
            self.expect_item(vars(nn.modules.module), f"_global{hooks}", {})
        forward = vars(module).get("forward")
        is_ours = full_name(forward).startswith("lightning_sp24.conversion.override.")
        self.expect_item(vars(module), "forward", forward if is_ours else None)
        self.expect_item(vars(module), pytorch.COMPILED_CALL, None)
        cls = self.pin_attribute(module, "__class__")
        self.pin_attribute(cls, "forward")
        self.pin_attribute(cls, "__call__")

    def hold(self) -> bool:
        if torch.compiler.is_compiling():  # the same, in terms that Dynamo can trace and so guard
            found = [self._mappings[i].get(key) for i, key in enumerate(self._keys)]
            found += [read(*arguments) for read, *arguments in self._calls]
            return all(map(_is_same, found, self._values))
        found = [*map(dict.get, self._mappings, self._keys), *starmap(operator.call, self._calls)]
        return found == self._values


def _is_same(found: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        same = all(found.get(key) is value for key, value in expected.items())
        return same and len(found) == len(expected)
    # Dynamo 2.11 can trace neither `==` on a Python module or a method, nor `is` on a list.
    has_identity = expected is None or isinstance(expected, ModuleType | MethodType)
    return found is expected if has_identity else found == expected


def _typed_attribute(source: object, name: str) -> tuple[type, object]:
    """An attribute with its type, so that no Parameter passes for the number it has replaced."""
    return type(value := getattr(source, name, None)), value


def class_attribute(module: nn.Module, name: str) -> Any:
    return getattr(module.__class__, name, None)  # Dynamo 2.11 does not guard `type(module)`


def unmixed_class(module: nn.Module) -> type[nn.Module]:
    """The class that a module had before we converted it, or FSDP2 sharded it."""
    mixers = ("lightning_sp24.", "torch.distributed.")
    return next(cls for cls in module.__class__.__mro__ if not cls.__module__.startswith(mixers))


def full_name(definition: Any) -> str:
    """Where a function or a class was written, whatever `functools.wraps` has made it claim."""
    definition = definition.__func__ if isinstance(definition, MethodType) else definition
    if isinstance(definition, FunctionType):
        return f"{definition.__globals__.get('__name__')}.{definition.__code__.co_qualname}"
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__name__', '')}"


def is_unpatched(cls: type, name: str = "forward") -> bool:
    """Whether a method is the one in its class's body, under none but its library's decorators."""
    definer = next(base for base in cls.__mro__ if name in vars(base))
    function = vars(definer)[name]
    decorators = f"{definer.__module__.partition('.')[0]}.", "kernels."  # transformers uses those
    while hasattr(function, "__wrapped__") and full_name(function).startswith(decorators):
        function = function.__wrapped__
    return type(function) is FunctionType and full_name(function) == f"{full_name(definer)}.{name}"
