"""Refusing, by name and before the first step, the set-ups in which a run would go wrong."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum

from torch import nn
from torch.optim import Optimizer

from lightning_sp24.conversion.selection import Decision
from lightning_sp24.conversion.structure import adapted_layer
from lightning_sp24.distributed import tensor_parallel
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing
from lightning_sp24.internals import deepspeed, huggingface, sharding
from lightning_sp24.internals.sharding import is_dtensor, is_fsdp1
from lightning_sp24.weights.store import WeightStore

_USE_FSDP2 = (
    "Use DDP, or shard with FSDP2: ModelParallelStrategy and `fully_shard` in Lightning, "
    "`fsdp=True` in the HuggingFace Trainer."
)


class Unsupported(Enum):
    DATA_PARALLEL = (
        "DataParallel",
        "The HuggingFace Trainer uses it when it sees several GPUs. Launch DDP with torchrun or "
        "accelerate, or set CUDA_VISIBLE_DEVICES=0.",
    )
    DEEPSPEED = "DeepSpeed", "Use ZeRO stage 1, 2 or 3 without that. CPU offload works."
    DEVICE_MAP = "a model spread out by device_map", f"Load it onto one device. {_USE_FSDP2}"
    DORA = (
        "DoRA on a base that is not 2:4 already",
        "It normalises by the unmasked weight. Use plain LoRA, or prune the base first.",
    )
    EXPERT_PARALLELISM = (
        "expert or tensor parallelism of stacked experts",
        "Shard them into whole experts with FSDP2 alone, or leave them out with `exclude`.",
    )
    FLAT_FSDP1 = "FSDP1 with use_orig_params=False", "Set it to True, as FSDPStrategy does."
    HF_FSDP1 = "FSDP1 in the HuggingFace Trainer", "Set `version` to 2 in `fsdp_config`."
    PIPELINE = (
        "ranks that convert different layers, as in pipeline parallelism",
        f"Give every rank the same model and options. {_USE_FSDP2}",
    )
    TENSOR_PARALLELISM = (
        "tensor parallelism",
        "Split the weights column-wise or row-wise into equal shards of a multiple of four "
        "features, or leave these layers out with `exclude`.",
    )

    def error(self, detail: str = "") -> RuntimeError:
        setup, remedy = self.value
        return RuntimeError(f"lightning_sp24 does not support {setup}{detail}. {remedy}")


def check_model(wrapper: nn.Module) -> None:
    for module in wrapper.modules():
        if isinstance(module, nn.DataParallel):
            raise Unsupported.DATA_PARALLEL.error()
        if deepspeed.is_engine(module) and (feature := deepspeed.unsupported_feature(module)):
            raise Unsupported.DEEPSPEED.error(f" {feature}")
        if is_fsdp1(module) and not module._use_orig_params:
            raise Unsupported.FLAT_FSDP1.error()
        if huggingface.is_dispatched(module):
            raise Unsupported.DEVICE_MAP.error()


def without_unsplittable(wrapper: nn.Module, decisions: list[Decision]) -> list[Decision]:
    """Skips layers that tensor parallelism splits in an unknown way, or refuses chosen ones."""
    eligible = (decision.module for decision in decisions if decision.target or decision.is_spare)
    split, kept, refused = tensor_parallel.split_layers(wrapper, eligible), [], []
    for decision in decisions:
        layer, obstacle = decision.module, ""
        if layer in split:
            obstacle = tensor_parallel.obstacle(layer, split[layer])
            if decision.target == "activation":
                obstacle = "its input is to be pruned"
        if obstacle and decision.target:
            refused.append(f"{decision.name} ({obstacle})")
        kept.append(replace(decision, reason=obstacle or decision.reason))
    if refused:
        raise Unsupported.TENSOR_PARALLELISM.error(f" for {listing(refused, 4)}")
    return kept


def check_ranks(ranks: Ranks, names: list[str]) -> None:
    """Refuses ranks that would convert layers of other `names`. A collective."""
    if any(theirs != names for theirs in ranks.gather(names)):
        raise Unsupported.PIPELINE.error()


def check_stores(stores: Iterable[WeightStore]) -> None:
    """Refuses weights under an engine that the run was not given, and that would update them."""
    for weight in (store.parameter for store in stores if not store.is_sharded):
        if is_dtensor(weight) or deepspeed.is_managed(weight) or sharding.is_flattened(weight):
            raise RuntimeError(
                "The model is sharded by an engine that lightning_sp24 was not given. Start the "
                "session after sharding, with the model that `prepare`, `setup` or `initialize` "
                "returns."
            )


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def optimizers_of(wrapper: nn.Module, given: Iterable[Optimizer]) -> list[Optimizer]:
    """The `given` optimizers that train the model. ZeRO's is heard of through its engine."""
    if deepspeed.find_engine(wrapper) is not None:
        return []
    check_model(wrapper)
    ids = set(map(id, wrapper.parameters()))
    if not (found := [optimizer for optimizer in given if ids & parameter_ids(optimizer)]):
        raise ValueError(
            "The optimizer holds none of the model's parameters, so the session would hear of no "
            "step. Make it from `model.parameters()`, after any sharding. With DeepSpeed, pass "
            "the engine as the model."
        )
    return found


def check_adapters(model: nn.Module, pruned: set[nn.Module]) -> None:
    for module in model.modules():
        uses_dora = vars(module).get("use_dora")
        has_dora = isinstance(uses_dora, dict) and any(uses_dora.values())
        if has_dora and adapted_layer(module) in pruned:
            raise Unsupported.DORA.error()
