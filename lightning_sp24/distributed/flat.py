"""A weight of which each rank holds a run, perhaps empty, of the flattened entries.

A band is four rows of the weight as it is stored, and so a run of whole tiles.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.weights.store import SelectInto, WeightStore, is_transposed, oriented

_Pieces = list[tuple[Tensor, Tensor]]
"""Matrices of whole tiles, each with the place of its mask, which need not be contiguous."""


class FlatStore(WeightStore):
    """A part is a matrix of whole bands if the run allows, and of one row otherwise."""

    is_sharded = True
    state_dict_has_views = False

    def __init__(self, layer: nn.Module, runs: Sequence[range], ranks: Any) -> None:
        """The `runs` of the process group's `ranks` cover the weight once. One run is all of it."""
        super().__init__(layer)
        self._ranks, self.parts = ranks, len(runs)
        self._run = runs[ranks.rank() % self.parts]
        self._is_transposed = is_transposed(layer)
        self._stored_shape = self.shape[::-1] if self._is_transposed else self.shape
        self._size, self._band = math.prod(self.shape), 4 * self._stored_shape[1]
        starts = (run.start for run in runs if run)
        self._seams = sorted({start // self._band for start in starts if start % self._band})
        """The bands that ranks share."""
        start, stop = self._run.start, self._run.stop
        end = -(-stop // self._band) if stop == self._size else stop // self._band
        self._own_bands = range(-(-start // self._band), end if self._run else 0)
        self.holds_whole_tiles = bool(self._run) and self._entries(self._own_bands) == self._run

    @property
    def kind(self) -> tuple[object, ...]:
        return super().kind, self._ranks, self.parts

    def as_part(self, run: Tensor) -> Tensor:
        return self._as_matrix(run) if self.holds_whole_tiles else run.unsqueeze(0)

    def cut(self, whole: Tensor) -> Tensor:
        stored = oriented(self.layer, whole).flatten()
        return self.as_part(stored[self._run.start : self._run.stop])

    def cut_mask(self, mask: Tensor) -> Tensor:
        if self.holds_whole_tiles:
            mask = self._of_bands(mask, self._own_bands).contiguous()
        elif not self._run:
            mask = mask.new_empty((1, 0))
        else:
            bands = range(self._run.start // self._band, -(-self._run.stop // self._band))
            entries = self._entries(bands)
            shape = len(entries) // self._stored_shape[1], self._stored_shape[1]
            kept = masks.expand(self._of_bands(mask, bands), *shape[:: 1 - 2 * self._is_transposed])
            run = oriented(self.layer, kept).flatten()[self._run.start - entries.start :]
            mask = masks.compress(run[: len(self._run)].unsqueeze(0))
        return mask.to(self.local().device)

    def gather(self, local: Tensor) -> Tensor:
        return self._as_matrix(self._join(self._as_run(local), self._run.start, self._size))

    @classmethod
    def select_masks(cls, parts: Mapping[Self, Tensor], select: SelectInto) -> list[Tensor]:
        """Each rank chooses for its own bands, and one collective joins all the masks."""
        first, out = next(iter(parts)), [store.new_mask() for store in parts]
        flat = out[0].new_zeros(sum(sizes := list(map(Tensor.numel, out))))
        joined = list(map(Tensor.view_as, flat.split(sizes), out))
        runs = [store._as_run(part) for store, part in parts.items()]
        weights = list(zip(parts, runs, joined, strict=True))
        pieces = [
            (store._as_matrix(store._overlap(run, bands)[1]), store._of_bands(mask, bands))
            for store, run, mask in weights
            if (bands := store._own_bands)
        ]
        # Offloaded masters visit the device one at a time.
        for lot in [pieces] if runs[0].device == first.device else ([piece] for piece in pieces):
            _select_into([(matrix.to(first.device), place) for matrix, place in lot], select)
        for lot in first._joined_seams(weights):
            _select_into(lot if first._ranks.rank() == 0 else [], select)
        # As bytes, because NCCL has no int16. All ranks but one add zeros, so nothing carries.
        first._sum_(flat.view(torch.uint8))
        torch._foreach_copy_(out, joined)
        return out

    def _joined_seams(self, weights: Sequence[tuple[Self, Tensor, Tensor]]) -> Iterator[_Pieces]:
        """The bands that ranks share of each store's run and mask, in lots of a layer's size."""
        stores, runs, _ = zip(*weights, strict=True)
        seams = [
            (store, run, mask, range(band, band + 1))
            for store, run, mask in weights
            for band in store._seams
        ]
        largest, widest = max(store._size for store in stores), max(store._band for store in stores)
        count = max(largest // widest, 1)
        for lot in (seams[start : start + count] for start in range(0, len(seams), count)):
            sizes = [len(store._entries(band)) for store, _, _, band in lot]
            values, pieces = runs[0].new_zeros(sum(sizes), device=self.device), []
            for (store, run, mask, band), whole in zip(lot, values.split(sizes), strict=True):
                offset, held = store._overlap(run, band)
                whole[offset : offset + len(held)] = held
                pieces.append((store._as_matrix(whole), store._of_bands(mask, band)))
            self._sum_(values)
            yield pieces

    def _join(self, run: Tensor, start: int, size: int) -> Tensor:
        # A sum, because the ranks' runs can differ in length by as much as the whole tensor.
        whole = run.new_zeros(size, device=self.device)
        whole[start : start + len(run)] = run
        return self._sum_(whole)

    def _sum_(self, tensor: Tensor) -> Tensor:
        if self.parts > 1:
            dist.all_reduce(tensor, group=self._ranks)
        return tensor

    def _entries(self, bands: range) -> range:
        return range(bands.start * self._band, min(bands.stop * self._band, self._size))

    def _overlap(self, run: Tensor, bands: range) -> tuple[int, Tensor]:
        """What this rank holds of the bands, and where in them that starts."""
        entries, held = self._entries(bands), self._run
        start, stop = max(entries.start, held.start), min(entries.stop, held.stop)
        if start >= stop:
            return 0, run[:0]
        return start - entries.start, run[start - held.start : stop - held.start]

    def _of_bands(self, mask: Tensor, bands: range) -> Tensor:
        return mask.narrow(int(self._is_transposed), bands.start, len(bands))

    def _as_matrix(self, run: Tensor) -> Tensor:
        return oriented(self.layer, run.view(-1, self._stored_shape[1]))

    def _as_run(self, part: Tensor) -> Tensor:
        return oriented(self.layer, part).flatten() if self.holds_whole_tiles else part[0]


def _select_into(pieces: _Pieces, select: SelectInto) -> None:
    if pieces:
        matrices, places = zip(*pieces, strict=True)
        chosen = [place.contiguous() for place in places]
        select(matrices, chosen)
        for place, mask in zip(places, chosen, strict=True):
            if mask is not place:
                place.copy_(mask)
