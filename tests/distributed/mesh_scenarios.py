"""Sessions under DDP, FSDP2 and tensor parallelism, on two ranks and on four.

The first round ends by being killed, and the second resumes its runs.
"""

import os
import signal
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from lightning_sp24 import Phase, Sparse24Session
from lightning_sp24.core import function
from tests.distributed import launch, launchers, loop, split_trainers
from tests.distributed.loop import CASES, NAMED, STEPS, STOP

ENGINES = {2: ["ddp", "fsdp2", "tp"], 4: ["fsdp2 tp"]}
VARIANTS = {2: ["sp", "tp unfused", "tp compiled"], 4: []}
RESHARDED = {2: ("tp", "fsdp2"), 4: ("fsdp2 tp", "tp")}
"""An engine that saves, and another that resumes."""


def matched(count):
    return resumed(count) + [(engine, "sparse") for engine in VARIANTS[count]]


def resumed(count):
    return [(engine, case) for engine in ENGINES[count] for case in NAMED] + [
        ("fsdp2", "trained")
    ] * (count == 2)


def plan_for(engine):
    plan = {"blocks.*.gate": ColwiseParallel(), "blocks.*.up": ColwiseParallel()}
    if "partly" in engine.split():
        return {"blocks.0.gate": ColwiseParallel(output_layouts=Replicate())}
    if "sp" not in engine.split():
        return plan | {"blocks.*.down": RowwiseParallel()}
    by_token = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    return plan | {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*": PrepareModuleInput(**by_token),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


MESHES = {}


def spread(model, engine, device):
    """The model to call, and this rank's place among those that share a batch out."""
    words, (rank, count) = engine.split(), loop.rank_and_count()
    model.to(device)
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model), (rank, count)
    data = 2 if "fsdp2" in words else 1
    if data not in MESHES:
        MESHES[data] = init_device_mesh(device, (data, count // data), mesh_dim_names=("dp", "tp"))
    mesh = MESHES[data]
    if engine != "fsdp2":
        parallelize_module(model, mesh["tp"], plan_for(engine))
    for block in model.blocks if "unfused" in words else ():
        block.up.register_forward_hook(lambda *_: None)
    if "compiled" in words:
        model.blocks[0].compile(backend="aot_eager", fullgraph=True)
    for unit in (*model.blocks, model) if data > 1 else ():
        fully_shard(unit, mesh=mesh["dp"])
    return model, (mesh["dp"].get_local_rank(), data)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder, model, optimizer, session):
    state = session.state_dict()
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    if dist.get_rank() == 0:
        torch.save(state, folder / "session.pt")


def resume(folder, model, optimizer, session):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    session.load_state_dict(torch.load(folder / "session.pt"))


def run(engine, case, device, folder=None, resumes=False, hidden=48, **options):
    model, share = spread(plain := loop.network(case, hidden), engine, device)
    optimizer = loop.sgd(plain)
    session = Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case] | options)
    if resumes:
        resume(folder, model, optimizer, session)
    with session:
        for step in range(session.step, STEPS):
            loop.take_step(model, optimizer, ids := loop.share_of(step, device, *share))
            if "compiled" not in engine:
                torch.no_grad()(model)(ids)
            if folder and session.step == STOP:
                save(folder, model, optimizer, session)
    return loop.outcome(loop.whole(plain.state_dict()), session, session.state_dict())


def one_step(engine, device, **options):
    """A step that refreshes the masks: its collectives, ours among them, and its fused calls."""
    model, share = spread(loop.network(hidden=64), engine, device)
    optimizer, ids = loop.sgd(model), loop.share_of(0, device, *share)

    def collectives():
        with CommDebugMode() as mode:
            loop.take_step(model, optimizer, ids)
        return mode.get_total_counts()

    dense = collectives()
    with Sparse24Session(model, optimizer, schedule=[Phase(0, masked_decay=0.1)], **options):
        loop.take_step(model, optimizer, ids)
        with (
            loop.sent_by_us() as ours,
            mock.patch.object(function, "eager", wraps=function.eager) as blocks,
        ):
            loop.take_step(model, optimizer, ids)
        fused = sum(len(call.args[0].layers) > 1 for call in blocks.call_args_list)
        return {"ours": ours, "fused": fused, "extra": collectives() - dense}


def in_fp8(device):
    return run("tp", "speedup", device, hidden=64, fp8="all", layers="blocks.0.*")


def estimating_on_replicas(engine, device):
    return run(f"{engine} partly", "sparse", device, weight_grad="mvue")["weights"]


def scenarios(root, device, count, resumes):
    for engine, case in resumed(count) if resumes else matched(count):
        folder = root / f"{engine}-{case}" if (engine, case) in resumed(count) else None
        yield (engine, case, resumes), run, (engine, case, device, folder, resumes)
    arguments = plan_for("sp" if count == 4 else "tp"), device, root / "lightning", resumes
    yield ("lightning", "sparse", resumes), split_trainers.in_lightning, arguments
    for name, case in launchers.PLAYED if (count, device) == (2, "cpu") else ():
        arguments = case, root / f"{name}-{case}", resumes
        yield (name, case, resumes), launchers.LAUNCHERS[name], arguments
    saver, loader = RESHARDED[count]
    if not resumes:
        yield "replicas", estimating_on_replicas, (ENGINES[count][-1], device)
    if resumes:
        yield "resharded", run, (loader, "sparse", device, root / f"{saver}-sparse", True)
    elif count == 2:
        for engine in ("sp", "tp unfused"):
            yield (engine, "one step"), one_step, (engine, device)
        for key in split_trainers.PLANNED:
            yield key, split_trainers.with_tp_plan, (*key, device, root / "-".join(key))
        yield "huggingface", split_trainers.in_huggingface, (device, root / "huggingface")
        if device == "cpu":
            yield "distilled", split_trainers.distilled_in_huggingface, (device, root / "distilled")
        yield "pipeline", lambda: run("ddp", "sparse", device, layers=f"*.{dist.get_rank()}"), ()
        yield "fp8", in_fp8, (device,)
        yield "cut tiles", run, ("tp", "sparse", device, None, False, 44)
        yield (
            "activations",
            lambda: run("tp", "sparse", device, layers={"*.down": "activation"}),
            (),
        )


def main(root, device, share, _):
    launch.play(root, share, scenarios(root, device, dist.get_world_size(), resumes=bool(share)))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
