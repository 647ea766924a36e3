"""The teacher: the user's own, or the model as it was before pruning, in 16 bits a weight."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.structure import clean_name, uncompiled
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.errors import listing
from lightning_sp24.internals.pytorch import tree_leaves
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.nn.experts import SparseExperts
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.ops.usage import Usage
from lightning_sp24.pruning.isolation import bare_copy
from lightning_sp24.training.distillation import calls, features
from lightning_sp24.weights.layer_state import LayerState

Snapshot = dict[str, Tensor]
"""A model's parameters and persistent buffers, whole, by name."""
# Their hooks and wrappers shard, cast or speed up a model, and leave its predictions alone.
_NEUTRAL = re.compile(
    r"(lightning_sp24|torch\.(distributed|_dynamo|amp)|(pytorch_)?lightning(_fabric)?"
    r"|transformers|accelerate|deepspeed|peft|trl|liger_kernel)\."
)


def take_snapshot(model: nn.Module, device: torch.device) -> Snapshot:
    """Copy the model's tensors one at a time. If it is sharded, every rank has to call this."""
    return {name: _compact(value, device) for name, value in named_tensors(model).items()}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    buffers = (
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, module in model.named_modules()
        for name, value in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    )
    return {clean_name(name): value for name, value in chain(model.named_parameters(), buffers)}


def _compact(tensor: Tensor, device: torch.device) -> Tensor:
    whole: Any = tensor.detach().to(device)
    whole = whole.full_tensor() if is_dtensor(whole) else whole
    if not (isinstance(tensor, nn.Parameter) and whole.is_floating_point() and whole.itemsize > 2):
        return whole.clone()
    rounded = whole.half()  # which keeps three bits more than bf16
    return rounded if rounded.isfinite().all() else whole.bfloat16()


class _Widening(dict[str, Any]):
    """A module's parameters, each of which has its own dtype again for as long as it is in use.

    So the teacher computes as the student does. The entries themselves take no memory.
    """

    def __init__(self) -> None:
        self.stored: Snapshot = {}

    def __getitem__(self, name: str) -> Tensor | None:
        entry = super().__getitem__(name)
        return None if entry is None else self.stored[name].to(entry.dtype)


def frozen_copy(network: nn.Module, model: nn.Module, snapshot: Mapping[str, Tensor]) -> nn.Module:
    """Rebuild a `network` of the `model` from the snapshot: unhooked, unsharded, uncompiled."""
    values = {id(value): snapshot[name] for name, value in named_tensors(model).items()}

    def fill(bare: nn.Module, module: nn.Module) -> None:
        bare._parameters = parameters = _Widening()
        for name, value in module._parameters.items():
            parameters[name] = None
            if value is not None:
                parameters.stored[name] = stored = values[id(value)]
                parameters[name] = stored.new_empty((), dtype=value.dtype).expand(stored.shape)
        bare._buffers = {
            name: values.get(id(value), value) for name, value in module._buffers.items()
        }
        # What other tools, and the fused MLPs, have put in a method's place would call the student.
        for name, value in vars(module).items():
            if callable(getattr(type(module), name, None)) and vars(bare).get(name) is value:
                vars(bare).pop(name, None)
        if isinstance(bare, SparseLayer):
            state, usage = bare.sp24, Usage(torch.device("cpu"))
            bare.sp24 = LayerState(state.config, DENSE, state.transposed, usage)
        elif isinstance(bare, SparseExperts):
            bare.sp24_stacks = {}
        for name, child in module._modules.items():
            if child is not None:
                fill(bare.get_submodule(name), uncompiled(child))

    fill(copy := bare_copy(network, {}), uncompiled(network))
    return copy


def compute_dtype(call: calls.Call, students: Tensor) -> torch.dtype | None:
    """FSDP's mixed precision casts the student's weights without autocast."""
    return call.autocast or (students.dtype if students.itemsize == 2 else None)


def answer(teacher: nn.Module, call: calls.Call, students: Tensor) -> Any:
    """The teacher's output, in evaluation mode, for the call that gave the `students` tensor."""
    kwargs = call.kwargs
    if calls.is_decoder(call.module) and calls.is_decoder(teacher):
        kwargs = kwargs | {"use_cache": False}
        # For a loss it would copy its logits to fp32. But labels can shape a composite's logits.
        if not call.module.config.sub_configs:
            kwargs = {name: value for name, value in kwargs.items() if not name.endswith("labels")}
    dtype = compute_dtype(call, students)
    autocast = torch.autocast(students.device.type, dtype, enabled=dtype is not None)
    with ExitStack() as undo, torch.no_grad(), autocast:
        for module in filter(lambda module: module.training, teacher.modules()):
            undo.callback(setattr, module, "training", True)
            module.training = False
        return teacher(*call.args, **kwargs)


def predict(teacher: nn.Module, call: calls.Call, students: Tensor) -> Tensor:
    """The teacher's logits for the call that gave the `students` logits."""
    found = calls.candidates(answer(teacher, call, students))
    alike = [logits for logits in found if logits.shape == students.shape]
    own = [id(logits) for logits in calls.candidates(call.output) if logits.shape == students.shape]
    if len(alike) in (1, len(own)):
        return alike[own.index(id(students)) % len(alike)]
    gives = listing(str(tuple(logits.shape)) for logits in found) or "none"
    raise ValueError(
        f"The student's logits have the shape {tuple(students.shape)}, and the teacher gives "
        f"{gives}. Use a teacher with the same vocabulary or classes."
    )


def check_repeats(teacher: nn.Module, call: calls.Call, students: Tensor) -> None:
    """Refuse a model that draws noise inside its call, as the student drew other noise."""
    first, second = (features.of(answer(teacher, call.copy(), students)) for _ in range(2))
    for once, again in zip(first, second, strict=True):
        if once.float().dist(again.float()) > 0.01 * once.float().norm():
            raise ValueError(
                f"`distill` compares outputs, but {type(teacher).__name__} gives others at each "
                "call, even in evaluation mode. Draw its noise outside, and pass that in."
            )


def refuse_wrappers(model: nn.Module) -> None:
    """Refuse what a copy could neither leave out nor run, as it is bound to the student."""
    for name, module in model.named_modules():
        forward = vars(module).get("forward")
        if forward and getattr(forward, "__self__", None) is not module and is_foreign(forward):
            raise _uncopyable(name, "a wrapped `forward`")
        for hook in module._forward_pre_hooks.values():
            if type(hook).__module__.startswith("torch.nn.utils."):  # weight_norm and its like
                raise _uncopyable(name, "a hook that computes its weight")


def watch_hooks(model: nn.Module, undo: ExitStack) -> None:
    """A copy runs without hooks, so have any hook raise that replaces an input or an output."""
    for name, module in model.named_modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if is_foreign(hook):
                    hooks[key] = partial(_observing, name, hook)
                    undo.callback(_put_back, hooks, key, hook)


def _observing(name: str, hook: Callable[..., object], *call: object) -> None:
    if (result := hook(*call)) is None:
        return
    returned, *given = (list(map(id, tree_leaves(part))) for part in (result, call[-1], call[1:]))
    if returned not in given:
        raise _uncopyable(name, "a hook that changes what it computes")


def _put_back(hooks: dict[int, Any], key: int, hook: object) -> None:
    if key in hooks:
        hooks[key] = hook


def is_foreign(function: Any) -> bool:
    """Whether a hook or a wrapper is the user's own, and so may change the predictions."""
    function = getattr(function, "func", function)
    scope = getattr(function, "__globals__", {})  # `functools.wraps` would falsify `__module__`
    return not _NEUTRAL.match(scope.get("__name__", type(function).__module__))


def _uncopyable(name: str, what: str) -> ValueError:
    return ValueError(
        f"distill=True cannot copy {name or 'the model'}, which has {what}. Build the dense model "
        "a second time, and pass that as `distill`."
    )
