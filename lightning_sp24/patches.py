"""Wrapping a method of one object for a while, where a library offers no hook."""

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """Until it is removed, `target.name(...)` calls `wrapper(original, ...)`."""

    def __init__(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._original = getattr(target, name)
        functools.update_wrapper(self, self._original, updated=())
        self._target, self._name, self._earlier = target, name, vars(target).get(name)
        self._wrapper: Callable[..., Any] | None = wrapper
        vars(target)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._wrapper is None:
            return self._original(*args, **kwargs)
        return self._wrapper(self._original, *args, **kwargs)

    def remove(self) -> None:
        self._wrapper = None  # for whoever has wrapped it since
        attributes = vars(self._target)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._earlier is not None:
                attributes[self._name] = self._earlier
