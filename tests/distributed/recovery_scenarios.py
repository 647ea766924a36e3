"""Recovery, and distillation beside a fused loss, as one process of two would run them."""

import contextlib
import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lightning_sp24 import prune
from lightning_sp24.pruning import budget
from tests.distributed import launch
from tests.recovery.test_recovery import IDS, interrupt_after, llama
from tests.training import test_distillation as distillation
from tests.training import test_heads
from tests.training.test_distillation_without_logits import with_fused_head

LAYOUTS = ("ddp", "root", "root that frees", "head apart")
TOKENS = 1024  # so that a step has eight sequences, with one process or two


def recovered(device, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "REFIT_STEPS", 8)
        prune(model := llama().to(device), IDS.split(4), recover_tokens=TOKENS, **options)
    return model.cpu().state_dict()


def resumed(root, device):
    options = {"checkpoint": root / "progress", "sampled_tokens": 64}
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        interrupt_after(3, patch)
        recovered(device, **options)
    dist.barrier()
    saved = [path.name for path in root.glob("progress/after-*")]
    return saved, recovered(device, **options), recovered(device, sampled_tokens=64)


def with_other_batches():
    with pytest.raises(ValueError, match="every rank the same") as caught:
        prune(llama(), (IDS + dist.get_rank()).split(4), recover_tokens=TOKENS)
    return str(caught.value)


def fused_gradients(layout, device, distills):
    """Each rank has half of a batch, and divides by half of its labels."""
    model, teacher = with_fused_head(distillation.llama()).to(device), distillation.llama(1)
    batch, mesh = distillation.whole_batch(), init_device_mesh(device, (2,))
    items = (batch["labels"][:, 1:] != -100).sum().item() / 2
    batch = {name: value.chunk(2)[dist.get_rank()].to(device) for name, value in batch.items()}
    if layout == "ddp":
        model = DistributedDataParallel(model)
    for network in () if layout == "ddp" else (model, teacher):
        for part in (*network.model.layers, *[network.lm_head] * (layout == "head apart")):
            fully_shard(part, mesh=mesh)
        fully_shard(network, mesh=mesh, reshard_after_forward=layout == "root that frees")
    batch |= {"fused_lm_head": True, "num_items_in_batch": items}
    seen = distillation.step_in_session(model, batch, distill=distills and teacher)[0][0]
    return [(part.full_tensor() if isinstance(part, DTensor) else part).cpu() for part in seen]


def teachers_gradients(layout, device):
    """What the teacher's term adds to the gradient of TRL's loss."""
    mixed, own = (fused_gradients(layout, device, distills) for distills in (True, False))
    return [both - users / 3 for both, users in zip(mixed, own, strict=True)]


def divergence_errors(frees, device):
    """How far the gradients of the divergence are from the exact ones, with a sharded head."""
    model, teacher, batch = test_heads.taught(device)
    del batch["labels"]
    mesh, seen = init_device_mesh(device, (2,)), []
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=frees)
    for weight_grad in (None, "exact"):
        with test_heads.training(model, distill=teacher, weight_grad=weight_grad) as session:
            test_heads.call(model, batch)
            session.divergence().backward()
        seen.append([part.weight.grad.full_tensor() for part in (model.lm_head, model.model.norm)])
        model.zero_grad()
    return list(map(float, map(test_heads.relative_error, *seen)))


def main(root, device, share, shares):
    torch.manual_seed(0)
    scenarios = [
        ("recovered", recovered, (device,)),
        ("resumed", resumed, (root, device)),
        ("other batches", with_other_batches, ()),
        *((f"frees={frees}", divergence_errors, (frees, device)) for frees in (False, True)),
    ]
    if importlib.util.find_spec("trl"):
        scenarios += [(layout, teachers_gradients, (layout, device)) for layout in LAYOUTS]
    launch.play(root, share, scenarios)
