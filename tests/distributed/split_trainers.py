"""Tensor parallelism as Lightning and transformers set it up."""

from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader

from lightning_sp24 import Sparse24Callback, Sparse24Session, Sparse24TrainerCallback
from tests import models
from tests.distributed import loop
from tests.distributed.loop import CASES, STEPS, STOP
from tests.training import test_distillation as distillation

PLANNED = [("llama", "sparse"), ("llama", "prune"), ("phi3", "sparse"), ("phi3", "prune")]


def in_lightning(plan, device, folder, resumes):
    data = dist.get_world_size() // 2

    class Module(models.LanguageModule):
        def configure_model(self):
            parallelize_module(self.model, self.device_mesh["tensor_parallel"], plan)
            for unit in (*self.model.blocks, self.model) if data > 1 else ():
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

        def training_step(self, _):
            rank = self.device_mesh["data_parallel"].get_local_rank()
            return self.model(loop.share_of(self.global_step, device, rank, data))["loss"]

        def configure_optimizers(self):
            return loop.sgd(self.model)

    callback, module = Sparse24Callback(**CASES["sparse"]), Module(loop.network())
    trainer = models.lightning_trainer(
        [callback, ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_epochs=STOP)],
        device,
        max_steps=STEPS,
        enable_checkpointing=True,
        num_nodes=2 * data,  # so that the ranks can share one GPU
        strategy=ModelParallelStrategy(data, 2, process_group_backend="gloo"),
        plugins=[TorchElasticEnvironment()],
        use_distributed_sampler=False,
    )
    trainer.fit(
        module, DataLoader([0]), ckpt_path=folder / f"step={STOP}.ckpt" if resumes else None
    )
    return loop.outcome(loop.whole(module.model.state_dict()), callback, callback.state_dict())


def pretrained(family):
    """Phi-3 packs its gate and its up projection into one layer."""
    torch.manual_seed(0)
    cls = {"llama": transformers.LlamaForCausalLM, "phi3": transformers.Phi3ForCausalLM}[family]
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 1}
    tokens = {"vocab_size": models.VOCABULARY, "pad_token_id": None, "eos_token_id": 1}
    return cls(cls.config_class(**sizes, **tokens, num_attention_heads=2, initializer_range=0.2))


def loaded_split(family, folder):
    from transformers.distributed import DistributedConfig

    model = pretrained(family)
    model.save_pretrained(folder)
    dist.barrier()
    return type(model).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))


def with_tp_plan(family, case, device, folder=None):
    """In one process, without a `folder`. Gives the outcome, and the loss of an evaluation."""
    model = loaded_split(family, folder) if folder else pretrained(family).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    options = CASES[case] | {"layers": "all"}
    with Sparse24Session(model, optimizer, total_steps=STEPS, **options) as session:
        for step in range(STEPS):
            ids = loop.share_of(step, device)
            loop.take_step(lambda ids: model(ids, labels=ids), optimizer, ids)
        loss = torch.no_grad()(model)(ids, labels=ids).loss.item()
    outcome = loop.outcome(loop.whole(model.state_dict()), session, session.state_dict())
    return outcome | {"loss": loss}


# accelerate refuses tensor parallelism on a CPU, though all that follows from it works there.
@mock.patch("accelerate.ParallelismConfig._validate_accelerator", mock.Mock())
def in_huggingface(device, folder, is_split=True):
    AcceleratorState._reset_state(reset_partial_state=True)
    model = loaded_split("llama", folder / "start") if is_split else pretrained("llama")
    callback = Sparse24TrainerCallback(**CASES["sparse"])
    options = {"ddp_backend": "gloo"} if is_split else {}
    trainer = models.hf_trainer(
        model,
        [callback],
        folder,
        device,
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, foreach=False),
        max_steps=STEPS,
        **options,
    )
    trainer.train()
    return loop.outcome(loop.whole(model.state_dict()), callback)


@mock.patch("accelerate.ParallelismConfig._validate_accelerator", mock.Mock())
def distilled_in_huggingface(device, folder):
    """The first step's gradients over four micro-batches, without a teacher and with one."""

    def first_gradients(teacher):
        AcceleratorState._reset_state(reset_partial_state=True)
        model = loaded_split("llama", folder / str(bool(teacher)))
        options = {"ddp_backend": "gloo", "max_steps": 2, "gradient_accumulation_steps": 4}
        callback = Sparse24TrainerCallback(schedule=distillation.DENSE_AT_FIRST, distill=teacher)
        trainer = models.hf_trainer(
            model, [callback], folder, device, noting, per_device_train_batch_size=2, **options
        )
        trainer.train_dataset, optimizer = distillation.examples(), trainer.optimizer
        trainer.train()
        return [*loop.whole(dict(enumerate(optimizer.seen[0]))).values()]

    def noting(parameters):
        (optimizer := distillation.Noting(parameters)).param_groups[0]["foreach"] = False
        return optimizer

    return first_gradients(False), first_gradients(distillation.llama(1))
