"""Registering operators, and deciding when a call may skip them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lightning_sp24.backends.program import Buffer
from lightning_sp24.internals import pytorch

_PLAIN = frozenset({Tensor, torch.nn.Parameter, Buffer})
_LIBRARY = torch.library.Library("lightning_sp24", "DEF")
_Body = TypeVar("_Body", bound=Callable[..., object])


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor holds real data and nothing is tracing or watching the operations."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN
        and not pytorch.dispatch_modes()
        and not pytorch.is_jit_tracing()
    )


def is_in_backward() -> bool:
    """Whether this runs in a backward pass, as calls that activation checkpointing repeats do."""
    return pytorch.graph_task() != -1


def all_eager(*tensors: Tensor) -> bool:
    """Whether all of a layer's tensors are eager, and functorch has wrapped none of them."""
    return (
        is_eager(tensors[0])
        and _PLAIN.issuperset(map(type, tensors))
        and not pytorch.is_under_functorch()
    )


def as_results(parts: Iterable[Tensor | None]) -> list[Tensor]:
    """The tensors among `parts`, contiguous and apart, as an operator has to return them."""
    results: list[Tensor] = []
    for part in parts:
        if part is not None:
            is_alias = bool(results) and part.data_ptr() == results[-1].data_ptr()
            copy = is_alias or not part.is_contiguous()
            results.append(part.clone(memory_format=torch.contiguous_format) if copy else part)
    return results


def spread(results: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    """Undoes `as_results`: a None for each that is not `present`."""
    return [results[sum(present[:i])] if present[i] else None for i in range(len(present))]


def _without_gradients(body: Callable[..., object]) -> Callable[..., object]:
    """Switch gradients off around `body` only if they are on, as switching takes microseconds."""
    switching = torch.no_grad()(body)
    return lambda *args: (switching if torch.is_grad_enabled() else body)(*args)


def operator(fake: Callable[..., object], leader: int = 0) -> Callable[[_Body], _Body]:
    """Register the decorated function, by its name and annotations, as an operator on every device.

    Call it by position. A call skips the dispatcher if argument number `leader` is an eager tensor.
    """

    def register(body: _Body) -> _Body:
        name = body.__name__.lstrip("_")
        schema = torch.library.infer_schema(body, mutates_args=(), op_name=name)
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, _without_gradients(body), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"lightning_sp24::{name}", fake, lib=_LIBRARY)
        registered = getattr(torch.ops.lightning_sp24, name)

        def call(*args: Any) -> Any:
            return (body if is_eager(args[leader]) else registered)(*args)

        return cast(_Body, call)

    return register
