"""The runs behind the frozen files. They use public names only, so every release can run them."""

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers.pytorch_utils import Conv1D

import lightning_sp24
from lightning_sp24 import Phase

STEPS = 20

# By release and name: the callback's options, and the step after which the checkpoint is written.
# Where a recipe's phases have changed since a release, a schedule spells out the ones that it had.
MOVING = [Phase(2, mask_interval=3, masked_decay=0.05), Phase(14, "sparse", mask_interval=None)]
RECIPES = {name: ({"recipe": name}, 10) for name in ("sparse", "speedup", "prune", "keep")}
CALIBRATING = {"calibrating": ({"recipe": "prune", "schedule": [Phase(8, "dense")]}, 6)}
CASES = {
    "cbd1d59": {
        "sparse": ({"schedule": [Phase(0)]}, 10),
        "speedup": ({"schedule": [Phase(0), Phase(0.8, enabled=False)]}, 10),
        "keep": RECIPES["keep"],
    },
    "a4a5908": RECIPES | CALIBRATING,
    "6c134ae": RECIPES
    | CALIBRATING
    | {"mvue": ({"schedule": MOVING, "weight_grad": "mvue", "fp8": True}, 10)},
}


def values(*shape, offset=0):
    """Irregular numbers that depend on no random generator."""
    count = torch.Size(shape).numel()
    return (torch.arange(offset, offset + count).double().square() * 0.37).sin().float().view(shape)


class Model(nn.Module):
    def __init__(self, pruned=False):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), Conv1D(8, 16))
        for index, parameter in enumerate(self.parameters()):
            parameter.data = values(*parameter.shape, offset=1000 * index + 1) / 3
        if pruned:
            lightning_sp24.convert(self)
            lightning_sp24.restore(self)

    def forward(self, rows):
        return {"loss": F.mse_loss(self.mlp(rows), rows.flip(-1))}


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)


def examples():
    return [{"rows": rows} for rows in values(4, 16, 8, offset=5000)]


class Module(lightning.LightningModule):
    def __init__(self, pruned: bool = False):
        super().__init__()
        self.model = Model(pruned)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return optimizer(self)

    def train_dataloader(self):
        return DataLoader(examples(), batch_size=4)


def fit_lightning(options, folder, save_at=None, resume=None):
    class Saver(lightning.Callback):
        def on_train_epoch_end(self, trainer, _):
            if trainer.global_step == save_at:
                trainer.save_checkpoint(f"{folder}/lightning.ckpt")

    module = Module(options.get("recipe") == "keep")
    lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        callbacks=[lightning_sp24.Sparse24Callback(**options), Saver()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, ckpt_path=resume and resume / "lightning.ckpt", weights_only=True)
    return module.model


def fit_huggingface(options, folder, save_at=None, resume=None):
    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == save_at

    model = Model(options.get("recipe") == "keep")
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(),
        callbacks=[lightning_sp24.Sparse24TrainerCallback(**options), Saver()],
        optimizers=(optimizer(model), None),
    ).train(resume and str(next(resume.glob("checkpoint-*"))))
    return model


TRAINERS = {"lightning": fit_lightning, "huggingface": fit_huggingface}


def train_in_a_loop(model):
    """Three more steps of a converted model. Gives its state, then its output."""
    torch.manual_seed(0)
    stepper = optimizer(model)
    for example in examples()[:3]:
        model(**example)["loss"].backward()
        stepper.step()
        stepper.zero_grad()
    return [*model.state_dict().values(), model.mlp(examples()[3]["rows"]).detach()]
