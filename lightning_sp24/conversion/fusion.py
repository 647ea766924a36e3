"""Finding the MLPs in a model's code, and running each as a `FusedMlp`."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import activations
from lightning_sp24.conversion import structure
from lightning_sp24.conversion.tracing import Step, Trace
from lightning_sp24.distributed.fsdp2 import is_dtensor
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.mlp import FusedMlp

# BERT and its relatives split an MLP over two modules, and join them in the second of these.
_METHODS = ("forward", "feed_forward_chunk")
_ATTRIBUTE = "_sp24_fused"
_CHANGED = "a hook is registered inside it or on all modules, or one of its modules has changed"
_NO_MLP = "its layers are not all converted, or more than a known activation lies between them"


class FusedMethod:
    """Stands in for a module's method, which still gets the calls that the trace does not cover."""

    def __init__(self, module: nn.Module, name: str, trace: Trace) -> None:
        self._module, self._method = module, getattr(type(module), name)
        self._assumptions, self._arity = trace.assumptions, len(trace.arguments)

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
        self._mlps = [it.function for it in trace.steps if isinstance(it.function, FusedMlp)]
        self._overrides = {
            name: MethodType(_stand_in(self._method), module),
            _ATTRIBUTE: self,
            "__getstate__": self._state_of_module,
            "_replicate_for_data_parallel": self._replica_of_module,
        }
        vars(module).update(self._overrides)
        self._holds()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = [type(it) is Tensor or is_dtensor(it) for it in args] == [True] * self._arity
        if kwargs or not (fits and self._holds()):
            return self._method(self._module, *args, **kwargs)
        values: list[Any] = list(args)
        for function, inputs, finished in self._calls:
            values.append(function(*[values[it] for it in inputs]))
            for place in finished:
                values[place] = None
        return values[self._result]

    def remove(self) -> None:
        self._drop_from(vars(self._module))

    def _holds(self) -> bool:
        if torch.compiler.is_compiling():
            return self._assumptions.hold_in_graph()
        if not (holds := self._assumptions.hold()):
            for mlp in self._mlps:
                mlp.report(_CHANGED)
        return holds

    def _state_of_module(self) -> dict[str, Any]:
        """A copy or a pickle of the module runs its own code, on its own layers."""
        return self._drop_from(dict(type(self._module).__getstate__(self._module)))

    def _replica_of_module(self) -> nn.Module:
        replica = type(self._module)._replicate_for_data_parallel(self._module)
        self._drop_from(vars(replica))
        return replica

    def _drop_from(self, state: dict[str, Any]) -> dict[str, Any]:
        for name, override in self._overrides.items():
            if state.get(name) is override:
                del state[name]
        return state


@functools.cache
def _stand_in(method: Callable[..., Any]) -> Callable[..., Any]:
    """One function for a whole class. Dynamo guards a callable object by its identity, and so would
    compile each block anew.
    """

    @functools.wraps(method)
    def fused_method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (fused := getattr(self, _ATTRIBUTE, None)) is None:  # another tool has kept this
            return method(self, *args, **kwargs)
        return fused(*args, **kwargs)

    return fused_method


def fuse(model: nn.Module) -> list[FusedMethod]:
    """Children come first, so that each MLP is fused in the smallest module that holds it."""
    fused, holders = [], dict[nn.Module, list[SparseLayer]]()  # with the MLP layers yet to explain
    mlp_layers = structure.find_mlp_layers(model)
    for module in reversed(list(model.modules())):
        own = [it for it in module.children() if isinstance(it, SparseLayer)]
        below = [holders[it] for it in module.children() if it in holders]
        if not (own or below):
            continue
        holders[module] = layers = [it for it in chain(own, *below) if it in mlp_layers]
        for layer in own:
            layer.sp24.usage.fusion = ""
        if type(module) in (nn.ModuleList, nn.ModuleDict):  # its parent calls the layers
            continue
        reason = ""
        for name in (it for it in _METHODS if hasattr(type(module), it)):
            if not isinstance(trace := _trace(module, name, holders), str):
                fused.append(FusedMethod(module, name, trace))
                break
            reason = trace
        if layers and sum(it in mlp_layers for it in module.modules()) > 1:
            for layer in layers:
                layer.sp24.usage.fusion = layer.sp24.usage.fusion or reason
            layers.clear()
    return fused


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if method := vars(module).get(_ATTRIBUTE):
            method.remove()


def _trace(module: nn.Module, name: str, entered: Container[nn.Module]) -> Trace | str:
    """With its MLPs joined. Or why there is none to join."""
    method = f"{type(module).__name__}.{name}"
    if not vars(module).keys().isdisjoint((name, "__getstate__")):
        return f"another tool has replaced {method}"
    if any(map(structure.adapted_layer, module.children())):
        return "it has adapters"
    try:
        trace = Trace(module, getattr(type(module), name), entered)
    except (AttributeError, TypeError) as error:
        return f"{method} is not a known MLP: {error}"
    return trace if _join_mlps(trace) else _NO_MLP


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
                split = _split_mlp(modules, activation, act.function)
                for module in (act.function, *(() if split else modules)):
                    if isinstance(module, nn.Module):
                        trace.assumptions.skip(module)
                del steps[-len(inner) :]
                down.function, down.inputs = split or FusedMlp(modules, activation, act.function), x
                layers.remove(down)
                break
        steps.append(down)
    has_joined, trace.steps = len(steps) < len(trace.steps), steps
    return has_joined


def _split_mlp(layers: list[Any], *activation: Any) -> FusedMlp | None:
    """Under tensor parallelism. It stands in for the layers' hooks, and watches them itself."""
    if not is_dtensor(layers[0].weight):
        return None
    from lightning_sp24.nn.split_mlp import SplitMlp  # which imports DTensor, and that is slow

    return SplitMlp.of(layers, *activation)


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
