"""Sessions under the DDP of Fabric and of accelerate, with their own checkpoints, on a CPU."""

import lightning
from accelerate import Accelerator
from lightning.fabric.plugins.environments import TorchElasticEnvironment

from lightning_sp24 import Sparse24Session
from tests.distributed import loop
from tests.distributed.loop import CASES, NAMED, STEPS, STOP
from tests.distributed.zero_scenarios import reset_accelerate


def train(session, model, optimizer, backward, save):
    for step in range(session.step, STEPS):
        backward(model(loop.share_of(step, "cpu", *loop.rank_and_count()))["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if session.step == STOP:
            save()


def in_fabric(case, path, resumes):
    plugins = [TorchElasticEnvironment()]
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", num_nodes=2, plugins=plugins)
    fabric.launch()
    model, optimizer = fabric.setup(plain := loop.network(case), loop.sgd(plain))
    with Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case]) as session:
        state = {"model": model, "optimizer": optimizer, "session": session}
        if resumes:
            fabric.load(path, state)
        train(session, model, optimizer, fabric.backward, lambda: fabric.save(path, state))
    return loop.outcome(plain.state_dict(), session, session.state_dict())


def in_accelerate(case, path, resumes):
    reset_accelerate()
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(plain := loop.network(case), loop.sgd(plain))
    with Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case]) as session:
        accelerator.register_for_checkpointing(session)
        if resumes:
            accelerator.load_state(path)
        train(session, model, optimizer, accelerator.backward, lambda: accelerator.save_state(path))
    return loop.outcome(plain.state_dict(), session, session.state_dict())


LAUNCHERS = {"fabric": in_fabric, "accelerate": in_accelerate}
PLAYED = [(name, case) for name in LAUNCHERS for case in NAMED]
