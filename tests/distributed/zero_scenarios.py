"""DeepSpeed on two ranks. The first round ends by being killed, and the second resumes its runs."""

import contextlib
import io
import os
import signal

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session, Sparse24TrainerCallback
from tests import models
from tests.distributed import launch, loop
from tests.distributed.loop import CASES, CLIP, NAMED, STEPS, STOP

ENGINES = ["1", "2", "3", "2 offload", "3 offload"]
MATCHED = [(engine, case) for engine in ENGINES[:3] for case in NAMED]
MATCHED += [(engine, case) for engine in ENGINES[3:] for case in ("sparse", "prune")]
MATCHED += [("3 persistent", "sparse"), ("3", "trained")]
ODD_MODELS = ["cut tiles", "transposed", "frozen"]
TRAINERS = [
    (trainer, stage) for trainer in ("huggingface", "accelerate", "lightning") for stage in "23"
]


def config_for(engine, dtype="", accumulation=1):
    zero = {
        "stage": int(engine[0]),
        "sub_group_size": 1000,
        "stage3_param_persistence_threshold": 10**5 * ("persistent" in engine),
        "stage3_gather_16bit_weights_on_model_save": True,
        **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 10**4),
    }
    if "offload" in engine:
        zero["offload_optimizer"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 2 // accumulation,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": CLIP,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # which would have to be compiled
        **({dtype: {"enabled": True}} if dtype else {}),
    }


def initialize(model, config):
    import deepspeed

    return deepspeed.initialize(model=model, optimizer=loop.sgd(model), config=config)[:2]


def usual_dtype(device):
    return "bf16" if device == "cuda" else ""


def gathered(engine):
    is_partitioned = engine.zero_optimization_stage() == 3
    box = [
        engine._zero3_consolidated_16bit_state_dict()
        if is_partitioned
        else engine.module.state_dict()
    ]
    dist.broadcast_object_list(box)
    return {name: it.cpu().clone() for name, it in box[0].items()}


def odd_model(name):
    model = loop.network(hidden=42 if name != "frozen" else 48)
    if name == "frozen":
        model.blocks[0].requires_grad_(False)
    for block in model.blocks if name == "transposed" else ():
        for child, layer in list(block.named_children()):
            conv = models.transformers.Conv1D(layer.out_features, layer.in_features)
            conv.weight.data = layer.weight.data.t().contiguous()
            setattr(block, child, conv)
    return model


ODD_OPTIONS = {"layers": "blocks.*"}


def run(
    engine, case, device, folder=None, resumes=False, model=None, config=None, length=8, **options
):
    """With a `folder`, it saves or resumes there."""
    config = config or config_for(engine, usual_dtype(device))
    model, optimizer = initialize(model or loop.network(case), config)
    session, midway = (
        Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case] | options),
        {},
    )
    if resumes:
        session.load_state_dict(model.load_checkpoint(folder)[1]["sp24"])
    with session:
        for step in range(session.step, STEPS):
            share = loop.share_of(step, device, *loop.rank_and_count(), length)
            for ids in share.chunk(config["gradient_accumulation_steps"]):
                model.backward(model(ids)["loss"])
                model.step()
            if folder and session.step == STOP:
                model.save_checkpoint(folder, client_state={"sp24": session.state_dict()})
                midway = gathered(model)
    result = loop.outcome(gathered(model), session, session.state_dict())
    if folder and not resumes:
        torch.save(midway, folder / f"midway{dist.get_rank()}.pt")
        model.save_checkpoint(folder / "final")
    return result


def in_bf16(engine, device, folder, resumes):
    return run(engine, "sparse", device, folder, resumes, config=config_for(engine, "bf16", 2))


def with_overflow(device):
    """Every step overflows, and the schedule goes on."""
    config = config_for("2", "bf16")
    config["bf16"]["check_grad_overflow"] = True
    model, optimizer = initialize(loop.network(), config)
    with Sparse24Session(model, optimizer, **CASES["sparse"]) as session:
        for step in range(3):
            model.backward(model(loop.share_of(step, device))["loss"] * torch.inf)
            model.step()
    return model.skipped_steps, session.step, session.stats["sp24/sparsity"]


def examples():
    return [{"input_ids": ids} for step in range(STEPS) for ids in loop.tokens(step)]


def switch_accelerate_on(accelerator, config):
    """It ignores the request on a CPU, though all that follows from it works there."""
    from accelerate import DeepSpeedPlugin, DistributedType, PartialState

    state, plugin = accelerator.state, DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    state.distributed_type = PartialState().distributed_type = DistributedType.DEEPSPEED
    state.deepspeed_plugins = plugin
    plugin.select(_from_accelerator_state=True)
    accelerator.deepspeed_engine_wrapped = None
    return plugin


def reset_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def in_accelerate(stage, device, folder, resumes):
    from accelerate import Accelerator

    reset_accelerate()
    accelerator = Accelerator(cpu=device == "cpu")
    switch_accelerate_on(accelerator, config_for(stage, usual_dtype(device)))
    model, optimizer = accelerator.prepare(plain := loop.network(), loop.sgd(plain))
    with Sparse24Session(model, optimizer, total_steps=STEPS, **CASES["sparse"]) as session:
        accelerator.register_for_checkpointing(session)
        if resumes:
            accelerator.load_state(folder)
        for step in range(session.step, STEPS):
            ids = loop.share_of(step, device, *loop.rank_and_count())
            accelerator.backward(model(ids)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if session.step == STOP:
                accelerator.save_state(folder)
    return loop.outcome(gathered(model), session)


def in_huggingface(stage, device, folder, resumes):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    reset_accelerate()
    callback = Sparse24TrainerCallback(**CASES["sparse"])
    trainer = models.hf_trainer(
        loop.network(),
        [callback],
        folder,
        device,
        make_optimizer=lambda _: None,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        max_grad_norm=CLIP,
        save_strategy="steps",
        save_steps=STOP,
        ddp_backend="gloo",
    )
    trainer.train_dataset = examples()
    trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {"lr": 0.5, "momentum": 0.5}
    config = HfTrainerDeepSpeedConfig(config_for(stage, usual_dtype(device)))
    config.trainer_config_process(trainer.args)
    plugin = switch_accelerate_on(trainer.accelerator, config)
    trainer.args.deepspeed_plugin, trainer.is_deepspeed_enabled = plugin, True
    trainer.train(str(folder / f"checkpoint-{STOP}") if resumes else None)
    return loop.outcome(gathered(trainer.model_wrapped), callback)


def in_lightning(stage, device, folder, resumes):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnAnyDevice(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment  # without the check for a GPU

        def _setup_model_and_optimizer(self, model, optimizer, _):
            import deepspeed

            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

        def setup_distributed(self):
            self.set_world_ranks()

    class Module(models.LanguageModule):
        def training_step(self, _):
            ids = loop.share_of(self.global_step, device, *loop.rank_and_count())
            return self.model(ids)["loss"]

        def configure_optimizers(self):
            return loop.sgd(self.model)

    config = config_for(stage, usual_dtype(device))
    del config["gradient_accumulation_steps"]
    callback = Sparse24Callback(**CASES["sparse"])
    trainer = models.lightning_trainer(
        [callback, ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_epochs=STOP)],
        device,
        max_steps=STEPS,
        enable_checkpointing=True,
        num_nodes=2,
        strategy=OnAnyDevice(config=config),
        plugins=[TorchElasticEnvironment()],
        use_distributed_sampler=False,
    )
    checkpoint = folder / f"step={STOP}.ckpt" if resumes else None
    trainer.fit(Module(loop.network()), DataLoader([0]), ckpt_path=checkpoint)
    weights = gathered(trainer.strategy.deepspeed_engine)
    return loop.outcome({key.removeprefix("model."): it for key, it in weights.items()}, callback)


def refused(what, device):
    config = config_for("0" if what == "stage 0" else "1", "bf16")
    if what == "fp32 gradients":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    model = loop.network()
    if what == "too early":
        session = Sparse24Session(model, optimizer := loop.sgd(model), schedule=[Phase(0)])
        with session:
            import deepspeed

            engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
            engine(loop.share_of(0, device))
    engine, optimizer = initialize(model, config)
    Sparse24Session(model if what == "no engine" else engine, optimizer).start()


def traffic(engine, device):
    """The bytes that this package sends in a step that refreshes the masks, and logs nothing."""
    model, optimizer = initialize(loop.network(), config_for(engine, usual_dtype(device)))
    with Sparse24Session(model, optimizer, schedule=[Phase(0, masked_decay=0.1)]):
        for step in range(3):
            with loop.sent_by_us() as sizes:
                model.backward(model(loop.share_of(step, device))["loss"])
                model.step()
    return sizes


PLAYS = {"huggingface": in_huggingface, "accelerate": in_accelerate, "lightning": in_lightning}


def scenarios(root, device, resumes):
    for engine, case in MATCHED:
        folder = root / f"{engine}-{case}"
        yield (engine, case, resumes), run, (engine, case, device, folder, resumes)
    for stage in "23":
        yield (stage, "bf16", resumes), in_bf16, (stage, device, root / f"{stage}-bf16", resumes)
    for trainer, stage in TRAINERS:
        folder = root / f"{trainer}-{stage}"
        yield (trainer, stage, resumes), PLAYS[trainer], (stage, device, folder, resumes)
    if resumes:
        return
    for stage in "23":
        for name in ODD_MODELS:
            yield (stage, name), in_odd_model, (stage, name, device)
        yield (stage, "refit"), refitting, (stage, device)
        yield (stage, "traffic"), traffic, (stage, device)
    yield "overflow", with_overflow, (device,)
    for what in ("stage 0", "fp32 gradients", "no engine", "too early"):
        yield what, refused, (what, device)


def refitting(stage, device):
    """With enough tokens to refit the MLPs. Gives what was printed too."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = run(stage, "prune", device, length=256)
    return result["weights"], printed.getvalue()


def in_odd_model(stage, name, device):
    return run(stage, "sparse", device, model=odd_model(name), **ODD_OPTIONS)


def main(root, device, share, _):
    os.environ["DS_ACCELERATOR"] = device
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would have to be compiled
    deepspeed.init_distributed()
    launch.play(root, share, scenarios(root, device, resumes=bool(share)))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
