"""Putting `core/head.py` in the place of transformers' causal loss.

The model computes its logits with its own code. The autograd graph then tells what lies between
the head and the loss, so no family's scaling or capping has to be known by name.
"""

import inspect
import operator
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.conversion.override import Override
from lightning_sp24.core.head import Head, token_losses
from lightning_sp24.internals import huggingface, pytorch
from lightning_sp24.nn.guards import full_name, is_unpatched

_CALL = "sp24_head"
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 64


def align_heads(model: nn.Module) -> None:
    """Gives each frozen head with an odd vocabulary aligned GEMMs, which are several times faster.

    The logits keep their shape and values, and only their rows lie further apart.
    """
    for head in (network.get_output_embeddings() for network in language_models(model)):
        is_odd = _is_plain(head) and head.out_features % _ALIGNED_CLASSES
        if is_odd and not head.weight.requires_grad:
            head.forward = MethodType(_padded_forward, head)


def _padded_forward(head: nn.Linear, x: Tensor) -> Tensor:
    padding = -head.out_features % _PADDED_CLASSES
    bias = None if head.bias is None else F.pad(head.bias, (0, padding))
    return F.linear(x, F.pad(head.weight, (0, 0, 0, padding)), bias)[..., : head.out_features]


def _is_plain(head: nn.Module) -> bool:
    is_own = vars(head).get("forward") in (None, MethodType(_padded_forward, head))
    return type(head) is nn.Linear and is_own and is_unpatched(nn.Linear)


class _MarkedHead(Override):
    """Notes each call on the autograd node of its result, where the loss finds it."""

    is_open = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._module
        logits = self.call_own(*args, **kwargs)
        if torch.compiler.is_compiling() or not (args and ops.all_eager(args[0], layer.weight)):
            return logits
        # A hook may gather the weight for backward, or watch a gradient.
        if self.is_open and logits.grad_fn is not None and not pytorch.call_hooks(layer):
            notes = logits.grad_fn.metadata
            notes[_CALL] = Head(args[0], layer.weight, layer.bias), args[0]._version
            # A loss that is kept after backward keeps its nodes, and must not keep the input.
            logits.grad_fn.register_prehook(lambda _: notes.update({_CALL: (None, None)}))
        return logits


class FusedLoss:
    """A model's `loss_function`. The model's own gets all but the eager training calls."""

    _is_open = False

    def __init__(self, model: Any, backend: str) -> None:
        self._model, self._backend, self._own = model, backend, model.loss_function
        self._was_set = huggingface.LOSS_FUNCTION in vars(model)
        head = model.get_output_embeddings()
        self._head = _MarkedHead(head, "forward") if _is_plain(head) else None
        model.loss_function = self

    def switch(self, is_open: bool, estimates: bool = False) -> None:
        """With `estimates`, the head's backward GEMMs may take 2:4 estimates of the gradient."""
        self._is_open = is_open
        if self._head is not None:
            self._head.is_open = estimates

    def remove(self) -> None:
        self.switch(False)
        if self._head is not None:
            self._head.remove()
        if self._model.loss_function is self:
            self._model.loss_function = self._own
            if not self._was_set:
                delattr(self._model, huggingface.LOSS_FUNCTION)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._own], 0)  # a copy of the model gets its own function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fuses = not torch.compiler.is_compiling() and self._is_open and _is_known(self._own)
        loss = self._fused(*args, **kwargs) if fuses else None
        return self._own(*args, **kwargs) if loss is None else loss

    def _fused(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor | None:
        if shift_labels is None:
            shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        targets, device = shift_labels.flatten(), logits.device
        fits = logits.shape[-1] == vocab_size and logits.numel() == len(targets) * vocab_size > 0
        is_plain = ops.all_eager(logits, targets) and logits.is_contiguous()
        if not (fits and is_plain and logits.requires_grad and targets.dtype == torch.int64):
            return None
        backend = backends.for_masks(self._backend, device, logits.dtype)
        head = estimating_head(logits, backend, self._backend)
        if not (logits.itemsize == 2 if backend == "native" else head):
            return None  # it would be no faster, and give the same
        counted = (targets := targets.to(device)) != ignore_index
        total = token_losses(logits, targets, counted, backend, head).sum()
        divisor = counted.sum() if num_items_in_batch is None else num_items_in_batch
        return total / (divisor.to(device) if isinstance(divisor, Tensor) else divisor)


def language_models(model: nn.Module) -> Iterator[Any]:
    """The transformers models in it that have a head, and hand its logits to the causal loss."""
    modules: Iterator[Any] = filter(huggingface.is_pretrained_model, model.modules())
    for module in modules:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        has_loss = code and "loss_function" in code.co_names and module.get_output_embeddings()
        if has_loss and _is_known(module.loss_function):
            yield module


def _is_known(loss: Any) -> bool:
    """Whether it is the code that `FusedLoss` was written for, compiled or not, and unpatched."""
    while hasattr(loss, "__wrapped__") and full_name(loss).startswith("torch._dynamo."):
        loss = loss.__wrapped__
    is_torchs = full_name(F.cross_entropy) == "torch.nn.functional.cross_entropy"
    return is_torchs and huggingface.is_causal_loss(loss)


def estimating_head(logits: Tensor, backend: str, requested: str) -> Head | None:
    """The head that gave the logits, if estimates of their gradient are allowed, and pay."""
    head = _head_of(logits) if logits.itemsize == 2 or backend != "native" else None
    outputs = min(head.x.numel(), logits.numel()) if head else 0
    is_large = outputs and backends.for_layer(backend, requested, outputs) == backend
    return head if is_large and backends.sparsity_pays(requested, logits.device) else None


def _head_of(logits: Tensor) -> Head | None:
    """The head, if the logits are `outer * tanh(inner * output)`, or a multiple of its output."""
    node: Any = logits.grad_fn
    slope, cap = 1.0, None
    while node is not None and _CALL not in node.metadata:
        name, (source, *others) = node.name(), [edge for edge, _ in node.next_functions]
        if name == "TanhBackward0" and cap is None:
            cap = slope
        elif name in ("MulBackward0", "DivBackward0") and others == [None]:
            factor = pytorch.constant_operand(node)
            if not (isinstance(factor, Tensor) and factor.is_cpu and factor.dim() == 0 and factor):
                return None
            slope *= float(factor) ** (1 if name == "MulBackward0" else -1)
        else:
            return None
        node = source
    head, version = (None, None) if node is None else node.metadata[_CALL]
    if head is None or head.x._version != version:
        return None
    return head._replace(slope=slope, curvature=slope / cap**2 if cap else 0.0)
