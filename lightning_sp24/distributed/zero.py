"""DeepSpeed ZeRO: the optimizer updates flat partitions of fp32 masters, and the model computes
with a copy of them, whole in stages 1 and 2 and partitioned in stage 3.
"""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.distributed.flat import FlatStore
from lightning_sp24.distributed.ranks import all_gather
from lightning_sp24.internals import deepspeed
from lightning_sp24.weights.store import WeightStore, oriented


class ZeroStore(FlatStore):
    def __init__(
        self, layer: Any, runs: list[range], engine: Any, master: Tensor | None, offset: int
    ) -> None:
        """This rank's run lies at `offset` in `master`. A frozen weight has no master."""
        self._parameter, self.master, self._offset = layer.weight, master, offset
        super().__init__(layer, runs, engine.optimizer.dp_process_group)
        self.device = self._parameter.new_empty(0, device=engine.device).device
        self.is_gathered = deepspeed.is_partitioned(self._parameter)

    @property
    def parameter(self) -> Any:
        return self._parameter

    @property
    def has_gradient(self) -> bool:
        return self.master is not None  # which gets zeros for a layer that was not called

    @property
    def gradient(self) -> Tensor | None:
        grad = None if self.master is None or not self._run else self.master.grad
        return None if grad is None else self._part_of(grad, self._offset)

    @property
    def kind(self) -> tuple[object, ...]:
        return super().kind, self.master is None, self.local().dtype, self.local().device

    def local(self, like_parameter: Tensor | None = None) -> Tensor:
        if like_parameter is not None and like_parameter is not self._parameter:
            return super().local(like_parameter)  # a state dict's entry, which is whole
        if self.master is None:
            return self._part_of(self._parameter.ds_tensor, 0)
        return self._part_of(self.master, self._offset)

    def copies(self) -> list[Tensor]:
        if not self.is_gathered:
            return [oriented(self.layer, self._parameter.data)]
        return [] if self.master is None else [self._part_of(self._parameter.ds_tensor, 0)]

    def after_write(self) -> None:
        """Stage 3 keeps small weights gathered, and gathers a freed one again when it is needed."""
        if self.is_gathered and self._parameter.numel():
            self._parameter.partition()

    def whole_bias(self) -> Tensor | None:
        if (bias := self.layer.bias) is None or not deepspeed.is_partitioned(bias):
            return super().whole_bias()
        shard = bias.ds_tensor.detach().to(self.device)
        return all_gather(shard, self._ranks).flatten()[: bias.ds_numel]

    def _part_of(self, flat: Tensor, offset: int) -> Tensor:
        return self.as_part(flat.data.narrow(0, offset, len(self._run)))


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    """The stores of ZeRO's weights: in stages 1 and 2, the trained ones only. A collective."""
    if (engine := deepspeed.find_engine(wrapper)) is None:
        return {}
    zero = engine.optimizer
    places = deepspeed.places(zero, layers)
    by_rank: list[Any] = [None] * zero.dp_process_group.size()
    dist.all_gather_object(by_rank, [run for run, _, _ in places.values()], zero.dp_process_group)
    return {
        layer: ZeroStore(layer, [runs[index] for runs in by_rank], engine, master, offset)
        for index, (layer, (_, master, offset)) in enumerate(places.items())
    }


def reshard(wrapper: nn.Module) -> None:
    engine = deepspeed.find_engine(wrapper)
    if engine is not None and deepspeed.is_stage_3(engine.optimizer):
        engine.optimizer.checkpoint_event_prologue()  # which frees all that has been prefetched
