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
from lightning_sp24.training.keep import is_24
from lightning_sp24.training.options import Options
from lightning_sp24.training.support import Unsupported
from lightning_sp24.weights.stack import Stack

_SPLIT = "split over ranks"


def why_all_stay_dense(
    options: Options, model: nn.Module, wrapper: nn.Module, saved: SavedRun | None
) -> str:
    """Why no stack of experts can be converted, or "" if they can. It is a collective."""
    stacks = {clean_name(name): it for name, it in named_layers(model) if isinstance(it, Stack)}
    if not stacks:
        return ""
    if saved:
        if saved.layers.keys().isdisjoint(stacks):
            return "the checkpoint's run left them dense"
    elif options.recipe == "speedup" and (why := _why_no_gain(options, stacks.values())):
        return f"{why}, so 'speedup' would gain nothing from them"
    if deepspeed.find_engine(wrapper) is not None or any(map(sharding.is_fsdp1, wrapper.modules())):
        return "DeepSpeed and FSDP1 cannot train them in 2:4, as DDP and FSDP2 can"
    if tensor_parallel.split_layers(wrapper, stacks.values()) or any(
        map(_is_cut_otherwise, stacks.values())
    ):
        return _SPLIT
    if options.recipe == "keep" and not saved:
        stores = distributed.find_stores(wrapper, stacks.values()).values()
        return "" if any(map(is_24, stores)) else "they are not 2:4"
    return ""


def refuse_split(decisions: list[Decision]) -> None:
    if split := [it.name for it in decisions if it.reason == _SPLIT]:
        raise Unsupported.EXPERT_PARALLELISM.error(f" for {listing(split, 4)}")


def _why_no_gain(options: Options, stacks: Iterable[Stack]) -> str | None:
    """Off the GPU no layer is faster, and a run only shows the maths."""
    backend = options.converter.config.backend
    obstacles = (
        backends.grouped_obstacle(backend, it.weight.device, (it.out_features, it.in_features))
        for it in stacks
        if it.weight.is_cuda and backend != "reference"
    )
    return next(filter(None, obstacles), None)


def _is_cut_otherwise(stack: Stack) -> bool:
    """Whether the stack is sharded in any way but FSDP2's, which leaves each expert whole."""
    if sharding.is_dtensor(weight := stack.weight):
        return any(getattr(it, "dim", 0) for it in weight.placements)  # type: ignore[attr-defined]
    return huggingface.is_expert_parallel(stack.parent)
