"""What a run does to weights that it treats alike: a few launches a step for all of them.

A step has three passes. When it begins, `refresh` chooses new masks. Before the optimizer updates
the weights, `merge` gives them their pruned values, and afterwards `split` takes those out again.
What reads a sharded weight or chooses its mask is a collective.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.internals.pytorch import tree_map_only
from lightning_sp24.weights.state import WeightState

Weights = Sequence[WeightState]
_Row = TypeVar("_Row", bound=tuple[Any, ...])


class WeightGroup:
    def __init__(self, weights: Weights) -> None:
        self.weights, self._store = weights, weights[0].store
        self._rule, self._backend = weights[0].config.rule, weights[0].config.backend
        self.values_can_return = True
        """Whether the schedule may yet move or drop the masks. If not, no pruned value is held."""

    @classmethod
    def partition(cls, weights: Iterable[WeightState]) -> list[Self]:
        alike = defaultdict(list)
        for weight in weights:
            role = weight.is_fixed, weight.is_constant
            alike[weight.config, weight.store.kind, role, weight.schedule].append(weight)
        return list(map(cls, alike.values()))

    def masked(self) -> list[WeightState]:
        return [weight for weight in self.weights if weight.mask is not None]

    def update_masking(self) -> None:
        """Masks the weights that are due a mask and lack one, and unmasks those that are not."""
        self.unmask([weight for weight in self.masked() if not weight.is_due_a_mask])
        due = (weight for weight in self.weights if weight.mask is None and weight.is_due_a_mask)
        if joining := list(due):
            self.mask(joining, self._choose(joining))
        for weight in self.masked():
            self._hold_pruned(weight)

    def mask(self, weights: Weights, chosen: Sequence[Tensor]) -> None:
        """Splits unmasked weights by these masks."""
        for weight, mask in zip(weights, chosen, strict=True):
            weight.set_mask(mask)
            if not weight.pruned:
                self._hold_pruned(weight)
            weight.is_merged = True
        self.split(weights)

    def unmask(self, weights: Weights) -> None:
        self.merge(weights)
        for weight in weights:
            weight.set_mask(None)
            weight.store.after_write()

    def merge(self, weights: Weights) -> None:
        weights = [weight for weight in weights if not weight.is_merged]
        parts = [part for weight in weights for part in weight.parts()]
        if self._store.is_sharded:  # a rank cannot change its masks by itself
            parts = [part for part in parts if part.pruned is not None]
        rule = None if self._store.is_sharded else self._rule
        for lot in self._on_device(parts, written=(0,)):
            ops.merge_(lot, rule, self._backend)
        for weight in weights:
            weight.is_merged = True

    def split(self, weights: Weights) -> None:
        weights = [weight for weight in weights if weight.is_merged]
        for weight in weights:  # first, as a second split after a Ctrl-C would lose the values
            weight.is_merged, weight.stamp = False, weight.current_stamp()
        parts = [part for weight in weights for part in weight.parts()]
        for lot in self._on_device(parts, written=(0, 2)):
            ops.split_(lot, self._backend)
        for weight in weights:
            weight.store.after_write()

    def refresh(self, weights: Weights) -> None:
        masked = (weight for weight in weights if weight.mask is not None)
        weights = [weight for weight in masked if not (weight.is_fixed or weight.is_constant)]
        if self._store.is_sharded or any(weight.input_norms is not None for weight in weights):
            self.merge(weights)
            for weight in weights:
                weight.previous_mask = weight.mask
            self.mask(weights, self._choose(weights))
        elif weights:
            parts, previous = [weight.parts()[0] for weight in weights], []
            for weight, part in zip(weights, parts, strict=True):
                if weight.previous_mask is None:
                    weight.previous_mask = part.mask.clone()
                previous.append(weight.previous_mask)
            ops.refresh_(parts, previous, self._rule, self._backend)

    def take_writes(self, checks_all: bool = False) -> list[WeightState]:
        """Masks the weights again that other code has written, and gives those that were not 2:4.

        The pruned values stay, unless the weight has been replaced: by other values in
        `load_state_dict`, or by another 2:4 matrix. A write that leaves no trace is met by `merge`.
        """
        self.split(self.weights)  # after a step that failed
        cut = []
        for weight in self.masked():
            is_written = weight.stamp != weight.current_stamp()
            is_due = (is_written or checks_all) and not self._store.is_sharded
            if is_due or weight.sums_before_load is not None:
                cut += [weight] * self._take_write(weight)
            elif is_written and weight.store.state_dict_has_views:
                self._check_shard(weight)
        return cut

    def add_masked_decay(self, stepped: Set[int], decay: float, grad_scale: Tensor | None) -> None:
        """Adds masked decay to the gradients of the merged weights whose ids are `stepped`."""
        operands = [
            (grad, weight.store.local(), weight.store.cut_mask(weight.mask))
            for weight in self.weights
            if weight.pruned and weight.mask is not None and id(weight.store.parameter) in stepped
            if (grad := weight.store.gradient) is not None
        ]
        for lot in self._on_device(operands, written=(0,)):
            grads, values, kept = zip(*lot, strict=True)
            ops.add_masked_decay_(grads, values, kept, decay, self._backend, grad_scale)

    def tally(self, weights: Weights) -> Tensor:
        """`ops.tally` of this rank's parts of masked weights, as if they were merged."""
        operands, held = [], []
        for weight in weights:
            part, store, mask = weight.parts()[0], weight.store, weight.mask
            assert mask is not None
            previous = mask if weight.previous_mask is None else weight.previous_mask
            operands.append((part.values, store.cut_mask(mask), store.cut_mask(previous)))
            held.append(part.values.new_zeros(1) if part.pruned is None else part.pruned)
        sums = []
        for lot in self._on_device(operands, written=()):
            values, kept, before = zip(*lot, strict=True)
            sums.append(ops.tally(values, kept, before, self._backend))
        rows = torch.cat(sums)
        rows[:, 3] += torch.stack(torch._foreach_norm(held, 2, torch.float64)).square().to(rows)
        return rows

    def _hold_pruned(self, weight: WeightState) -> None:
        """Makes room for the pruned values, or frees it. An uncalled layer needs them back."""
        if weight.is_fixed or (weight.known_used and not self.values_can_return):
            weight.pruned = []
        elif not weight.pruned:
            weight.pruned = [part.new_pruned() for part in weight.parts()]

    def _choose(self, weights: Weights, as_written: bool = False) -> list[Tensor]:
        fixed = [weight.fixed_mask for weight in weights if weight.fixed_mask is not None]
        if not weights or (fixed and not as_written):
            return fixed
        select = functools.partial(ops.select_masks_, rule=self._rule, backend=self._backend)
        if as_written or all(weight.input_norms is None for weight in weights):
            parts = {weight.store: weight.store.local() for weight in weights}
            return self._store.select_masks(parts, select)
        # One at a time, as scores are copies.
        scores = ({weight.store: weight.scores()} for weight in weights)
        return [mask for part in scores for mask in self._store.select_masks(part, select)]

    def _take_write(self, weight: WeightState) -> bool:
        """Masks a weight that other code has written, and gives whether it was not 2:4."""
        weight.uncut_load()
        weight.parts()  # whose mask follows a weight that has moved
        mask, present = weight.mask, weight.store.held_mask(weight.store.nonzeros())
        assert mask is not None
        strays, (best,) = present & ~mask, self._choose([weight], as_written=True)
        is_24 = not (present & ~best).any()
        if weight.was_replaced_by_load() or (is_24 and strays.any()):
            for pruned in weight.pruned:
                pruned.zero_()
        weight.sums_before_load = None
        mended = mask.where(strays == 0, best)
        self.merge([weight])
        self.mask([weight], [mended])
        return not is_24

    def _check_shard(self, weight: WeightState) -> None:
        """Refuses a 2:4 shard that was written in place, as other ranks may not know of it."""
        values, mask, _ = part = weight.parts()[0]
        kept = masks.expand(mask, *values.shape) if part.is_tiled else mask
        if values.masked_fill(kept, 0).any() and masks.is_24(values):
            raise RuntimeError(
                "Sharded weights were overwritten in place with another 2:4 model, which the run's "
                "masks would cut. Pass the state dict to load_state_dict() too, on every rank."
            )

    def _on_device(self, rows: Sequence[_Row], written: Sequence[int]) -> Iterator[list[_Row]]:
        """All rows at once, but offloaded ones one by one: a trip to the GPU beats the CPU."""
        if not (self._store.is_sharded and self._store.device.type == "cuda"):
            yield from filter(None, [list(rows)])
            return
        yield from filter(None, [[row for row in rows if not row[0].is_cpu]])
        for row in (row for row in rows if row[0].is_cpu):
            moved = tree_map_only(Tensor, lambda tensor: tensor.to(self._store.device), row)
            yield [moved]
            for index in (index for index in written if row[index] is not None):
                row[index].data.copy_(moved[index])
