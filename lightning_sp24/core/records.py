"""The tensors that enter and leave a block's passes.

Autograd, operators and replays take flat lists. The order of each is written here, and only here.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from torch import Tensor

from lightning_sp24.backends.grouped import Routing
from lightning_sp24.core.operands import Cast, Saved, required
from lightning_sp24.core.plan import Plan

Flat = Sequence[Tensor | None]


class Parameters(NamedTuple):
    """A layer's weight and bias, or their gradients. A weight that is only held packed is None."""

    weight: Tensor | None
    bias: Tensor | None


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: Tensor
    """In fp32. It includes dropout's factor."""
    kept: Tensor | None
    """Dropout's zeros and ones, as [T, I] in the layer's dtype."""


class Inputs(NamedTuple):
    """What forward takes. A `Cast` without rows may still bring a mask or a scale."""

    x: Tensor
    scores: Tensor | None
    adapters: Sequence[Adapter]
    parameters: Sequence[Parameters]
    x_cast: Cast
    weight_casts: Sequence[Cast]
    routing: Routing | None

    @staticmethod
    def constants(casts: Iterable[Cast], routing: Routing | None) -> Flat:
        """What follows the tensors that can have a gradient. The input's cast comes first."""
        return [tensor for record in (*casts, routing or ()) for tensor in record]

    @staticmethod
    def rows(plan: Plan, flat: Flat) -> int:
        """How many rows each layer multiplies: the tokens, or their choices of experts."""
        x, places = required(flat[0]), flat[-1]
        return required(places).numel() if plan.layers[0].experts else math.prod(x.shape[:-1])

    @classmethod
    def unflatten(cls, plan: Plan, flat: Flat) -> Self:
        rest: Iterator[Any] = iter(flat)
        x, scores = islice(rest, 2)
        adapters = [Adapter(*islice(rest, 4)) for _ in plan.adapted]
        parameters = [Parameters(*islice(rest, 2)) for _ in plan.layers]
        x_cast, *weight_casts = [Cast(*islice(rest, 4)) for _ in range(1 + len(plan.layers))]
        return cls(x, scores, adapters, parameters, x_cast, weight_casts, _routing(plan, rest))


@dataclass
class ForBackward:
    """What forward saves. Backward drops the large tensors as soon as they have served."""

    x: Saved
    weights: list[Saved]
    inner: list[Tensor]
    """The outputs of the first layers, which the activation reads."""
    routing: Routing | None
    scores: Tensor | None
    outputs: Tensor | None
    """The outputs of the experts, for the gradient of the scores."""
    adapters: Sequence[Adapter]
    plain_x: Tensor | None
    """The input in the layers' dtype, which only adapters need."""

    def flatten(self) -> Flat:
        records: list[Flat] = [self.x, *self.weights, self.inner]
        if self.routing is not None:
            records += self.routing, (self.scores, self.outputs)
        if self.adapters:
            records += ([self.plain_x, *[adapter.kept for adapter in self.adapters]],)
            records += [adapter[:3] for adapter in self.adapters]
        return [tensor for record in records for tensor in record]

    @staticmethod
    def take_adapters(plan: Plan, flat: Flat) -> tuple[Flat, list[Tensor]]:
        """Split off the adapters' own tensors, which come last, and no recomputation changes."""
        end = len(flat) - 3 * len(plan.adapted)
        return flat[:end], list(map(required, flat[end:]))

    @classmethod
    def unflatten(cls, plan: Plan, flat: Flat) -> Self:
        rest: Iterator[Any] = iter(flat)
        x, *weights = [Saved(*islice(rest, 3)) for _ in range(1 + len(plan.layers))]
        count = len(plan.first_layers) if plan.saves_inner else 0
        inner = [matrix.contiguous() for matrix in islice(rest, count)]
        routing = _routing(plan, rest)
        scores, outputs = (None, None) if routing is None else islice(rest, 2)
        plain_x, *dropouts = islice(rest, 1 + len(plan.adapted)) if plan.adapted else [None]
        adapters = [Adapter._make((*islice(rest, 3), kept)) for kept in dropouts]
        return cls(x, weights, inner, routing, scores, outputs, adapters, plain_x)


class Outputs(NamedTuple):
    ys: Sequence[Tensor]
    """One for each of the plan's last layers."""
    saved: ForBackward
    kept: Sequence[Cast]
    """The casts of weights that the plan hands out."""

    def flatten(self) -> Flat:
        return [*self.ys, *self.saved.flatten(), *[tensor for cast in self.kept for tensor in cast]]

    @staticmethod
    def take_kept(plan: Plan, flat: Flat) -> tuple[Flat, list[Cast]]:
        """Split off the kept casts. The outputs and what is saved stay flat, for autograd."""
        end = len(flat) - 4 * plan.kept_casts
        return flat[:end], [Cast(*flat[start : start + 4]) for start in range(end, len(flat), 4)]


class Gradients(NamedTuple):
    """What backward gives, in the order of the `Inputs`."""

    x: Tensor | None
    scores: Tensor | None
    adapters: Flat
    parameters: Sequence[Parameters]

    def flatten(self) -> Flat:
        return [self.x, self.scores, *self.adapters, *chain(*self.parameters)]


def _routing(plan: Plan, rest: Iterator[Tensor | None]) -> Routing | None:
    return Routing(*map(required, islice(rest, 3))) if plan.layers[0].experts else None
