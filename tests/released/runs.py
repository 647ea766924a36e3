"""The runs behind the frozen files. They use public names only, so every release can run them.

Pickles name the classes here, so none of them may move.
"""

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, default_collate
from transformers.pytorch_utils import Conv1D

import lightning_sp24

STEPS = 20


def values(*shape, offset=0):
    """Irregular numbers that depend on no random generator."""
    count = torch.Size(shape).numel()
    return (torch.arange(offset, offset + count).double().square() * 0.37).sin().float().view(shape)


def filled(model):
    for index, parameter in enumerate(model.parameters()):
        parameter.data = values(*parameter.shape, offset=1000 * index + 1) / 3
    return model


class Model(nn.Module):
    def __init__(self, mlp=None):
        super().__init__()
        self.mlp = mlp or nn.Sequential(nn.Linear(8, 16), nn.Tanh(), Conv1D(8, 16))
        filled(self)

    def forward(self, rows):
        return {"loss": F.mse_loss(self.mlp(rows), rows.flip(-1))}


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, rows):
        return self.down(F.silu(self.gate(rows)) * self.up(rows))


class Classifier(Model):
    """Calibration hooks it for its `attention_mask`, and distillation for its logits."""

    def __init__(self):
        super().__init__(GatedMlp())

    def forward(self, rows, attention_mask=None):
        logits = self.mlp(rows)
        loss = F.cross_entropy(logits.flatten(0, -2), rows.argmax(-1).flatten())
        return {"loss": loss, "logits": logits}


def optimizer(model):
    # At the higher rate a language model would blow up the differences in rounding between CPUs.
    rate = 0.02 if isinstance(model, transformers.PreTrainedModel) else 0.2
    return torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)


def examples(model):
    """Four, which make one batch. So Lightning can resume exactly after any step."""
    if not isinstance(model, transformers.PreTrainedModel):
        return [{"rows": rows} for rows in values(4, 16, 8, offset=5000)]
    texts = (values(4, 4, offset=5000) * 7 + 8).long()
    return [{"input_ids": tokens, "labels": tokens} for tokens in texts]


def loss(model):
    return model(**default_collate(examples(model)))["loss"]


class Module(lightning.LightningModule):
    def __init__(self, pruned: bool = False):  # a frozen configuration sets it to false
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return optimizer(self.model)

    def train_dataloader(self):
        return DataLoader(examples(self.model), batch_size=4)


def fit(model, callbacks, checkpoint=None):
    module = Module()
    module.model = model
    lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, ckpt_path=checkpoint, weights_only=True)


def fit_lightning(model, options, folder, save_at=None, resume=None):
    class Saver(lightning.Callback):
        def on_train_epoch_end(self, trainer, _):
            if trainer.global_step == save_at:
                trainer.save_checkpoint(f"{folder}/lightning.ckpt")

    callback = lightning_sp24.Sparse24Callback(**options)
    fit(model, [callback, Saver()], resume and resume / "lightning.ckpt")
    return callback


def fit_huggingface(model, options, folder, save_at=None, resume=None):
    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == save_at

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
    callback = lightning_sp24.Sparse24TrainerCallback(**options)
    transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(model),
        callbacks=[callback, Saver()],
        optimizers=(optimizer(model), None),
    ).train(resume and str(next(resume.glob("checkpoint-*"))))
    return callback


def fit_in_a_session(model, options, folder, save_at=None, resume=None):
    stepper = optimizer(model)
    session = lightning_sp24.Sparse24Session(model, stepper, total_steps=STEPS, **options)
    parts = model, stepper, session
    if resume:
        for part, state in zip(parts, torch.load(resume / "session.pt"), strict=True):
            part.load_state_dict(state)
    with session:
        for step in range(session.step + 1, STEPS + 1):
            loss(model).backward()
            stepper.step()
            stepper.zero_grad()
            if step == save_at:
                torch.save([part.state_dict() for part in parts], f"{folder}/session.pt")
    return session


TRAINERS = {"lightning": fit_lightning, "huggingface": fit_huggingface, "session": fit_in_a_session}


def train_in_a_loop(model):
    """Three more steps of a converted model. Gives its state, then its output."""
    torch.manual_seed(0)
    stepper = optimizer(model)
    *training, held_out = examples(model)
    for example in training:
        model(**example)["loss"].backward()
        stepper.step()
        stepper.zero_grad()
    return [*model.state_dict().values(), model.mlp(held_out["rows"]).detach()]
