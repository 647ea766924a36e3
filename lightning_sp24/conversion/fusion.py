"""Finding the MLPs in a model's code, and running each as a `FusedMlp` while a run lasts."""

import contextlib
import inspect
import operator
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import activations
from lightning_sp24.conversion.tracing import Step, Trace
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.mlp import FusedMlp
from lightning_sp24.weights.store import features

# BERT and its relatives split an MLP over two modules, and join them in the second of these.
_METHODS = ("forward", "feed_forward_chunk")


class FusedMethod:
    """Stands in for a module's method, which still gets the calls that the trace does not cover."""

    def __init__(self, module: nn.Module, name: str, trace: Trace) -> None:
        self._module, self._name, self._method = module, name, getattr(type(module), name)
        self._assumptions, self._arity = trace.assumptions, len(trace.arguments)
        self.__name__, self.__code__ = name, self._method.__code__  # torch.export reads these
        self.__signature__ = inspect.signature(self._method.__get__(module))

        places = {step: i for i, step in enumerate((*trace.arguments, *trace.steps))}
        last_reader = {it: step for step in trace.steps for it in step.inputs}
        last_reader.pop(trace.result, None)
        self._result = places[trace.result]
        self._calls = [
            (
                step.function,
                [places[it] for it in step.inputs],
                [places[it] for it in step.inputs if last_reader.get(it) is step],
            )
            for step in trace.steps
        ]
        vars(module).update({name: self, "__getstate__": self._state_of_module})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or not self._covers(args):
            return self._method(self._module, *args, **kwargs)
        values: list[Any] = list(args)
        for function, inputs, finished in self._calls:
            values.append(function(*map(values.__getitem__, inputs)))
            for place in finished:
                values[place] = None
        return values[self._result]

    def remove(self) -> None:
        self._arity = -1  # for whoever has wrapped it since
        if vars(self._module).get("__getstate__") == self._state_of_module:
            self._drop_from(vars(self._module))

    def _covers(self, args: tuple[Any, ...]) -> bool:
        return list(map(type, args)) == [Tensor] * self._arity and self._assumptions.hold()

    def _state_of_module(self) -> dict[str, Any]:
        """A copy or a pickle of the module has no part in the run."""
        return self._drop_from(dict(type(self._module).__getstate__(self._module)))

    def _drop_from(self, state: dict[str, Any]) -> dict[str, Any]:
        state.pop("__getstate__", None)
        if state.get(self._name) is self:
            del state[self._name]
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._method.__get__(self._module).__reduce__()


def fuse(model: nn.Module) -> list[FusedMethod]:
    """Children come first, so that each MLP is fused in the smallest module that holds it."""
    fused, holders = [], set[nn.Module]()
    for module in reversed(list(model.modules())):
        if any(it in holders or isinstance(it, SparseLayer) for it in module.children()):
            holders.add(module)
            for name in _METHODS:
                if (trace := _trace(module, name, holders)) and _join_mlps(trace):
                    fused.append(FusedMethod(module, name, trace))
    return fused


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        for name in _METHODS:
            if isinstance(method := vars(module).get(name), FusedMethod):
                method.remove()


def share_inputs(model: nn.Module) -> None:
    """Mark the layers that have a sibling of their own input width."""
    for module in model.modules():
        layers = [it for it in module.children() if isinstance(it, SparseLayer)]
        widths = Counter(features(it)[0] for it in layers)
        for layer in layers:
            layer.sp24.configure(shares_input=widths[features(layer)[0]] > 1)


def _trace(module: nn.Module, name: str, entered: Container[nn.Module]) -> Trace | None:
    if vars(module).keys().isdisjoint((name, "__getstate__")):  # or another tool has patched it
        with contextlib.suppress(AttributeError, TypeError):
            return Trace(module, getattr(type(module), name), entered)
    return None


def _join_mlps(trace: Trace) -> bool:
    """Replace the steps of each MLP by one. They have to be neighbours that nothing else reads."""
    readers = Counter(it for step in trace.steps for it in step.inputs) + Counter([trace.result])
    layers = {it for it in trace.steps if _is_plain_layer(it)}
    steps: list[Step] = []
    for down in trace.steps:
        for firsts, act, inner in _readings(down, layers):
            x, modules = firsts[0].inputs, [it.function for it in (*firsts, down)]
            if (
                set(steps[-len(inner) :]) == inner
                and all(readers[it] == 1 for it in inner)
                and firsts[-1].inputs == x
                and len(set(modules)) == len(modules)
                and (activation := activations.identify(act.function)) is not None
            ):
                for module in (*modules, act.function):
                    if isinstance(module, nn.Module):
                        trace.assumptions.skip(module)
                del steps[-len(inner) :]
                down.function, down.inputs = FusedMlp(modules, activation, act.function), x
                layers.remove(down)
                break
        steps.append(down)
    has_joined, trace.steps = len(steps) < len(trace.steps), steps
    return has_joined


def _readings(down: Step, layers: Container[Step]) -> Iterator[tuple[list[Step], Step, set[Step]]]:
    """The MLPs that `down` may end: their first layers, activation, and all inner steps."""
    if down not in layers:
        return
    (hidden,) = down.inputs
    is_gated = hidden.function is operator.mul
    for act, *up in (hidden.inputs, hidden.inputs[::-1]) if is_gated else [(hidden,)]:
        firsts = [*act.inputs, *up]
        is_unary = len(act.inputs) == 1 and not isinstance(act.function, FusedMlp)
        if is_unary and all(it in layers for it in firsts):
            yield firsts, act, {*firsts, act, hidden}


def _is_plain_layer(step: Step) -> bool:
    kind = type(step.function)
    return (
        issubclass(kind, SparseLayer)
        and (kind.forward, kind.__call__) == (SparseLayer.forward, nn.Module.__call__)
        and len(step.inputs) == 1
    )
