"""Refusing, by name and before the first step, the set-ups in which a run would go wrong."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_sp24.nn.convert import listing
from lightning_sp24.nn.sharded import is_dtensor, is_fsdp_class

_USE_FSDP2 = (
    "Use DDP, or shard with FSDP2: ModelParallelStrategy and `fully_shard` in Lightning, "
    "`fsdp=True` in the HuggingFace Trainer."
)
_REMEDIES = {
    "DataParallel": (
        "The HuggingFace Trainer uses it when it sees several GPUs. Launch DDP with torchrun or "
        "accelerate, or set CUDA_VISIBLE_DEVICES=0."
    ),
    "DeepSpeed": _USE_FSDP2,
    "FSDP1 (FSDPStrategy, FullyShardedDataParallel)": _USE_FSDP2,
    "a model spread out by device_map": f"Load it onto one device. {_USE_FSDP2}",
    "tensor parallelism": _USE_FSDP2,
}
DATA_PARALLEL, DEEPSPEED, FSDP1, DEVICE_MAP, TENSOR_PARALLELISM = _REMEDIES

# By name, so that nothing has to be imported in order to be refused.
_CLASSES = {
    "DataParallel": DATA_PARALLEL,
    "DeepSpeedEngine": DEEPSPEED,
    "DeepSpeedStrategy": DEEPSPEED,
    "FSDPStrategy": FSDP1,
    "FullyShardedDataParallel": FSDP1,
}


def unsupported(setup: str, detail: str = "") -> RuntimeError:
    return RuntimeError(f"lightning_sp24 does not support {setup}{detail}. {_REMEDIES[setup]}")


def check_engine(engine: object) -> None:
    """`engine` is a strategy, or a module that may be wrapping the model."""
    for cls in type(engine).__mro__:
        if cls.__name__ in _CLASSES:
            raise unsupported(_CLASSES[cls.__name__])


def check_model(model: nn.Module) -> None:
    for module in model.modules():
        check_engine(module)
        attributes = vars(module)
        if "_hf_hook" in attributes or len(set(attributes.get("hf_device_map", {}).values())) > 1:
            raise unsupported(DEVICE_MAP)
        if (attributes.get("_tp_size") or 1) > 1:
            raise unsupported(TENSOR_PARALLELISM)


def check_sharding(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """A distributed weight has to be one that FSDP2 makes whole for the forward pass."""
    gathered = {
        inner
        for outer in model.modules()
        if is_fsdp_class(type(outer))
        for inner in outer.modules()
    }
    split = [
        name
        for name, layer in layers.items()
        if is_dtensor(layer.weight) and not (layer in gathered and _is_sharded_once(layer.weight))
    ]
    if split:
        raise unsupported(TENSOR_PARALLELISM, f", which splits {listing(split)}")


def _is_sharded_once(weight: Any) -> bool:
    *outer, inner = weight.placements
    return inner.is_shard() and all(placement.is_replicate() for placement in outer)
