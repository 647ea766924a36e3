"""Handing a layer's cast input on to its siblings, as from a query to its key and value."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.core.plan import Plan

Cast = tuple[Any, Any, Any]
"""What `passes.cast_dense` gives."""


class _Offer(NamedTuple):
    source: weakref.ref[Tensor]
    terms: tuple[object, ...]
    cast: Cast
    takers: set[int]


_LATEST: list[_Offer | None] = [None]


def offer(plan: Plan, x: Tensor, owner: object, cast: Cast) -> None:
    """It stands until the next one, or until `x` goes.

    A write to `.data` moves no version counter. So a leaf, which may be a buffer that is filled
    again, is not shared, and no layer is served twice.
    """
    if not x.is_leaf:
        _LATEST[0] = _Offer(weakref.ref(x, _withdraw), _terms(plan, x), cast, {id(owner)})


def take(plan: Plan, x: Tensor, owner: object) -> Cast | None:
    it = _LATEST[0]
    if it is None or it.source() is not x or id(owner) in it.takers or it.terms != _terms(plan, x):
        return None
    it.takers.add(id(owner))
    return it.cast


def _terms(plan: Plan, x: Tensor) -> tuple[object, ...]:
    stream = x.is_cuda and torch._C._cuda_getCurrentRawStream(x.get_device())
    return x._version, stream, plan.dtype, plan.fp8, plan.weight_grad is None


def _withdraw(_: object) -> None:
    """Only the latest offer's reference is alive to call this."""
    _LATEST[0] = None
