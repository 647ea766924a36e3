"""Recording the student's calls, and reading its logits and its padding from them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.internals.pytorch import tree_map
from lightning_sp24.ops import is_in_backward
from lightning_sp24.ops.gemm import autocast_on
from lightning_sp24.pruning.isolation import deep_map
from lightning_sp24.pruning.padding import member
from lightning_sp24.training.distillation.head import Head, is_fused, join


class Call(NamedTuple):
    """One call of a module. Its arguments are copies from before, as it may write into them."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    autocast: torch.dtype | None
    is_training: bool
    scoring: "Scoring | None" = None

    def argument(self, name: str) -> Any:
        """The argument of that name, or the entry of a batch that is passed as one mapping."""
        names = list(inspect.signature(type(self.module).forward).parameters)[1:]
        batch = self.args[0] if self.args and isinstance(self.args[0], Mapping) else {}
        return {**batch, **dict(zip(names, self.args, strict=False)), **self.kwargs}.get(name)

    def copy(self) -> "Call":
        args, kwargs = tree_map(_copied, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


class Scoring(NamedTuple):
    """A fused loss inside a call."""

    call: Call
    """The innermost call that gave it, whose labels and mask line up with the hidden states."""
    hidden: Tensor
    node: Any


class Recorder:
    """Hooks each module around a layer, down to the stack of blocks, which may be compiled."""

    student: nn.Module | None = None
    """The module that returns the logits. Once it is known, no other is recorded."""
    _backbone_output: Any = None
    _scoring: Scoring | None = None

    def __init__(
        self, model: nn.Module, layer: nn.Module, device: torch.device, undo: ExitStack
    ) -> None:
        self.calls: list[Call] = []
        self._device, self._autocast = device, autocast_on(device)
        self._inputs: defaultdict[nn.Module, list[Any]] = defaultdict(list)  # calls can nest
        for module in _around(model, layer):
            undo.push(module.register_forward_pre_hook(_Hook(self._enter), with_kwargs=True))
            undo.push(module.register_forward_hook(_Hook(self._leave)))
            # Ahead of FSDP's hook, which frees the head.
            joining = _Hook(self._join)
            undo.push(module.register_forward_hook(joining, prepend=True, with_kwargs=True))
            if has_head(module):
                self._decoder = module
                undo.push(module.base_model.register_forward_hook(_Hook(self._keep_hidden)))
                # In a compiled model, transformers' cross-entropy would be hidden from autograd.
                undo.callback(setattr, module, "loss_function", module.loss_function)
                module.loss_function = partial(_uncompiled, module.loss_function)

    def _enter(self, module: nn.Module, *inputs: Any) -> None:
        # accelerate turns autocast on inside the model's call, where only inner modules see it.
        self._autocast = autocast_on(self._device)
        if self.student in (None, module):
            self._inputs[module].append(tree_map(_copied, inputs))

    def _leave(self, module: nn.Module, _: object, output: Any) -> None:
        if self._inputs[module]:
            args, kwargs = self._inputs[module].pop()
            modes = self._autocast, module.training
            scoring = self._scoring if is_fused(output) else None
            self.calls.append(Call(module, args, kwargs, output, *modes, scoring))

    def _keep_hidden(self, _: nn.Module, __: object, output: Any) -> None:
        self._backbone_output, self._scoring = output, None

    def _join(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if is_fused(output) and self._backbone_output is not None:
            states, self._backbone_output = self._backbone_output, None
            call = Call(module, args, kwargs, None, self._autocast, module.training)
            node = join(output, states[0], Head(self._decoder, states))
            self._scoring = Scoring(call, states[0], node)

    def clear(self) -> None:
        self.calls, self._backbone_output, self._scoring = [], None, None


class _Hook:
    def __init__(self, record: Callable[..., None] | None) -> None:
        self._record = record

    @torch.compiler.disable
    def __call__(self, *call: Any) -> None:
        if self._record and torch.is_grad_enabled() and not is_in_backward():
            self._record(*call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)  # a copy of the model is no student


def _copied(argument: object) -> object:
    return argument if callable(argument) else deep_map(lambda x: x.detach().clone(), argument)


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _around(module: nn.Module, layer: nn.Module) -> Iterator[Any]:
    if module is not layer:
        yield module
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            inner = next(child for child in module.children() if layer in child.modules())
            yield from _around(inner, layer)


def candidates(output: Any) -> list[Tensor]:
    """The tensors in a module's output that may be its logits."""
    named = member(output, "logits")
    values = [named] if named is not None else output if isinstance(output, Sequence) else [output]
    return [value for value in values if isinstance(value, Tensor) and value.dim() > 1]


def is_decoder(module: Any) -> bool:
    """Whether it is one of transformers' models that continue their own input."""
    return hasattr(module, "can_generate") and module.can_generate() and not _has_encoder(module)


def has_head(module: nn.Module) -> bool:
    """Whether it is such a model itself, and not a wrapper that passes its attributes on."""
    return "loss_type" in vars(module) and is_decoder(module)


def _has_encoder(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "is_encoder_decoder", False)


def real_tokens(call: Call, logits: Tensor) -> Tensor | None:
    """Which rows of the logits are not padding, or None if the mask does not line up with them."""
    prefix = "decoder_" if _has_encoder(call.module) else ""
    mask, rows = call.argument(f"{prefix}attention_mask"), logits.shape[:-1]
    if isinstance(mask, Tensor) and mask.dim() == len(rows) == 2:
        if is_decoder(call.module):  # its mask also covers the cache, and tokens without logits
            kept = call.argument("logits_to_keep")
            mask = mask[:, kept] if isinstance(kept, Tensor) else mask[:, -rows[1] :]
        if mask.shape == rows:
            return mask.to(logits.device) != 0
        mask = None if mask.all() else mask
    return logits.new_ones(rows, dtype=torch.bool) if mask is None or len(rows) <= 1 else None


def counted_tokens(call: Call, output: Tensor) -> Tensor:
    """The `real_tokens`, for a term that has no labels to go by."""
    if (counted := real_tokens(call, output)) is None:
        raise ValueError(
            "`distill` cannot tell which tokens are padding, as the attention mask does not line "
            f"up with an output of the shape {tuple(output.shape)}. Give the model batches without "
            "padding. One with logits can instead get labels, and train on its loss."
        )
    return counted


def check_classes(module: Any, logits: Tensor) -> None:
    problem = getattr(getattr(module, "config", None), "problem_type", None)
    if type(logits) is not Tensor:
        fault = f"are a {type(logits).__name__}"
    elif logits.dim() > 3 or logits.shape[-1] < 2:
        fault = f"have the shape {tuple(logits.shape)}"
    elif problem in ("regression", "multi_label_classification"):
        fault = f"are for {problem}"
    else:
        return
    raise ValueError(
        "`distill` compares distributions over the last axis of the logits, but those of "
        f"{type(module).__name__} {fault}. Leave it off for this model."
    )
