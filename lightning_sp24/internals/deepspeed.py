"""DeepSpeed's tables and settings. Its `safe_get_*` functions would gather a whole weight for every
access.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor, nn

OPTIMIZERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
_Places = dict[nn.Module, tuple[range, Tensor | None, int]]


def places(zero: Any, layers: Iterable[Any]) -> _Places:
    """The run of each weight's entries that this rank holds, its master, and its offset there."""
    if is_stage_3(zero):
        return _places_in_stage_3(zero, layers)
    groups = zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True)
    masters = {id(parameter): master for group, master in groups for parameter in group}
    found: _Places = {}
    for layer in layers:
        if (master := masters.get(id(layer.weight))) is None:
            continue
        if (mapping := layer.weight._hp_mapping) is None:
            found[layer] = range(0), master, 0
        else:
            run, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
            found[layer] = range(run.start, run.start + run.numel), master, offset
    return found


def _places_in_stage_3(zero: Any, layers: Iterable[Any]) -> _Places:
    found: _Places = {}
    for layer in layers:
        weight = layer.weight
        length = weight.partition_numel()
        start = min(length * zero.dp_process_group.rank(), weight.ds_numel)
        group, offset, _ = zero.grad_position.get(zero.get_param_id(weight), (None, 0, 0))
        master = None if group is None else zero.fp32_partitioned_groups_flat[group]
        found[layer] = range(start, min(start + length, weight.ds_numel)), master, offset
    return found


def optimized_ids(engine: Any) -> set[int]:
    """The ids of the parameters that ZeRO trains, which its optimizer's groups no longer hold."""
    zero = engine.optimizer
    groups = zero.fp16_groups if is_stage_3(zero) else zero.bit16_groups
    return set(map(id, chain.from_iterable(groups)))


def inner_optimizers(engine: Any) -> list[Any]:
    """ZeRO's optimizer, and any that steps what partial offloading leaves on the GPU."""
    return [engine.optimizer.optimizer, getattr(engine.optimizer, "backup_optimizer", None)]


def is_engine(module: nn.Module) -> bool:
    """Recognises DeepSpeed's engine by name, because importing it takes seconds."""
    return any(cls.__name__ == "DeepSpeedEngine" for cls in type(module).__mro__)


def find_engine(wrapper: nn.Module) -> Any:
    """The engine that runs ZeRO, if there is one. It is the wrapper, or just inside Fabric's."""
    engines: Iterable[Any] = filter(is_engine, (wrapper, *wrapper.children()))
    return next(filter(lambda engine: type(engine.optimizer).__name__ in OPTIMIZERS, engines), None)


def unsupported_feature(engine: Any) -> str | None:
    """Names a feature in use that keeps the weights elsewhere, or updates them unheard."""

    def setting(name: str, source: Any = engine) -> Any:
        value = getattr(source, name, 0)  # older versions lack some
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
