"""Small real models, and real trainers around them."""

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

VOCABULARY = 64


def llama(**overrides):
    config = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | overrides))


def gpt2():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=32, **no_dropout
    )
    return transformers.GPT2LMHeadModel(config)


def mlp(width=16, hidden=40):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def mlp_weights(model):
    """Each as [out, in]."""
    return {
        name: module.weight if isinstance(module, nn.Linear) else module.weight.t()
        for name, module in model.named_modules()
        if ".mlp." in name and hasattr(module, "weight")
    }


def token_examples(count=64, length=16):
    """Sequences that count upward, which a model learns in a few steps."""
    starts = torch.randint(VOCABULARY, (count, 1), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": ids, "labels": ids} for ids in (starts + torch.arange(length)) % VOCABULARY
    ]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0.0, fused=True)


def standing_still(parameters):
    return torch.optim.SGD(parameters, lr=0.0)


class LanguageModule(lightning.LightningModule):
    def __init__(self, model, make_optimizer=adamw):
        super().__init__()
        self.model = model
        self.make_optimizer = make_optimizer
        self.losses = []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def lightning_trainer(callbacks, device="cpu", **overrides):
    options = {
        "accelerator": device,
        "devices": 1,
        "max_steps": 6,
        "precision": "bf16-mixed" if device == "cuda" else "32-true",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(callbacks=callbacks, **options | overrides)


def loader(examples=None):
    return DataLoader(examples or token_examples(), batch_size=4)


def hf_trainer(model, callbacks, folder, device="cpu", make_optimizer=adamw, **overrides):
    options = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "train_sampling_strategy": "sequential",
        "use_cpu": device == "cpu",
        "bf16": device == "cuda",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    model.to(device)
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **options | overrides),
        train_dataset=token_examples(),
        eval_dataset=token_examples(8),
        callbacks=callbacks,
        optimizers=(make_optimizer(model.parameters()), None),
    )
