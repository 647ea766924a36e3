"""Hearing the model's calls, and finding its logits and its real tokens in them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.ops import is_in_backward
from lightning_sp24.ops.gemm import autocast_on

IGNORED = -100


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    autocast: torch.dtype | None

    def arguments(self) -> dict[str, Any]:
        names = list(inspect.signature(type(self.module).forward).parameters)[1:]
        return dict(zip(names, self.args, strict=False)) | self.kwargs


class Source(NamedTuple):
    """Where the logits are."""

    module: nn.Module
    place: int

    def logits(self, call: Call) -> Tensor:
        return candidates(call.output)[self.place]


class Recorder:
    """A hook on each module around a layer, down to the stack of blocks, which may be compiled."""

    def __init__(self, model: nn.Module, layer: nn.Module, device: torch.device) -> None:
        self.calls: list[Call] = []
        self._device = device
        self._handles = [
            it.register_forward_hook(_Hook(self._record), with_kwargs=True)
            for it in _around(model, layer)
        ]

    def take(self) -> list[Call]:
        calls, self.calls = self.calls, []
        return calls

    def drop_last(self, module: nn.Module) -> None:
        if self.calls and self.calls[-1].module is module:
            self.calls.pop()

    def remove(self) -> None:
        self.calls = []
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable
    def _record(self, *call: Any) -> None:
        if torch.is_grad_enabled() and not is_in_backward():
            self.calls.append(Call._make((*call, autocast_on(self._device))))


class _Hook:
    def __init__(self, record: Callable[..., None] | None) -> None:
        self._record = record

    def __call__(self, *call: Any) -> None:
        if self._record:
            self._record(*call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)  # a copy of the model is no student


def _around(module: nn.Module, layer: nn.Module) -> Iterator[nn.Module]:
    if module is not layer:
        yield module
        if not isinstance(module, nn.ModuleList | nn.Sequential):
            yield from _around(next(it for it in module.children() if layer in it.modules()), layer)


def candidates(output: Any) -> list[Tensor]:
    named = _named_logits(output)
    values = [named] if named is not None else output if isinstance(output, Sequence) else [output]
    return [it for it in values if isinstance(it, Tensor) and it.dim() > 1]


def find_source(calls: Sequence[Call], loss: Tensor | None) -> Source:
    """The outermost output that is named as logits, or that the loss treats as logits."""
    for call in reversed(calls):
        is_named = _named_logits(call.output) is not None
        for place, logits in enumerate(candidates(call.output)):
            if is_named or (loss is not None and _meets_softmax(logits, loss)):
                _check_classes(call.module, logits)
                return Source(call.module, place)
    heard = f"{type(calls[-1].module).__name__} gave none" if calls else "no call was heard"
    raise ValueError(
        f"`distill` needs the logits of a language model or a classifier, and {heard}. Call a "
        "module that returns them under the name 'logits', or as the tensor that goes into the "
        "cross-entropy. A fused loss, such as Liger's or that of TRL's SFTTrainer, gives none."
    )


def targets(call: Call, logits: Tensor, batch: Any) -> tuple[Tensor, Tensor | None]:
    """Which rows of the logits count, and their labels if those are known."""
    given = {**(batch if isinstance(batch, Mapping) else {})}
    given |= {name: it for name, it in call.arguments().items() if it is not None}
    shifts = predicts_next_token(call.module)

    def by_row(name: str, past_the_end: int | None = None) -> Tensor | None:
        """With a value for past the end, each row gets the next token's entry."""
        value = given.get(name)
        if not isinstance(value, Tensor) or value.shape != logits.shape[:-1]:
            return None
        value = value.to(logits.device)
        return value if past_the_end is None else F.pad(value[..., 1:], (0, 1), value=past_the_end)

    if (labels := by_row("shift_labels")) is None:
        labels = by_row("labels", IGNORED if shifts else None)
    if labels is not None:
        labels = None if labels.is_floating_point() else labels.long().where(labels >= 0, IGNORED)
    counted = logits.new_ones(logits.shape[:-1], dtype=torch.bool)
    mask = "decoder_attention_mask" if _has_encoder(call.module) else "attention_mask"
    for it in (by_row(mask), by_row(mask, 0) if shifts else None):
        counted = counted if it is None else counted & (it != 0)
    return counted if labels is None else counted & (labels != IGNORED), labels


def predicts_next_token(module: Any) -> bool:
    """As transformers' decoders do, which shift their labels themselves."""
    return hasattr(module, "can_generate") and module.can_generate() and not _has_encoder(module)


def _has_encoder(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "is_encoder_decoder", False)


def _named_logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def _meets_softmax(logits: Tensor, loss: Tensor) -> bool:
    """Over their last axis, after nothing but casts, views and the like. Features would not."""
    pending: list[Any] = [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.name().startswith("LogSoftmaxBackward"):
            shape, dim = node._input_metadata[0].shape, node._saved_dim
            classes = shape[dim - 2**64 if dim >= 2**63 else dim]  # torch reports it unsigned
            only = node
            while only is not logits.grad_fn and len(inputs := _inputs(only)) == 1:
                (only,) = inputs
            if only is logits.grad_fn and classes == logits.shape[-1]:
                return True
        pending += (new := set(_inputs(node)) - seen)
        seen |= new
    return False


def _inputs(node: Any) -> list[Any]:
    return [it for it, _ in node.next_functions if it is not None]


def _check_classes(module: Any, logits: Tensor) -> None:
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
