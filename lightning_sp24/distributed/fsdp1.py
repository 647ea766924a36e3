"""FSDP1: each rank holds a run, perhaps empty, of the flattened weight."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.internals.sharding import flat_parameters
from lightning_sp24.weights.store import SelectInto, WeightStore, is_transposed, oriented


class Fsdp1Store(WeightStore):
    """A part is a matrix of one row, or the whole weight under NO_SHARD or on a single rank."""

    is_sharded = is_gathered = True
    state_dict_has_views = False

    def __init__(self, layer: Any, unit: Any, start: int, bias_start: int | None) -> None:
        self._slice, self._bias = layer.weight, layer.bias
        super().__init__(layer)
        self._start, self._bias_start, self._ranks = start, bias_start, unit.process_group
        self.holds_whole_tiles = self._slice.dim() == 2
        self.device, self.parts = (
            unit.compute_device,
            1 if self.holds_whole_tiles else self._ranks.size(),
        )

    @property
    def parameter(self) -> Tensor:
        return self._slice

    @property
    def has_gradient(self) -> bool:
        return self._slice.requires_grad  # an empty slice never has one

    def local(self, like_parameter: Tensor | None = None) -> Tensor:
        own = self._slice if like_parameter is None else like_parameter
        return super().local(own) if own.dim() == 2 else own.detach().unsqueeze(0)

    def cut(self, whole: Tensor) -> Tensor:
        if self.holds_whole_tiles:
            return whole
        return oriented(self.layer, whole).flatten().narrow(0, self._start, len(self._slice))[None]

    def cut_mask(self, mask: Tensor) -> Tensor:
        if not self.holds_whole_tiles:
            mask = masks.compress(self.cut(masks.expand(mask, *self.shape)))
        return mask.to(self._slice.device)

    def gather(self, local: Tensor) -> Tensor:
        if self.holds_whole_tiles:
            return local.to(self.device)
        shape = self.shape[:: -1 if is_transposed(self.layer) else 1]
        return oriented(self.layer, self._join(local[0], self._start, shape))

    def whole_bias(self) -> Tensor | None:
        if self.holds_whole_tiles or self._bias_start is None:
            return super().whole_bias()
        return self._join(self._bias.detach(), self._bias_start, self.shape[:1])

    @classmethod
    def select_masks(
        cls,
        stores: Sequence[Self],
        parts: Sequence[Tensor],
        out: Sequence[Tensor],
        select: SelectInto,
    ) -> None:
        for store, part, mask in zip(stores, parts, out, strict=True):
            select([store.gather(part)], [mask])

    def _join(self, run: Tensor, start: int, shape: Sequence[int]) -> Tensor:
        # A sum, because the ranks' runs can differ in length by as much as the whole weight.
        whole = run.new_zeros(shape, device=self.device)
        whole.view(-1)[start : start + len(run)] = run
        dist.all_reduce(whole, group=self._ranks)
        return whole


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    slices = {
        id(parameter): (unit, info.intra_param_start_idx or 0)
        for unit, flat in flat_parameters(wrapper)
        for parameter, info in zip(flat._params, flat._shard_param_infos, strict=True)
    }
    return {
        it: Fsdp1Store(it, *slices[id(it.weight)], slices.get(id(it.bias), (None, None))[1])
        for it in layers
        if id(it.weight) in slices
    }


def reshard(wrapper: nn.Module) -> None:
    for unit, _ in flat_parameters(wrapper):
        handle = unit._handle
        if unit._is_root and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(True)
