"""Stacked experts on two ranks. The first round ends by being killed, and the second resumes."""

import contextlib
import os
import signal

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

from lightning_sp24 import Sparse24Session, convert
from tests import mixtures
from tests.distributed import launch, loop
from tests.distributed.loop import CASES, STEPS, STOP
from tests.distributed.mesh_scenarios import resume, save
from tests.training import test_heads

FAMILIES = "mixtral", "gpt_oss"
RECIPES = "sparse", "speedup", "prune", "keep"
MATCHED = [(e, f, c) for e in ("ddp", "fsdp2") for f in FAMILIES for c in RECIPES]
MATCHED.append(("fsdp2 of the experts", "mixtral", "sparse"))
RESUMED = [("fsdp2", family, case) for family in FAMILIES for case in ("sparse", "prune")]


def mixture(family, case, experts=3):
    """Three experts do not divide between two ranks."""
    torch.manual_seed(0)
    model = mixtures.mixture(family, num_local_experts=experts).train()
    return mixtures.pruned_by_magnitude(model) if case == "keep" else model


def spread(model, engine, device, **options):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    (block,), mesh = model.model.layers, init_device_mesh(device, (2,))
    for unit in (block.mlp.experts if "experts" in engine else block, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def run(engine, family, case, device, folder=None, resumes=False):
    model = spread(mixture(family, case).to(device), engine, device)
    return train(model, case, loop.rank_and_count(), folder, resumes)


def train(model, case, share=(), folder=None, resumes=False):
    plain = getattr(model, "module", model)
    optimizer = loop.sgd(plain)
    session = Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case])
    if resumes:
        resume(folder, model, optimizer, session)
    with session:
        for step in range(session.step, STEPS):
            ids = loop.share_of(step, plain.device, *share)
            loop.take_step(lambda ids: model(ids, labels=ids), optimizer, ids)
            if folder and session.step == (1 if case == "prune" else STOP):
                save(folder, model, optimizer, session)
    return loop.outcome(loop.whole(plain.state_dict()), session, session.state_dict())


def selected(model, optimizer=None, **options):
    with Sparse24Session(model, optimizer or loop.sgd(model), total_steps=1, **options) as session:
        return sorted({it.name.split(".")[-2] for it in session.report().converted})


def split_by_transformers(folder, **options):
    from transformers.distributed import DistributedConfig

    mixture("mixtral", "sparse", experts=4).save_pretrained(folder)
    dist.barrier()
    config = DistributedConfig(tp_size=2, **options)
    return transformers.MixtralForCausalLM.from_pretrained(folder, distributed_config=config)


def cut_inside_experts(device):
    model = mixture("mixtral", "sparse").to(device)
    return selected(
        spread(model, "fsdp2", device, shard_placement_fn=lambda it: Shard(it.dim() // 3))
    )


def in_fsdp1(device):
    where = torch.empty(0, device=device).device
    convert(model := mixture("mixtral", "sparse").to(device))
    sharded = FullyShardedDataParallel(model, device_id=where, use_orig_params=True)
    return selected(sharded, layers="all")


def converted_then_sharded(device):
    convert(model := mixture("mixtral", "sparse").to(device))
    return selected(spread(model, "fsdp2 of the experts", device))


def in_deepspeed(stage):
    import deepspeed

    model = mixture("mixtral", "sparse")
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    return selected(*deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2])


def head_gradient(engine, device):
    """After a step in which every rank has the same batch."""
    torch.manual_seed(0)
    plain, inputs = test_heads.language_model(device), test_heads.batch(device)
    plain.model.embed_tokens.register_forward_hook(lambda module, args, output: output.detach())
    model = plain if engine is None else spread(plain, engine, device)
    with test_heads.training(model) if engine else contextlib.nullcontext():
        model(**inputs).loss.backward()
    return loop.whole({"head": plain.lm_head.weight.grad})["head"]


def scenarios(root, device, resumes):
    for key in RESUMED if resumes else MATCHED:
        folder = root / "-".join(key) if key in RESUMED else None
        yield (*key, resumes), run, (*key, device, folder, resumes)
    if resumes:
        return
    yield "tp", lambda: train(split_by_transformers(root / "tp"), "sparse"), ()
    yield (
        "ep",
        lambda: selected(split_by_transformers(root / "ep", enable_expert_parallel=True)),
        (),
    )
    yield "excluded", lambda: selected(split_by_transformers(root / "tp"), exclude="*.experts"), ()
    for engine in ("ddp", "fsdp2"):
        yield ("head", engine), head_gradient, (engine, device)
    yield "cut", cut_inside_experts, (device,)
    yield "fsdp1", in_fsdp1, (device,)
    yield "converted first", converted_then_sharded, (device,)
    for stage in (2, 3):
        yield f"zero{stage}", in_deepspeed, (stage,)


def main(root, device, share, _):
    launch.play(root, share, scenarios(root, device, resumes=bool(share)))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
