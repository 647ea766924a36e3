"""One interface to both real trainers, for tests of what they have to do alike."""

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24TrainerCallback
from lightning_sp24.training.run import _UNFINISHED
from tests import models, oracle

STEPS = 9
SCHEDULE = [
    Phase(1, mask_interval=3, masked_decay=0.05),
    Phase(5, "sparse", mask_interval=None),
    Phase(7, enabled=False),
    Phase(8),
]


def small_llama(**overrides):
    torch.manual_seed(0)
    return models.llama(num_hidden_layers=1, **overrides)


def probe():
    return next(iter(models.loader()))


@torch.no_grad()
def logits(model):
    device = next(model.parameters()).device
    return model(probe()["input_ids"].to(device)).logits.cpu()


def weights(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}


def unmasked(weight):
    """What the optimizer would see of a weight."""
    states = (state for run in _UNFINISHED for state in run.weights.values() if state.pruned)
    held = [state.pruned_matrix() for state in states if state.store.parameter is weight]
    return weight.detach() + (held[0] if held else 0)


def is_24(model):
    return all(map(oracle.is_24_both_ways, models.mlp_weights(model).values()))


def same_batch_every_epoch():
    """Lightning resumes an ordinary loader exactly only between epochs."""
    return DataLoader(models.token_examples(4), batch_size=4)


class LightningRun:
    """`after_step(steps_done)` is called before that step's checkpoint is written."""

    callback_class = Sparse24Callback

    def __init__(
        self, model, folder, steps, device="cpu", after_step=None, optimizer=models.adamw, **options
    ):
        self.model, self.folder = model, folder
        save_every = options.pop("save_every", 1)
        self.callback = None if options.pop("dense", False) else Sparse24Callback(**options)

        class Observer(lightning.Callback):
            def on_train_batch_end(self, trainer, *_):
                if after_step:
                    after_step(trainer.global_step)

        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_epochs=save_every)
        callbacks = [it for it in (self.callback, Observer(), saver) if it]
        self.module = models.LanguageModule(model.train(), optimizer)
        self.trainer = models.lightning_trainer(
            callbacks, device, max_steps=steps, enable_checkpointing=True
        )

    def fit(self, resume=None):
        self.trainer.fit(self.module, same_batch_every_epoch(), ckpt_path=resume)
        return self

    def checkpoint(self, step):
        return self.folder / f"step={step}.ckpt"

    @staticmethod
    def load_plainly(path):
        return models.LanguageModule.load_from_checkpoint(
            path, "cpu", weights_only=True, model=small_llama()
        ).model

    @staticmethod
    def state(path):
        return torch.load(path, weights_only=True)["callbacks"]["Sparse24Callback"]

    @staticmethod
    def edit_state(path, edit):
        checkpoint = torch.load(path, weights_only=True)
        edit(checkpoint["callbacks"]["Sparse24Callback"])
        torch.save(checkpoint, path)


class HuggingFaceRun:
    callback_class = Sparse24TrainerCallback

    def __init__(
        self, model, folder, steps, device="cpu", after_step=None, optimizer=models.adamw, **options
    ):
        self.model, self.folder = model, folder
        save_every = options.pop("save_every", 1)
        self.callback = None if options.pop("dense", False) else Sparse24TrainerCallback(**options)

        class Observer(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if after_step:
                    after_step(state.global_step)

        callbacks = [it for it in (self.callback, Observer()) if it]
        self.trainer = models.hf_trainer(
            model,
            callbacks,
            folder,
            device,
            optimizer,
            max_steps=steps,
            save_strategy="steps",
            save_steps=save_every,
        )

    def fit(self, resume=None):
        self.trainer.train(resume and str(resume))
        return self

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"

    @staticmethod
    def load_plainly(path):
        return transformers.LlamaForCausalLM.from_pretrained(path)

    @staticmethod
    def state(path):
        return torch.load(path / "lightning_sp24.pt", weights_only=True)

    @classmethod
    def edit_state(cls, path, edit):
        state = cls.state(path)
        edit(state)
        torch.save(state, path / "lightning_sp24.pt")


RUNS = {"lightning": LightningRun, "huggingface": HuggingFaceRun}


def assert_same_state(actual, expected):
    """Two stored states, which hold the masks, the pruned values and the phase."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_same_state(actual[key], value)
        elif isinstance(value, torch.Tensor):
            assert torch.equal(actual[key], value), key
        else:
            assert actual[key] == value, key
