"""Replacing a method of one module, in a way that copies, pickles and Dynamo all get right."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

_ATTRIBUTE = "_sp24_override"


class Override:
    """A callable in place of a module's method. A copy or a pickle runs the module's own code."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name, self._patch = module, name, vars(module).get(name)
        self._attributes = {
            name: MethodType(_wrapper(getattr(type(module), name)), module),
            _ATTRIBUTE: self,
            "__getstate__": self._state_of_module,
            "_replicate_for_data_parallel": self._replica_of_module,
        }
        vars(module).update(self._attributes)

    @staticmethod
    def of(module: nn.Module) -> "Override | None":
        return vars(module).get(_ATTRIBUTE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def call_own(self, *args: Any, **kwargs: Any) -> Any:
        if self._patch is not None:
            return self._patch(*args, **kwargs)
        return getattr(type(self._module), self._name)(self._module, *args, **kwargs)

    def remove(self) -> None:
        self.drop_from(vars(self._module))

    def _state_of_module(self) -> dict[str, Any]:
        return self.drop_from(dict(type(self._module).__getstate__(self._module)))

    def _replica_of_module(self) -> nn.Module:
        replica = type(self._module)._replicate_for_data_parallel(self._module)
        self.drop_from(vars(replica))
        return replica

    def drop_from(self, state: dict[str, Any]) -> dict[str, Any]:
        for name, attribute in self._attributes.items():
            if state.get(name) is attribute:
                del state[name]
        if self._patch is not None:
            state.setdefault(self._name, self._patch)
        return state


@functools.cache
def _wrapper(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make one function for a whole class, as Dynamo would compile anew for each block's own."""

    @functools.wraps(method)
    def overridden(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (override := getattr(self, _ATTRIBUTE, None)) is None:  # another tool has kept this
            return method(self, *args, **kwargs)
        return override(*args, **kwargs)

    return overridden
