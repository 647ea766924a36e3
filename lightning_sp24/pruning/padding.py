"""Telling each observed layer which of its tokens are padding.

The masks are read from the arguments of the model's own calls, so the form of a batch does not
matter, and an encoder and a decoder each get their own.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_sp24.conversion.experts import named_layers

_OWN_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_MEMORY_MASKS = ("encoder_attention_mask", "memory_key_padding_mask")
_READS_MEMORY = re.compile(
    r"(cross_?att\w*|encoder_attn|EncDecAttention)\.(\w+\.)?(k|v|[kv]_proj|key|value|c_attn)\b"
)


class Marks:
    real_tokens: Tensor | None = None
    """Which tokens of a layer's next call are not padding, if that is known."""

    def real_among(self, chosen: Tensor, batch_tokens: int) -> Tensor | None:
        """Which of the tokens that were `chosen` for an expert are not padding."""
        if self.real_tokens is None or self.real_tokens.numel() != batch_tokens:
            return None
        return self.real_tokens.flatten().to(chosen.device)[chosen]


class Padding:
    def __init__(self, model: nn.Module, observers: Mapping[nn.Module, Marks]) -> None:
        self.labels: Tensor | None = None
        self._observers = list(observers.values())
        self._handles = [
            stack.register_forward_pre_hook(_Reader(self, stack, observers), with_kwargs=True)
            for stack in dict.fromkeys((model, *_stacks(model)))
        ]

    def forget(self) -> None:
        """Drops the masks as a new batch begins. Until then, recomputation has to see them."""
        self.labels = None
        for observer in self._observers:
            observer.real_tokens = None

    def remove(self) -> None:
        self.forget()
        for handle in self._handles:
            handle.remove()


class _Reader:
    """A pre-hook that hands its module's masks to the layers inside. An inner one overrules it."""

    def __init__(
        self, padding: Padding, stack: nn.Module, observers: Mapping[nn.Module, Marks]
    ) -> None:
        self._padding = padding
        self._names = _parameter_names(stack)
        self._observers = [
            (observers[layer], bool(_READS_MEMORY.search(name)))
            for name, layer in named_layers(stack)
            if layer in observers
        ]
        attention = (part for part in stack.modules() if isinstance(part, nn.MultiheadAttention))
        self._is_sequence_first = not all(part.batch_first for part in attention)

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._observers:
            return
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        real, memory = self._read(given, _OWN_MASKS), self._read(given, _MEMORY_MASKS)
        if _is_matrix(given.get("labels")):
            self._padding.labels = given["labels"]
        # A decoder is seldom given a mask. In other models, ignored labels are real tokens too.
        labels = self._padding.labels
        if real is None and labels is not None and given.get("encoder_hidden_states") is not None:
            real = labels != -100
        for observer, reads_memory in self._observers:
            observer.real_tokens = memory if reads_memory else real

    def _read(self, given: Mapping[str, Any], names: tuple[str, ...]) -> Tensor | None:
        for name in names:
            # A SentenceTransformer, for one, takes its whole batch as a single argument.
            nested = [*filter(_is_matrix, (member(value, name) for value in given.values()))]
            if _is_matrix(mask := given.get(name, nested[0] if len(nested) == 1 else None)):
                if name.endswith("key_padding_mask"):
                    return (mask == 0).t() if self._is_sequence_first else mask == 0
                # A float mask holds ones and zeros, or zeros and a large negative number.
                return mask == mask.max() if mask.is_floating_point() else mask != 0
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {"_observers": []}  # a copy of the model is not observed


def _stacks(module: nn.Module, in_block: bool = False) -> Iterator[nn.Module]:
    """The modules that take a whole batch's mask.

    Blocks are left out: they get it expanded, and under activation checkpointing a compiled one
    may not have side effects.
    """
    takes_mask = not {*_OWN_MASKS}.isdisjoint(_parameter_names(module))
    # What holds a transformers model may call its `forward` directly, which runs no hook.
    holds_model = not in_block and any(map(_is_model, module.modules()))
    if _is_model(module) or holds_model or (takes_mask and not in_block):
        yield module
    in_block |= _is_model(module) or isinstance(module, nn.ModuleList)
    for child in module.children():
        yield from _stacks(child, in_block)


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "main_input_name")


def member(nest: object, name: str) -> Any:
    """A mapping's entry or an object's attribute, or None."""
    return nest.get(name) if isinstance(nest, Mapping) else getattr(nest, name, None)


def _parameter_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except ValueError:  # a scripted module has no signature
        return []


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2
