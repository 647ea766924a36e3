"""When a run has to leave stacked experts dense, and when it refuses them."""

from collections.abc import Iterable

from torch import nn

from lightning_sp24 import backends, distributed
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.selection import Decision
from lightning_sp24.conversion.structure import clean_name
from lightning_sp24.distributed import tensor_parallel
from lightning_sp24.errors import listing
from lightning_sp24.internals import deepspeed, huggingface, sharding
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.keep import read_mask
from lightning_sp24.training.options import Options
from lightning_sp24.training.support import Unsupported
from lightning_sp24.weights.stack import Stack

_SPLIT = "split over ranks"


def why_all_stay_dense(
    options: Options, model: nn.Module, wrapper: nn.Module, saved: SavedRun | None
) -> str:
    """Why no stack of experts can be converted, or "" if they can. It is a collective."""
    layers = named_layers(model)
    stacks = {clean_name(name): layer for name, layer in layers if isinstance(layer, Stack)}
    if not stacks:
        return ""
    if saved:
        if saved.layers.keys().isdisjoint(stacks):
            return "the checkpoint's run left them dense"
    elif options.recipe in ("speedup", "dense") and (why := _why_no_gain(options, stacks.values())):
        return f"{why}, so {options.recipe!r} would gain nothing from them"
    if deepspeed.find_engine(wrapper) is not None or any(map(sharding.is_fsdp1, wrapper.modules())):
        return "DeepSpeed and FSDP1 cannot train them in 2:4, as DDP and FSDP2 can"
    is_cut = any(map(_is_cut_otherwise, stacks.values()))
    if is_cut or tensor_parallel.split_layers(wrapper, stacks.values()):
        return _SPLIT
    if options.recipe == "keep" and not saved:
        stores = distributed.find_stores(wrapper, stacks.values()).values()
        return "" if any(map(read_mask, stores)) else "they are not 2:4"
    return ""


def refuse_split(decisions: list[Decision]) -> None:
    if split := [decision.name for decision in decisions if decision.reason == _SPLIT]:
        raise Unsupported.EXPERT_PARALLELISM.error(f" for {listing(split, 4)}")


def _why_no_gain(options: Options, stacks: Iterable[Stack]) -> str | None:
    """Why the GPU's kernels cannot take some stack. Off the GPU, a run only shows the maths."""
    backend = options.converter.config.backend
    for stack in stacks:
        device, shape = stack.weight.device, (stack.out_features, stack.in_features)
        is_native = device.type == "cuda" and backend != "reference"
        if is_native and (obstacle := backends.grouped_obstacle(backend, device, shape)):
            return obstacle
    return None


def _is_cut_otherwise(stack: Stack) -> bool:
    """Whether the stack is sharded in any way but FSDP2's, which leaves each expert whole."""
    if sharding.is_dtensor(weight := stack.weight):
        return any(getattr(axis, "dim", 0) for axis in weight.placements)  # type: ignore[attr-defined]
    return huggingface.is_expert_parallel(stack.parent)
