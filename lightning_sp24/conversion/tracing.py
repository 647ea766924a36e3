"""Reading what a module's method computes, where that depends on its submodules alone.

The method is run on stand-ins, and only if its code names nothing else: no flag, no global and no
closure. So it has no other branch, and no side effect that a replay would miss.
"""

import functools
import operator
from collections.abc import Callable, Container
from types import CodeType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_FUNCTIONS = (F.gelu, F.relu, F.silu, torch.relu)
_TORCH_NAMES = {"torch", "nn", "functional", "F", "gelu", "relu", "silu"}
# diffusers' FeedForward warns of further arguments, and a call with any is not replayed.
_DIFFUSERS_NAMES = {"len", "get", "deprecate"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Step:
    """A call, and the stand-in for its result. What it does not support raises `TypeError`."""

    __iadd__ = __imul__ = __bool__ = None  # type: ignore[assignment]

    def __init__(self, steps: list["Step"], function: Any, *inputs: "Step") -> None:
        if not all(isinstance(it, Step) for it in inputs):
            raise TypeError("it passes something other than a tensor")
        self._steps, self.function, self.inputs = steps, function, inputs
        steps.append(self)

    def __add__(self, other: "Step") -> "Step":
        return Step(self._steps, operator.add, self, other)

    def __mul__(self, other: "Step") -> "Step":
        return Step(self._steps, operator.mul, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _FUNCTIONS or len(args) != 1:
            raise TypeError("it calls a function that is no known activation")
        return Step(args[0]._steps, functools.partial(function, **kwargs or {}), *args)


class Assumptions:
    """What a trace rests on. Checking it all is two comparisons of lists."""

    def __init__(self) -> None:
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        for hooks in _HOOKS:
            self.expect(nn.modules.module, f"_global{hooks}", {})

    def expect(self, owner: object, name: str, value: Any) -> None:
        self._holders.append(vars(owner))
        self._keys.append(name)
        self._values.append(value)

    def skip(self, module: nn.Module) -> None:
        """It will not be called, so a call must do nothing but run its class's `forward`."""
        for hooks in _HOOKS:
            self.expect(module, hooks, {})
        for override in ("forward", "_compiled_call_impl"):
            self.expect(module, override, None)
        self._modules.append(module)
        self._classes.append(type(module))

    def hold(self) -> bool:
        return (
            list(map(dict.get, self._holders, self._keys)) == self._values
            and list(map(type, self._modules)) == self._classes
        )

    def hold_in_graph(self) -> bool:
        """The same in terms that Dynamo can trace, and so guard."""
        for holder, key, expected in zip(self._holders, self._keys, self._values, strict=True):
            found: Any = holder.get(key)
            if isinstance(expected, dict):
                if len(found) != len(expected) or any(
                    found.get(k) is not it for k, it in expected.items()
                ):
                    return False
            elif found != expected:
                return False
        return all(type(it) is kind for it, kind in zip(self._modules, self._classes, strict=True))


class Trace:
    """Raises `TypeError` or `AttributeError` for a method that it cannot vouch for."""

    def __init__(self, module: nn.Module, method: Any, entered: Container[nn.Module]) -> None:
        """It follows calls into the modules that are to be `entered`. Any other is one step."""
        self.steps: list[Step] = []
        self.assumptions, self._entered = Assumptions(), entered
        self.arguments = [Step([], None) for _ in range(method.__code__.co_argcount - 1)]
        for argument in self.arguments:
            argument._steps = self.steps
        self.result = self._run(module, method, *self.arguments)

    def _call(self, module: nn.Module, *inputs: Step) -> Step:
        is_idle_dropout = type(module) is nn.Dropout and module.p == 0
        if is_idle_dropout:
            self.assumptions.expect(module, "p", 0)
        if is_idle_dropout or type(module) is nn.Identity:
            self.assumptions.skip(module)
            return inputs[0]
        if module not in self._entered or "forward" in vars(module):
            return Step(self.steps, module, *inputs)
        if type(module).__call__ is not nn.Module.__call__:
            raise TypeError(f"a call of its {type(module).__name__} is more than a forward")
        self.assumptions.skip(module)
        return self._run(module, type(module).forward, *inputs)

    def _run(self, module: Any, method: Callable[..., Any], *inputs: Step) -> Step:
        self.assumptions.expect(module, "_modules", dict(module._modules))
        if method is nn.Sequential.forward:
            return functools.reduce(lambda x, child: self._call(child, x), module, *inputs)
        code, members = method.__code__, dict[str, Any]()
        is_diffusers = method.__module__.startswith("diffusers.")
        if code.co_freevars or any(isinstance(it, CodeType) for it in code.co_consts):
            raise TypeError("it has a closure")
        for name in code.co_names:
            if type(child := module._modules.get(name)) is nn.ModuleList:
                self.assumptions.expect(child, "_modules", dict(child._modules))
                members[name] = [functools.partial(self._call, it) for it in child]
            elif child:
                members[name] = functools.partial(self._call, child)
            elif any(vars(module).get(name) is it for it in _FUNCTIONS) or (
                is_diffusers and name == "approximate" and name in vars(module)
            ):
                members[name] = vars(module)[name]
                self.assumptions.expect(module, name, members[name])
            elif is_diffusers and name == "gelu" != method.__name__ and name not in vars(module):
                members[name] = functools.partial(self._run, module, type(module).gelu)
                self.assumptions.expect(module, name, None)
            elif name not in _TORCH_NAMES and not (is_diffusers and name in _DIFFUSERS_NAMES):
                raise TypeError(f"it uses `{name}`")
        if not isinstance(result := method(SimpleNamespace(**members), *inputs), Step):
            raise TypeError("it does not return one tensor")
        return result
