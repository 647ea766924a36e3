"""Finding the MLPs in a model's code, and running each as `FusedLayers`."""

import operator
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lightning_sp24.activations import Activation
from lightning_sp24.conversion import sharing, structure
from lightning_sp24.conversion.lora import AdaptedLayer, base_of, is_plain_lora
from lightning_sp24.conversion.norms import fuse_norms
from lightning_sp24.conversion.override import Override
from lightning_sp24.conversion.tracing import Step, Trace, left_half, right_half
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.nn.known_activations import identify
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.mlp import FusedLayers, JoinedMlp, PlainLayer

# BERT and its relatives split an MLP over two modules, and join them in the second of these.
_METHODS = ("forward", "feed_forward_chunk")
_CHANGED = (
    "a hook is registered inside it or on all modules, it is not called with tensors by position, "
    "or its mode, its code or something that it reads has changed"
)
_NO_MLP = "its layers are not all converted, or more than a known activation lies between them"


class FusedMethod(Override):
    """Replays a method's trace. The module's own method gets the calls that it does not cover."""

    def __init__(self, module: nn.Module, name: str, trace: Trace) -> None:
        super().__init__(module, name)
        self._guards, self._arity = trace.guards, len(trace.arguments)

        places = {step: i for i, step in enumerate((*trace.arguments, *trace.steps))}
        last_reader = {source: step for step in trace.steps for source in step.inputs}
        last_reader.pop(trace.result, None)
        self._result = places[trace.result]
        self._calls = [
            (
                step.function,
                [places[source] for source in step.inputs],
                [places[source] for source in step.inputs if last_reader.get(source) is step],
            )
            for step in trace.steps
        ]
        self._mlps = [function for function, *_ in self._calls if isinstance(function, FusedLayers)]
        if not self._guards.hold():
            self._report_change()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = [type(arg) is Tensor or is_dtensor(arg) for arg in args] == [True] * self._arity
        if kwargs or not (fits and self._guards.hold()):
            self._report_change()
            return self.call_own(*args, **kwargs)
        values: list[Any] = list(args)
        for function, inputs, finished in self._calls:
            values.append(function(*[values[place] for place in inputs]))
            for place in finished:
                values[place] = None
        return values[self._result]

    def _report_change(self) -> None:
        for mlp in self._mlps:
            mlp.report(_CHANGED)


def fuse(model: nn.Module) -> list[Override]:
    """Fuse the norms, adapters, projections and MLPs among a model's converted layers."""
    norms = fuse_norms(model)
    fused: list[Override] = [*norms, *map(AdaptedLayer, filter(is_plain_lora, model.modules()))]
    fused += sharing.join_projections(model) + _fuse_mlps(model)
    for norm in norms:
        norm.find_readers()
    return fused


def _fuse_mlps(model: nn.Module) -> list[Override]:
    """Fuse each MLP in the smallest module that holds it, or record why it cannot be fused."""
    fused: list[Override] = []
    unexplained: dict[nn.Module, list[SparseLayer]] = {}  # each parent's MLP layers
    mlp_layers = structure.find_mlp_layers(model)
    for module in reversed(list(model.modules())):
        direct = [part for part in map(base_of, module.children()) if isinstance(part, SparseLayer)]
        below = [unexplained[child] for child in module.children() if child in unexplained]
        if not (direct or below) or base_of(module) is not module:
            continue
        layers = [layer for layer in chain(direct, *below) if layer in mlp_layers]
        unexplained[module] = layers
        for layer in direct:
            layer.sp24.usage.fusion = ""
        if type(module) in (nn.ModuleList, nn.ModuleDict):  # its parent calls the layers
            continue
        reason = ""
        for name in (name for name in _METHODS if hasattr(type(module), name)):
            if not isinstance(trace := trace_mlps(module, name), str):
                fused.append(FusedMethod(module, name, trace))
                break
            reason = trace
        if layers and sum(part in mlp_layers for part in module.modules()) > 1:
            for layer in layers:
                layer.sp24.usage.fusion = layer.sp24.usage.fusion or reason
            layers.clear()
    return fused


def unfuse(model: nn.Module) -> None:
    for override in filter(None, map(Override.of, model.modules())):
        override.remove()


def trace_mlps(
    module: nn.Module, name: str, kind: type = SparseLayer, mlp: type = FusedLayers
) -> Trace | str:
    """A method's trace with each MLP of `kind` layers as one `mlp`, or why there is none."""
    if any(structure.adapted_layer(base_of(child)) for child in module.children()):
        return "it has adapters other than plain LoRA on converted layers"
    try:
        trace = Trace(module, name)
    except Exception as error:  # the model's own code ran, on arguments that it may not expect
        return f"{type(module).__name__}.{name} is not a known MLP: {error}"
    return trace if _join_mlps(trace, kind, mlp) else _NO_MLP


def _join_mlps(trace: Trace, kind: type, mlp: type) -> bool:
    """Replace the steps of each MLP by one. They have to be neighbours that nothing else reads."""
    readers = _reads(trace.steps) + Counter([trace.result])
    layers = {step for step in trace.steps if _is_layer(base_of(step.function), kind)}
    called = [step.function for step in trace.steps if isinstance(step.function, nn.Module)]
    steps: list[Step] = []
    for down in trace.steps:
        for firsts, act, inner in _readings(down, layers):
            x, modules = firsts[0].inputs, [step.function for step in (*firsts, down)]
            is_joined, reads = act.inputs[0] is not firsts[0], _reads([*inner, down])
            if (
                (mlp is FusedLayers or not is_joined)
                and set(steps[-len(inner) :]) == inner
                and all(readers[step] == reads[step] for step in inner)
                and firsts[-1].inputs[0] is x[0]
                and len(set(modules)) == len(modules)
                and (members := _members(modules, kind))
                and (activation := identify(act.function, trace.guards)) is not None
            ):
                may_split = members == modules and not is_joined
                if split := may_split and _split_mlp(modules, activation, act.function):
                    called = [module for module in called if module not in modules]
                del steps[-len(inner) :]
                make = JoinedMlp if is_joined else mlp
                down.function, down.inputs = split or make(members, activation, act.function), x
                layers.remove(down)
                break
        steps.append(down)
    for module in called:  # even one that is still called: a hook on it could undo a guard
        trace.guards.expect_plain_call(module)
    has_joined, trace.steps = len(steps) < len(trace.steps), steps
    return has_joined


def _reads(steps: list[Step]) -> Counter[Step]:
    return Counter(source for step in steps for source in step.inputs)


def _is_layer(function: object, kind: type) -> bool:
    cls = type(function)
    return isinstance(function, kind) or cls is nn.Linear or structure.is_conv1d(cls)


def _members(layers: list[Any], kind: type) -> list[Any]:
    """The layers as an MLP takes them, or none. Plain ones can only feed sparse activations."""
    if all(isinstance(base_of(layer), kind) for layer in layers):
        return [layer if base_of(layer) is layer else Override.of(layer) for layer in layers]
    if any(map(Override.of, layers)) or not (
        isinstance(last := layers[-1], SparseLayer) and last.sp24.config.target == "activation"
    ):
        return []
    return [
        layer if isinstance(layer, SparseLayer) else PlainLayer(layer, last) for layer in layers
    ]


def _split_mlp(layers: list[Any], activation: Activation, activate: Any) -> FusedLayers | None:
    """The MLP if tensor parallelism splits it. It replaces its layers' hooks, and guards them."""
    if not is_dtensor(layers[0].weight):
        return None
    from lightning_sp24.nn import split_mlp  # which imports DTensor, and that is slow

    ends = split_mlp.styles_at_ends(layers)
    return None if ends is None else split_mlp.SplitMlp(layers, activation, activate, ends)


def _readings(down: Step, layers: Container[Step]) -> Iterator[tuple[list[Step], Step, set[Step]]]:
    """The MLPs that `down` may end: their first layers, activation, and all inner steps."""
    if down not in layers:
        return
    (hidden,) = down.inputs
    is_gated = hidden.function is operator.mul
    for act, *up in (hidden.inputs, hidden.inputs[::-1]) if is_gated else [(hidden,)]:
        firsts = sources = [*act.inputs, *up]
        if [step.function for step in sources] == [left_half, right_half]:
            (both,), (same,) = (half.inputs for half in sources)
            firsts = [both] if both is same else sources
        if len(act.inputs) == 1 and all(step in layers for step in firsts):
            yield firsts, act, {*firsts, *sources, act, hidden}
