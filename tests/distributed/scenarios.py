"""Runs of two real processes, and the runs of one process that they must equal.

`main` is one rank. It plays many scenarios, because starting up takes longer than any of them.
"""

import contextlib
import copy
from functools import partial
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback
from lightning_sp24.backends import noise
from lightning_sp24.pruning.solve import mlp_solver
from tests import models
from tests.callbacks.runs import small_llama
from tests.distributed import launch
from tests.distributed.engines import (
    CASES,
    SCHEDULE,
    SHARDINGS,
    STEPS,
    Module,
    fit_huggingface,
    fit_lightning,
    lightning_trainer,
    outcome,
    place,
    sgd,
    shard_blocks,
    whole,
)
from tests.training.teachers import Classifying, classifier, points


@contextlib.contextmanager
def all_reduced_bytes():
    """The size of every asynchronous all-reduce, which is how gradients travel."""
    sizes, all_reduce = [], dist.all_reduce

    def counting(tensor, *args, async_op=False, **kwargs):
        sizes.append(tensor.nbytes * async_op)
        return all_reduce(tensor, *args, async_op=async_op, **kwargs)

    dist.all_reduce = counting
    try:
        yield sizes
    finally:
        dist.all_reduce = all_reduce


def traffic(device):
    by_step = []

    class Meter(lightning.Callback):
        def on_train_batch_end(self, *_):
            by_step.append(sum(sizes) - sum(by_step))

    callbacks = [Sparse24Callback(schedule=SCHEDULE), Meter()]
    with all_reduced_bytes() as sizes:
        trainer = lightning_trainer("ddp", device, callbacks, max_steps=STEPS)
        trainer.fit(models.LanguageModule(small_llama()), models.loader())
    return by_step


def best_model_under_fsdp2(root, device):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    earliest = {"metric_for_best_model": "loss", "greater_is_better": True}
    return fit_huggingface("fsdp2", "llama", device, root / "best", **evaluating, **earliest)


def traffic_in_huggingface(root, device):
    with all_reduced_bytes() as sizes:
        fit_huggingface("ddp", "llama", device, root / "traffic")
    return sum(sizes)


def with_another_hook(device):
    class Hook(lightning.Callback):
        def on_fit_start(self, trainer, module):
            trainer.model.register_comm_hook(None, allreduce_hook)

    trainer = lightning_trainer("ddp", device, [Hook(), Sparse24Callback(schedule=SCHEDULE)])
    trainer.fit(models.LanguageModule(small_llama()), models.loader())


class OneExpertPerRank(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList([models.mlp(), models.mlp()])

    def training_step(self, batch):
        return self.experts[self.global_rank](batch).square().mean()

    def configure_optimizers(self):
        return sgd(self.parameters())


def estimate_noise(device):
    """The keys that this rank's weight-gradient estimates start from, step by step."""
    keys = []

    class Watcher(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            keys.append(noise.key(loss.device).item())

    callbacks = [Sparse24Callback(weight_grad="mvue"), Watcher()]
    trainer = lightning_trainer("ddp", device, callbacks, max_steps=3)
    trainer.fit(models.LanguageModule(small_llama()), models.loader())
    return keys


def conditional_layers(device, **options):
    module, callback = OneExpertPerRank(), Sparse24Callback(schedule=SCHEDULE, **options)
    data = DataLoader(torch.randn(64, 16), batch_size=4)
    lightning_trainer("ddp", device, [callback]).fit(module, data)
    return outcome(module, callback)


def memory_held_for_backward(device):
    """Bytes that autograd keeps alive after the forward pass of a sharded model."""
    held = {}

    class Weighed(Module):
        def training_step(self, batch):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.append(t) or t, lambda t: t
            ):
                loss = self.model(**batch).loss
            storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
            states = [getattr(it, "sp24", None) for it in self.modules()]
            assert not any(state.packed._entry for state in states if state and state.packed)
            held["sparse" if any(states) else "dense"] = sum(storages.values())
            return loss

    def shard(model, mesh):
        shard_blocks(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    for callbacks in ([], [Sparse24Callback()]):
        module = Weighed(small_llama(hidden_size=128, intermediate_size=512), sgd, shard)
        trainer = lightning_trainer("fsdp2", device, callbacks, max_steps=2, precision="32-true")
        trainer.fit(module, DataLoader(models.token_examples(length=2)))
    return held


def failure_inside_the_forward_pass(engine, device):
    def fail(*_):
        if module.global_step == 2:
            raise OSError

    module, callback = Module(small_llama(), sgd, SHARDINGS.get(engine)), Sparse24Callback()
    module.model.model.layers[0].mlp.down_proj.register_forward_hook(fail)
    trainer = lightning_trainer(engine, device, [callback])
    with contextlib.suppress(OSError):
        trainer.fit(module, models.loader())
    return trainer.global_step, outcome(module.model, callback)


def branch_of_rank_1(root, device):
    """What rank 0 saves of a layer that it never calls, before any step has logged."""

    class Late(OneExpertPerRank):
        def training_step(self, batch):
            return self.experts[self.global_rank and self.global_step >= 2](batch).square().mean()

    saver = ModelCheckpoint(root / "branch", "{step}", every_n_train_steps=4)
    callbacks = [Sparse24Callback(schedule=[Phase(0)]), saver]
    trainer = lightning_trainer("ddp", device, callbacks, enable_checkpointing=True)
    trainer.fit(Late(), DataLoader(torch.randn(64, 16), batch_size=4))
    return torch.load(root / "branch" / "step=4.ckpt", "cpu")["state_dict"]


def differing_log_intervals(device):
    callback, interval = Sparse24Callback(), 2 + 48 * dist.get_rank()
    trainer = lightning_trainer("ddp", device, [callback], log_every_n_steps=interval)
    trainer.fit(models.LanguageModule(small_llama()), models.loader())
    return callback.stats


def rolled_back_under_fsdp2(device, loads):
    """The weights of step 1 are written back as the run ends. Gives them, and the final ones."""
    saved = {}

    class RollBack(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 1:
                saved.update(copy.deepcopy(module.model.state_dict()))

        def on_train_end(self, trainer, module):
            for key, entry in (entries := module.model.state_dict()).items():
                entry.copy_(saved[key])
            if loads:
                module.model.load_state_dict(entries)

    callback = Sparse24Callback(schedule=[Phase(0)])
    module = Module(small_llama(), models.adamw, shard_blocks)
    lightning_trainer("fsdp2", device, [callback, RollBack()]).fit(module, models.loader())
    return {key: whole(it) for key, it in saved.items()}, outcome(module.model, callback)["weights"]


def with_flat_parameters(device):
    trainer = lightning_trainer("fsdp1", device, [Sparse24Callback()])
    trainer.strategy.kwargs["use_orig_params"] = False
    trainer.fit(models.LanguageModule(small_llama(), sgd), models.loader())


def with_fsdp1_in_huggingface(root, device):
    wrapped = FullyShardedDataParallel(small_llama(), device_id=place(device))
    args = transformers.TrainingArguments(str(root), use_cpu=True)
    Sparse24TrainerCallback().on_train_begin(args, None, None, model=wrapped)


EQUAL_TO_ONE_PROCESS = [
    *(("lightning", "fsdp2", case) for case in CASES),
    *(("lightning", "fsdp1", case) for case in ("llama", "split tile", "keep", "prune")),
    *(("lightning", "ddp", case) for case in ("llama", "activations", "keep", "prune")),
    ("lightning", "fsdp1 root", "llama"),
    *(("lightning", engine, "llama") for engine in SHARDINGS if engine != "fsdp2"),
    *(("huggingface", engine, case) for engine in ("ddp", "fsdp2") for case in ("llama", "keep")),
    ("huggingface", "fsdp2", "prune"),
    *(
        (it, engine, "distill")
        for it in ("lightning", "huggingface")
        for engine in ("ddp", "fsdp2")
    ),
]
RESUMED = [
    (trainer, engine, one_file)
    for trainer in ("lightning", "huggingface")
    for engine, one_file in (("ddp", True), ("fsdp2", True), ("fsdp2", False))
] + [("lightning", "fsdp1", True), ("lightning", "fsdp1", False)]
FITS = {"lightning": fit_lightning, "huggingface": fit_huggingface}


def folder_for(root, *key):
    return root / "-".join(map(str, key))


def stop_and_resume(root, device, trainer, engine, one_file):
    fit, folder = FITS[trainer], folder_for(root, trainer, engine, one_file)
    unbroken = fit(engine, "llama", device, folder, one_file=one_file)
    checkpoint = folder / ("step=2.ckpt" if trainer == "lightning" else "checkpoint-2")
    return unbroken, fit(engine, "llama", device, folder / "again", checkpoint, one_file=one_file)


def resume_in_calibration(root, device):
    folder = root / "calibration"
    unbroken = fit_lightning("ddp", "prune", device, folder)
    return unbroken, fit_lightning("ddp", "prune", device, None, folder / "step=2.ckpt")


def resume_with_teacher(root, device):
    folder = root / "teacher"
    unbroken = fit_lightning("fsdp2", "distill", device, folder)
    return unbroken, fit_lightning("fsdp2", "distill", device, None, folder / "step=2.ckpt")


def logits_of_the_module(device):
    """DDP reaches `training_step` through a call of the very module that gives the logits."""
    callback = Sparse24Callback(schedule=[Phase(1)], distill=True)
    lightning_trainer("ddp", device, [callback], max_steps=2).fit(
        Classifying(classifier()), points()
    )
    return callback.stats["sp24/divergence"]


REFITTING = ("ddp", "fsdp2", "fsdp1", "fsdp1 root")


def refitting(engine, device):
    """The final weights, and on the rank that refits, what it was given and what it found."""
    noted, refit = {}, mlp_solver.refit

    def note(mlp, layers, biases, rows, steps):
        found = refit(mlp, layers, biases, rows, steps)
        assert found is not None
        tensors = [*(it.dense for it in layers.values()), *biases.values(), rows.sort(0).values]
        noted["given"] = [it.cpu() for it in tensors]
        noted["found"] = {name: weight.cpu() for name, weight in found.items()}
        return found

    with mock.patch.object(mlp_solver, "refit", note):
        return fit_lightning(engine, "refit", device) | noted


def scenarios(root, device):
    for engine in REFITTING:
        yield ("refit", engine), refitting, (engine, device)
    for key in EQUAL_TO_ONE_PROCESS:
        trainer, engine, case = key
        folder = folder_for(root, *key) if trainer == "huggingface" else None
        yield key, FITS[trainer], (engine, case, device, folder)
    for key in RESUMED:
        yield key, stop_and_resume, (root, device, *key)
    for play in (
        traffic,
        with_another_hook,
        estimate_noise,
        conditional_layers,
        memory_held_for_backward,
        differing_log_intervals,
    ):
        yield play.__name__, play, (device,)
    yield "branch of rank 1", branch_of_rank_1, (root, device)
    for loads in (True, False):
        yield ("rolled back", loads), rolled_back_under_fsdp2, (device, loads)
    yield "calibration", resume_in_calibration, (root, device)
    yield "teacher", resume_with_teacher, (root, device)
    yield "logits of the module", logits_of_the_module, (device,)
    yield "teacher under fsdp1", fit_lightning, ("fsdp1", "distill", device)
    yield "conditional calibration", partial(conditional_layers, recipe="prune"), (device,)
    yield "traffic in huggingface", traffic_in_huggingface, (root, device)
    yield "best model in huggingface", best_model_under_fsdp2, (root, device)
    yield "failure", failure_inside_the_forward_pass, ("fsdp2", device)
    yield "flat parameters", with_flat_parameters, (device,)
    yield "fsdp1 in huggingface", with_fsdp1_in_huggingface, (root, device)


def main(root, device, share, shares):
    if device == "cpu":
        # Here FSDP1's offloading would free the very tensor that it has not had to copy.
        FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()
    # Lightning first: accelerate keeps state for the whole process.
    ordered = sorted(scenarios(root, device), key=lambda scenario: "huggingface" in scenario[0])
    launch.play(root, share, ordered[share::shares])
