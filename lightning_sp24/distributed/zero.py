"""DeepSpeed ZeRO: the optimizer updates flat partitions of fp32 masters, and the model computes
with a copy of them, whole in stages 1 and 2 and partitioned in stage 3.

Its `safe_get_*` functions gather a whole weight for every access, so this reads its tables.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_sp24.distributed.flat import FlatStore
from lightning_sp24.weights.store import WeightStore, oriented

OPTIMIZERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"


class ZeroStore(FlatStore):
    def __init__(
        self, layer: Any, runs: list[range], engine: Any, master: Tensor | None, offset: int
    ) -> None:
        """This rank's run lies at `offset` in `master`. A frozen weight has no master."""
        self._parameter, self.master, self._offset = layer.weight, master, offset
        super().__init__(layer, runs, engine.optimizer.dp_process_group)
        self.device = self._parameter.new_empty(0, device=engine.device).device
        self.is_gathered = is_partitioned(self._parameter)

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
        if (bias := self.layer.bias) is None or not is_partitioned(bias):
            return super().whole_bias()
        own = bias.ds_tensor.detach().to(self.device)
        whole = own.new_empty(len(own) * self.parts)
        dist.all_gather_into_tensor(whole, own, self._ranks)
        return whole[: bias.ds_numel]

    def _part_of(self, flat: Tensor, offset: int) -> Tensor:
        return self.as_part(flat.data.narrow(0, offset, len(self._run)))


def find_stores(wrapper: nn.Module, layers: Iterable[nn.Module]) -> dict[nn.Module, WeightStore]:
    """A collective. Stages 1 and 2 leave a frozen weight as it is."""
    if (engine := find_engine(wrapper)) is None:
        return {}
    zero = engine.optimizer
    places = _places_in_stage_3(zero, layers) if is_stage_3(zero) else _places(zero, layers)
    by_rank: list[Any] = [None] * zero.dp_process_group.size()
    dist.all_gather_object(by_rank, [run for run, _, _ in places.values()], zero.dp_process_group)
    return {
        layer: ZeroStore(layer, [runs[index] for runs in by_rank], engine, master, offset)
        for index, (layer, (_, master, offset)) in enumerate(places.items())
    }


_Places = dict[nn.Module, tuple[range, Tensor | None, int]]


def _places(zero: Any, layers: Iterable[Any]) -> _Places:
    masters = {
        id(parameter): master
        for group, master in zip(
            zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True
        )
        for parameter in group
    }
    places: _Places = {}
    for layer in layers:
        if (master := masters.get(id(layer.weight))) is None:
            continue
        if (mapping := layer.weight._hp_mapping) is None:
            places[layer] = range(0), master, 0
        else:
            own, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
            places[layer] = range(own.start, own.start + own.numel), master, offset
    return places


def _places_in_stage_3(zero: Any, layers: Iterable[Any]) -> _Places:
    places: _Places = {}
    for layer in layers:
        weight = layer.weight
        length = weight.partition_numel()
        start = min(length * zero.dp_process_group.rank(), weight.ds_numel)
        group, offset, _ = zero.grad_position.get(zero.get_param_id(weight), (None, 0, 0))
        master = None if group is None else zero.fp32_partitioned_groups_flat[group]
        places[layer] = range(start, min(start + length, weight.ds_numel)), master, offset
    return places


def reshard(wrapper: nn.Module) -> None:
    if (engine := find_engine(wrapper)) is not None and is_stage_3(engine.optimizer):
        engine.optimizer.checkpoint_event_prologue()  # which frees all that has been prefetched


def optimized_ids(engine: Any) -> set[int]:
    """Of the model's own parameters, which the optimizer's groups no longer hold."""
    zero = engine.optimizer
    groups = zero.fp16_groups if is_stage_3(zero) else zero.bit16_groups
    return set(map(id, chain.from_iterable(groups)))


def inner_optimizers(engine: Any) -> list[Any]:
    """The second steps the partitions that partial offloading leaves on the GPU."""
    return [engine.optimizer.optimizer, getattr(engine.optimizer, "backup_optimizer", None)]


def entries_on_other_ranks(wrapper: nn.Module) -> int:
    """What counting the model's parameters misses, as stage 3 leaves them empty."""
    parameters: Iterable[Any] = wrapper.parameters()
    return sum(it.ds_numel - it.numel() for it in parameters if is_partitioned(it))


def whole_shapes(wrapper: nn.Module) -> dict[int, tuple[int, ...]]:
    parameters: Iterable[Any] = wrapper.parameters()
    return {id(it): it.ds_shape for it in parameters if is_partitioned(it)}


def is_engine(module: nn.Module) -> bool:
    """By name, because importing DeepSpeed takes seconds."""
    return any(cls.__name__ == "DeepSpeedEngine" for cls in type(module).__mro__)


def find_engine(wrapper: nn.Module) -> Any:
    """The engine that runs ZeRO, if there is one. It is the wrapper, or just inside Fabric's."""
    engines: Iterable[Any] = filter(is_engine, (wrapper, *wrapper.children()))
    return next((it for it in engines if type(it.optimizer).__name__ in OPTIMIZERS), None)


def unsupported_feature(engine: Any) -> str | None:
    """Each of these keeps a master or a copy of the weights elsewhere, or updates it unheard."""

    def setting(name: str, owner: Any = engine) -> Any:
        value = getattr(owner, name, 0)  # older versions lack some
        return value() if callable(value) else value

    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    inner = type(getattr(zero, "optimizer", None)).__name__
    features = {
        "pipeline parallelism": setting("pipeline_parallelism"),
        "at stage 0": not stage,
        f"with {type(zero).__name__}": type(zero).__name__ not in OPTIMIZERS,
        "MoE layers": setting("has_moe_layers"),
        "AutoTP": setting("autotp_size") > 1,
        "sequence parallelism": setting("sequence_parallel_size") > 1,
        "with a model-parallel `mpu`": getattr(engine, "mpu", None) is not None,
        "NVMe offload": setting("swap_optimizer", zero) or setting("params_in_nvme_and_cpu", zero),
        "ZeRO++": setting("zero_hpz_partition_size") > 1
        or setting("zero_quantized_weights")
        or setting("zero_quantized_nontrainable_weights"),
        "ZenFlow": setting("zenflow", zero),
        "with Muon": "Muon" in inner,
        "with DeepCompile": setting("is_deepcompile_enabled"),
        "with decoupled checkpoints": setting("is_decoupled", setting("checkpoint_engine")),
    }
    return next((name for name, is_on in features.items() if is_on), None)


def is_stage_3(zero: Any) -> bool:
    return type(zero).__name__ == OPTIMIZERS[1]


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def is_managed(parameter: Any) -> bool:
    return is_partitioned(parameter) or hasattr(parameter, "_hp_mapping")
