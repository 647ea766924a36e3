"""Runs of two real processes over gloo, and the runs of one process that they must equal.

`python -m tests.callbacks.scenarios FOLDER DEVICE SHARE SHARES` is one rank. It plays many
scenarios, because starting up takes longer than any of them, and leaves what it saw in FOLDER.
"""

import contextlib
import datetime
import gc
import os
import sys
import traceback
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback, Sparse24Warning
from tests import models, oracle
from tests.callbacks.runs import small_llama

STEPS = 5
SCHEDULE = [Phase(1, mask_interval=2, masked_decay=0.05), Phase(3, "sparse")]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.5)


def rowwise_llama():
    model = small_llama()
    for weight in models.mlp_weights(model).values():
        weight.data *= oracle.rowwise_mask(weight)
    return model


def seeded_gpt2():
    torch.manual_seed(0)
    return models.gpt2()


# Each is a model, and options for the callback.
CASES = {
    "llama": (small_llama, {"schedule": SCHEDULE}),
    "split tile": (lambda: small_llama(intermediate_size=75), {"schedule": SCHEDULE}),
    "gpt2": (seeded_gpt2, {"schedule": SCHEDULE, "pattern": "rowwise"}),
    "activations": (small_llama, {"layers": {"mlp": "weight", "*.down_proj": "activation"}}),
    "keep": (rowwise_llama, {}),
}


def optimizer_for(case):
    return (lambda p: torch.optim.AdamW(p, 1e-3, weight_decay=0.1)) if case == "keep" else sgd


def whole(tensor):
    """Over all_gather_object, because gloo lacks DTensor's own collectives on a GPU."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu().clone()
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.to_local().detach().cpu())
    return torch.cat(parts, tensor.placements[-1].dim)


def outcome(model, callback):
    named = {name.replace("_fsdp_wrapped_module.", ""): p for name, p in model.named_parameters()}
    return {"weights": {name: whole(p) for name, p in named.items()}, "stats": callback.stats}


class Module(models.LanguageModule):
    def __init__(self, model, make_optimizer, shard):
        super().__init__(model, make_optimizer)
        self.shard = shard

    def configure_model(self):
        if self.shard:
            self.shard(
                self.model, mesh=init_device_mesh(self.trainer.strategy.root_device.type, (2,))
            )
            self.shard = None


def shard_blocks(model, **options):
    for module in list(model.modules()):
        if type(module).__name__ in ("LlamaDecoderLayer", "GPT2Block"):
            fully_shard(module, **options)
    fully_shard(model, **options)


def shard_linears(model, **options):
    for name in models.mlp_weights(model):
        fully_shard(model.get_submodule(name), **options)
    fully_shard(model, **options)


def shard_compiled_blocks(model, **options):
    for block in model.model.layers:
        block.mlp.compile(backend="aot_eager", fullgraph=True)
    shard_blocks(model, **options)


def shard_checkpointed_blocks(model, **options):
    model.gradient_checkpointing_enable()
    shard_blocks(model, **options)


SHARDINGS = {
    "fsdp2": shard_blocks,
    "fsdp2 by layer": shard_linears,
    "fsdp2 root": fully_shard,
    "fsdp2 compiled": shard_compiled_blocks,
    "fsdp2 checkpointed": shard_checkpointed_blocks,
}


def place(device):
    return torch.device("cuda:0" if device == "cuda" else device)


class FsdpOnAnyDevice(FSDPStrategy):
    """Lightning refuses its own class on a CPU, and gives FSDP only a device's index."""

    def _setup_model(self, model):
        if self.root_device.type == "cuda":
            return super()._setup_model(model)
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def lightning_trainer(engine, device, callbacks, one_file=False, **overrides):
    if engine == "single":
        return models.lightning_trainer(callbacks, device, **overrides)
    if engine == "ddp":
        strategy = DDPStrategy(process_group_backend="gloo", find_unused_parameters=True)
    elif engine.startswith("fsdp1"):
        strategy = FsdpOnAnyDevice(
            process_group_backend="gloo",
            auto_wrap_policy=lambda module, recurse, **_: (
                recurse or ("MLP" in type(module).__name__ and engine != "fsdp1 root")
            ),
            state_dict_type="full" if one_file else "sharded",
        )
    else:
        strategy = ModelParallelStrategy(2, 1, not one_file, process_group_backend="gloo")
    # As two nodes, so that both ranks can share one GPU.
    overrides |= {"num_nodes": 2, "strategy": strategy, "plugins": [TorchElasticEnvironment()]}
    return models.lightning_trainer(callbacks, device, **overrides)


def fit_lightning(engine, case, device, folder=None, resume=None, one_file=False, shard=None):
    make_model, options = CASES[case]
    callback = Sparse24Callback(**options)
    savers = [ModelCheckpoint(folder, "{step}", save_top_k=-1)] if folder else []
    trainer = lightning_trainer(
        engine,
        device,
        [callback, *savers],
        one_file,
        max_steps=STEPS,
        enable_checkpointing=bool(folder),
        num_sanity_val_steps=1,
        use_distributed_sampler=False,  # which would shuffle a resumed epoch differently
    )
    module = Module(make_model(), optimizer_for(case), shard or SHARDINGS.get(engine))
    data = DataLoader(models.token_examples(8)[trainer.global_rank :: trainer.world_size], 8)
    trainer.fit(module, data, data, ckpt_path=resume)
    if folder:
        trainer.save_checkpoint(folder / "after.ckpt")
    if engine.startswith("fsdp1"):
        with FullyShardedDataParallel.summon_full_params(trainer.model, writeback=False):
            return outcome(module.model, callback)
    return outcome(module.model, callback)


def fit_huggingface(engine, case, device, folder, resume=None, one_file=True, **overrides):
    make_model, options = CASES[case]
    callback = Sparse24TrainerCallback(**options)
    AcceleratorState._reset_state(reset_partial_state=True)
    fsdp = {"state_dict_type": "FULL_STATE_DICT" if one_file else "SHARDED_STATE_DICT"}
    if engine != "single":
        overrides["ddp_backend"] = "gloo"
    if engine == "fsdp2":
        overrides |= {"fsdp": True, "fsdp_config": fsdp}
    template = models.hf_trainer(
        make_model(),
        [],
        folder,
        device,
        max_steps=STEPS,
        per_device_train_batch_size=8 if engine == "single" else 4,
        save_strategy="steps",
        save_steps=2,
        logging_steps=2,
        **overrides,
    )
    trainer = transformers.Trainer(
        template.model, template.args, train_dataset=template.train_dataset, callbacks=[callback]
    )
    trainer.optimizer = optimizer_for(case)(trainer.model.parameters())
    if engine == "fsdp2" and device == "cpu":
        # accelerate ignores the request on a CPU, though all that follows from it works there.
        state = trainer.accelerator.state
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
        PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    trainer.train(resume and str(resume))
    assert isinstance(trainer.model.lm_head.weight, DTensor) == (engine == "fsdp2")
    return outcome(trainer.model, callback)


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


def conditional_layers(device):
    module, callback = OneExpertPerRank(), Sparse24Callback(schedule=SCHEDULE)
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
            assert not any(state._cache for state in states if state)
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


def split_tensors(model, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})


def with_flat_parameters(device):
    trainer = lightning_trainer("fsdp1", device, [Sparse24Callback()])
    trainer.strategy.kwargs["use_orig_params"] = False
    trainer.fit(models.LanguageModule(small_llama(), sgd), models.loader())


def with_fsdp1_in_huggingface(root, device):
    wrapped = FullyShardedDataParallel(small_llama(), device_id=place(device))
    args = transformers.TrainingArguments(str(root), use_cpu=True)
    Sparse24TrainerCallback().on_train_begin(args, None, None, model=wrapped)


EQUAL_TO_ONE_PROCESS = [
    *(("lightning", engine, case) for engine in ("ddp", "fsdp2", "fsdp1") for case in CASES),
    ("lightning", "fsdp1 root", "llama"),
    *(("lightning", engine, "llama") for engine in SHARDINGS if engine != "fsdp2"),
    *(("huggingface", engine, case) for engine in ("ddp", "fsdp2") for case in ("llama", "keep")),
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


def scenarios(root, device):
    for key in EQUAL_TO_ONE_PROCESS:
        trainer, engine, case = key
        folder = folder_for(root, *key) if trainer == "huggingface" else None
        yield key, FITS[trainer], (engine, case, device, folder)
    for key in RESUMED:
        yield key, stop_and_resume, (root, device, *key)
    for play in (traffic, with_another_hook, conditional_layers, memory_held_for_backward):
        yield play.__name__, play, (device,)
    yield "failure", failure_inside_the_forward_pass, ("fsdp2", device)
    yield "flat parameters", with_flat_parameters, (device,)
    yield "fsdp1 in huggingface", with_fsdp1_in_huggingface, (root, device)
    split = ("fsdp2", "llama", device, None, None, False, split_tensors)
    yield "tensor parallelism", fit_lightning, split


def main(root, device, share=0, shares=1):
    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo",
        f"file://{root}/store{share}",
        datetime.timedelta(seconds=60),
        world_size=2,
        rank=rank,
    )
    gc.freeze()  # as in conftest.py
    if device == "cpu":
        # Here FSDP1's offloading would free the very tensor that it has not had to copy.
        FlatParamHandle.to_cpu = lambda handle: contextlib.nullcontext()
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # torch.load refuses the default, "cpu:0"
    results = {}
    # Lightning first: accelerate keeps state for the whole process.
    ordered = sorted(scenarios(root, device), key=lambda scenario: "huggingface" in scenario[0])
    for key, play, arguments in ordered[share::shares]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Sparse24Warning)
            try:
                results[key] = {"value": play(*arguments)}
            except Exception:
                results[key] = {"error": traceback.format_exc()}
        results[key]["warnings"] = " ".join(str(it.message) for it in caught)
        torch.save(results, root / f"rank{rank}-{share}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
