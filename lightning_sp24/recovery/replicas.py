"""Copies of the user's model to work on, and placing them on the ranks' devices."""

import copy

import torch
from torch import nn

from lightning_sp24.conversion.head import align_heads
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.pruning.isolation import is_plain_method
from lightning_sp24.pruning.solve.layer_solver import gemm_dtype
from lightning_sp24.training.distillation.teacher import is_foreign


def replica(model: nn.Module, is_shared: bool) -> nn.Module:
    """A frozen copy in evaluation mode. If `is_shared`, its parameters take no new memory."""
    memo = {
        id(weight): nn.Parameter(weight.detach().to(copy=not is_shared), requires_grad=False)
        for weight in model.parameters()
    }
    copied = copy.deepcopy(model, memo).eval()  # dropout would only blur the teacher's targets
    for module in copied.modules():
        forward = vars(module).get("forward")
        if forward and not (is_plain_method(forward, module) or is_foreign(forward)):
            del module.forward  # a trainer's wrapper, which would call the original
        if getattr(config := vars(module).get("config"), "use_cache", None) is True:
            config.use_cache = False  # type: ignore[union-attr]
    return copied


def for_sampling(model: nn.Module, device: torch.device) -> nn.Module:
    """A GPU samples in 16 bits, as reading the cache is most of the work. A CPU is slow in them."""
    writer = replica(model, is_shared=True)
    if device.type == "cpu" or all(weight.itemsize > 2 for weight in writer.parameters()):
        for weight in writer.parameters():  # not the buffers, such as rotary frequencies
            weight.data = weight.data.to(gemm_dtype(device))
    align_heads(writer)
    return writer


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, unless those only hold others."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if type(block).forward is not nn.Module.forward]
    return [block for child in module.children() for block in repeated_blocks(child)]


def place(model: nn.Module, dtype: torch.dtype | None, ranks: Ranks, device: torch.device) -> None:
    """Moves a replica to the device. Several ranks shard it, so only a block is ever whole."""
    from torch.distributed import device_mesh, fsdp  # which is slow to import

    mesh = device_mesh.init_device_mesh(device.type, (ranks.count,)) if ranks.count > 1 else None
    for part in dict.fromkeys((*repeated_blocks(model), model)):
        for weight in filter(lambda weight: not is_dtensor(weight), part.parameters()):
            weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
            if mesh and weight.requires_grad:  # each rank has pruned it, perhaps differently
                torch.distributed.broadcast(weight.data, src=0)
        if mesh:
            fsdp.fully_shard(part, mesh=mesh)
    model.to(device)
