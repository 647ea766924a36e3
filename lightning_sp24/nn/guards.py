"""The facts that let our code run in place of a model's own, and whether they still hold."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from lightning_sp24.internals import pytorch


class Guards:
    """Facts, each a dictionary's item or a function's result, to check at every call.

    They are written out as one expression. Dynamo would guard each entry of a table of facts, which
    made a compiled decoding step wait for the CPU. Here it guards the code, and each object once.
    """

    def __init__(self) -> None:
        self._facts: dict[str, None] = {}
        self._objects: list[object] = []
        self._check = _function_of("True")

    def hold(self) -> bool:
        return self._check(self._objects)

    def expect_item(self, mapping: dict[str, Any], key: str, value: object) -> None:
        """Expect `mapping.get(key)` to be `value`."""
        self._expect(f"{self._name(mapping)}.get({key!r})", value)

    def pin(self, read: Callable[..., Any], *arguments: object) -> Any:
        """Return `read(*arguments)`, and expect it to stay the same."""
        call = f"{self._name(read)}({', '.join(map(self._name, arguments))})"
        self._expect(call, value := read(*arguments))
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

    def _expect(self, found: str, value: object) -> None:
        if isinstance(value, dict):
            self._add(f"len({found}) == {len(value)}" if value else f"{found} == {{}}")
            for key, entry in value.items():
                self._add(f"{found}.get({key!r}) is {self._name(entry)}")
        else:
            # Dynamo 2.11 can trace neither `==` on a Python module or a method, nor `is` on a list.
            has_identity = value is None or isinstance(value, ModuleType | MethodType)
            self._add(f"{found} {'is' if has_identity else '=='} {self._name(value)}")

    def _add(self, fact: str) -> None:
        self._facts[fact] = None
        self._check = _function_of(" and ".join(self._facts))

    def _name(self, value: object) -> str:
        if value is None or type(value) in (bool, str):
            return repr(value)
        if not any(known is value for known in self._objects):
            self._objects.append(value)
        return f"objects[{[known is value for known in self._objects].index(True)}]"


@functools.cache  # so that blocks of one kind share their code, and so their compiled graph
def _function_of(expression: str) -> Callable[[list[object]], bool]:
    return eval(f"lambda objects: {expression}")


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
