"""Keeping a group's hidden values from all but the optimizer, at no cost until someone looks.

The values lie in the parameters. Outside the optimizer's step those are watched, and the first use
of one conceals them: it is masked in place, and a copy is set aside until training goes on.
"""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_sp24.errors import warn
from lightning_sp24.weights import watch

if TYPE_CHECKING:
    from lightning_sp24.weights.state import WeightState

_PATIENCE = 8
"""Steps for which views may live unremarked, as those of a checkpoint being written do."""


class Cover:
    def __init__(self) -> None:
        self.concealed: set[WeightState] = set()
        self.eager: set[WeightState] = set()
        """Those that train eagerly. Only they are watched in a batch: a compiler would notice."""
        self.is_in_batch = False
        self._watched: list[Tensor] = []
        self._steps_with_views = 0

    def watch(self, weights: Sequence["WeightState"], in_batch: bool) -> None:
        self.is_in_batch = in_batch
        if in_batch and not self.eager.issuperset(weights):
            self._unwatch()
            weights = list(filter(self.eager.__contains__, weights))
        if len(weights) != len(self._watched):
            self._unwatch()
            self._watched = list(map(attrgetter("parameter"), weights))
            watch.set_watched(self._watched, True)

    def meet(self, weight: "WeightState") -> None:
        """Its first eager training call."""
        self.eager.add(weight)
        if type(weight.parameter) is not watch.WatchedParameter:
            self._watched.append(weight.parameter)
            watch.set_watched([weight.parameter], True)

    def conceal_viewed(self, weights: Sequence["WeightState"]) -> None:
        with watch.unwatched():
            viewed = list(
                compress(weights, watch.have_views(map(attrgetter("parameter"), weights)))
            )
        for weight in viewed:
            weight.conceal()
        self._steps_with_views = self._steps_with_views + 1 if viewed else 0
        if self._steps_with_views == _PATIENCE:
            warn(
                f"Other tensors view {len(viewed)} of the 2:4 weights, as those of a state_dict() "
                "that is kept do. So these are masked in place after every step, which takes time. "
                "If nothing reads the views, delete or clone them."
            )

    def reveal(self) -> None:
        while self.concealed:
            next(iter(self.concealed)).reveal()

    def lift(self) -> None:
        self.is_in_batch = False
        self.reveal()
        self._unwatch()

    def _unwatch(self) -> None:
        watch.set_watched(self._watched, False)
        self._watched = []
