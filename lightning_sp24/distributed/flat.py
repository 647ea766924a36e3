"""A weight of which each rank holds a run, perhaps empty, of the flattened entries.

A band is four rows of the weight as it is stored, and so a run of whole tiles.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.weights.store import SelectInto, WeightStore, is_transposed, oriented


class FlatStore(WeightStore):
    """A part is a matrix of whole bands if the run allows, and of one row otherwise."""

    is_sharded = True
    state_dict_has_views = False

    def __init__(self, layer: nn.Module, runs: Sequence[range], ranks: Any) -> None:
        """`runs` are those of all the `ranks`, and cover the weight once."""
        super().__init__(layer)
        self._ranks, self._run, self.parts = ranks, runs[ranks.rank()], ranks.size()
        self._is_transposed = is_transposed(layer)
        self._stored_shape = self.shape[::-1] if self._is_transposed else self.shape
        self._size, self._band = math.prod(self.shape), 4 * self._stored_shape[1]
        self._seams = sorted(
            {it.start // self._band for it in runs if it and it.start % self._band}
        )
        """The bands that ranks share."""
        start, stop = self._run.start, self._run.stop
        end = -(-stop // self._band) if stop == self._size else stop // self._band
        self._own_bands = range(-(-start // self._band), end if self._run else 0)
        self.holds_whole_tiles = bool(self._run) and self._entries(self._own_bands) == self._run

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
        # A sum, because the ranks' runs can differ in length by as much as the whole weight.
        whole = local.new_zeros(self._size, device=self.device)
        whole[self._run.start : self._run.stop] = self._as_run(local)
        dist.all_reduce(whole, group=self._ranks)
        return self._as_matrix(whole)

    @classmethod
    def select_masks(
        cls,
        stores: Sequence[Self],
        parts: Sequence[Tensor],
        out: Sequence[Tensor],
        select: SelectInto,
    ) -> None:
        """Each rank chooses for its own bands, and one collective joins all the masks."""
        first, sizes = stores[0], list(map(Tensor.numel, out))
        flat = out[0].new_zeros(sum(sizes))
        joined = [it.view(mask.shape) for it, mask in zip(flat.split(sizes), out, strict=True)]
        runs = [it._as_run(part) for it, part in zip(stores, parts, strict=True)]
        own = [
            (it._as_matrix(it._overlap(run, it._own_bands)[1]), it._of_bands(mask, it._own_bands))
            for it, run, mask in zip(stores, runs, joined, strict=True)
            if it._own_bands
        ]
        # Offloaded masters visit the device one at a time.
        for pieces in [own] if parts[0].device == first.device else ([it] for it in own):
            _select_into([(it.to(first.device), place) for it, place in pieces], select)
        for pieces in cls._joined_seams(stores, runs, joined):
            _select_into(pieces if first._ranks.rank() == 0 else [], select)
        # As bytes, because NCCL has no int16. All ranks but one add zeros, so nothing carries.
        dist.all_reduce(flat.view(torch.uint8), group=first._ranks)
        torch._foreach_copy_(list(out), joined)

    @classmethod
    def _joined_seams(
        cls, stores: Sequence[Self], runs: Sequence[Tensor], joined: Sequence[Tensor]
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """The shared bands and the places of their masks, in lots no larger than a layer."""
        seams = [
            (it, run, mask, range(band, band + 1))
            for it, run, mask in zip(stores, runs, joined, strict=True)
            for band in it._seams
        ]
        count = max(max(it._size for it in stores) // max(it._band for it in stores), 1)
        for lot in (seams[i : i + count] for i in range(0, len(seams), count)):
            sizes = [len(it._entries(band)) for it, _, _, band in lot]
            values = runs[0].new_zeros(sum(sizes), device=stores[0].device)
            pieces = []
            for (it, run, mask, band), whole in zip(lot, values.split(sizes), strict=True):
                offset, held = it._overlap(run, band)
                whole[offset : offset + len(held)] = held
                pieces.append((it._as_matrix(whole), it._of_bands(mask, band)))
            dist.all_reduce(values, group=stores[0]._ranks)
            yield pieces

    def _entries(self, bands: range) -> range:
        return range(bands.start * self._band, min(bands.stop * self._band, self._size))

    def _overlap(self, run: Tensor, bands: range) -> tuple[int, Tensor]:
        """What this rank holds of the bands, and where in them that starts."""
        entries, own = self._entries(bands), self._run
        start, stop = max(entries.start, own.start), min(entries.stop, own.stop)
        if start >= stop:
            return 0, run[:0]
        return start - entries.start, run[start - own.start : stop - own.start]

    def _of_bands(self, mask: Tensor, bands: range) -> Tensor:
        return mask.narrow(int(self._is_transposed), bands.start, len(bands))

    def _as_matrix(self, run: Tensor) -> Tensor:
        return oriented(self.layer, run.view(-1, self._stored_shape[1]))

    def _as_run(self, part: Tensor) -> Tensor:
        return oriented(self.layer, part).flatten() if self.holds_whole_tiles else part[0]


def _select_into(pieces: Sequence[tuple[Tensor, Tensor]], select: SelectInto) -> None:
    """Each is a matrix and the place of its mask, which need not be contiguous."""
    if pieces:
        matrices, places = zip(*pieces, strict=True)
        chosen = [it.contiguous() for it in places]
        select(matrices, chosen)
        for place, mask in zip(places, chosen, strict=True):
            if mask is not place:
                place.copy_(mask)
