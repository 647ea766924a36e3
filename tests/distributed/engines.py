"""One short run under each trainer and each way of spreading it over two ranks."""

import os

import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback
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


def narrow_mlps():
    """Two steps bring enough tokens to refit them. Their large biases must not be overlooked."""
    model = small_llama(intermediate_size=20, mlp_bias=True)
    for name, weight in models.mlp_weights(model).items():
        weight.data *= 10
        model.get_submodule(name).bias.data.normal_()
    return model


# Each is a model, and options for the callback.
CASES = {
    "llama": (small_llama, {"schedule": SCHEDULE}),
    "split tile": (lambda: small_llama(intermediate_size=75), {"schedule": SCHEDULE}),
    "gpt2": (seeded_gpt2, {"schedule": SCHEDULE, "pattern": "rowwise"}),
    "activations": (small_llama, {"layers": {"mlp": "weight", "*.down_proj": "activation"}}),
    "keep": (rowwise_llama, {"weight_grad": "exact"}),
    "prune": (seeded_gpt2, {"recipe": "prune", "schedule": [Phase(2, mask_interval=2)]}),
}
DISTILLED = {"distill": (small_llama, {"schedule": [Phase(1)], "distill": True})}
REFITTED = {"refit": (narrow_mlps, {"recipe": "prune", "schedule": [Phase(2)]})}


def optimizer_for(case):
    if case == "refit":
        return models.standing_still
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
    make_model, options = (CASES | REFITTED | DISTILLED)[case]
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


def huggingface_trainer(engine, model, callbacks, folder, device, optimizer, one_file, **overrides):
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # which an earlier FSDP run has left behind
    fsdp = {"state_dict_type": "FULL_STATE_DICT" if one_file else "SHARDED_STATE_DICT"}
    if engine != "single":
        overrides["ddp_backend"] = "gloo"
    if engine == "fsdp2":
        overrides |= {"fsdp": True, "fsdp_config": fsdp}
    # The constructor refuses an optimizer under FSDP.
    trainer = models.hf_trainer(model, callbacks, folder, device, lambda _: None, **overrides)
    trainer.optimizer = optimizer(trainer.model.parameters())
    if engine == "fsdp2" and device == "cpu":
        # accelerate ignores the request on a CPU, though all that follows from it works there.
        state = trainer.accelerator.state
        state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
        PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
        if trainer.args.bf16:
            state.fsdp_plugin.set_mixed_precision("bf16")
    return trainer


def fit_huggingface(engine, case, device, folder, resume=None, one_file=True, **overrides):
    make_model, options = (CASES | DISTILLED)[case]
    callback = Sparse24TrainerCallback(**options)
    trainer = huggingface_trainer(
        engine,
        make_model(),
        [callback],
        folder,
        device,
        optimizer_for(case),
        one_file,
        max_steps=STEPS,
        per_device_train_batch_size=8 if engine == "single" else 4,
        save_strategy="steps",
        save_steps=2,
        logging_steps=2,
        **overrides,
    )
    trainer.train(resume and str(resume))
    assert isinstance(trainer.model.lm_head.weight, DTensor) == (engine == "fsdp2")
    return outcome(trainer.model, callback)
