"""Models, batches and the oracle of the distillation tests."""

import copy
from functools import partial

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session, Sparse24TrainerCallback
from tests import models

DENSE_AT_FIRST = [Phase(1)]
"""So the first step's gradient can be compared with a plain model's."""
TINY = {"vocab_size": models.VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = TINY | {"hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama(seed=0, **overrides):
    torch.manual_seed(seed)
    return models.llama(num_hidden_layers=1, initializer_range=0.2, **overrides)


def bert(seed=0, kind=transformers.BertForSequenceClassification, num_labels=3):
    torch.manual_seed(seed)
    return kind(transformers.BertConfig(**BERT, **NO_DROPOUT, num_labels=num_labels))


def t5(seed=0):
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def mixtral(seed=0):
    torch.manual_seed(seed)
    sizes = BERT | {"num_key_value_heads": 2, "num_local_experts": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, output_router_logits=True)
    )


def bart(seed=0, kind=transformers.BartForCausalLM):
    """Its loss does not shift the labels, with or without the encoder."""
    torch.manual_seed(seed)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}coder_{name}": size for side in ("en", "de") for name, size in sizes.items()}
    return kind(
        transformers.BartConfig(vocab_size=64, d_model=16, dropout=0, init_std=0.3, **sizes)
    )


def git(seed=0):
    """Its logits begin with five rows for an image."""
    torch.manual_seed(seed)
    vision = BERT | {"image_size": 8, "patch_size": 4}
    return transformers.GitForCausalLM(
        transformers.GitConfig(vision_config=vision, **BERT, **NO_DROPOUT)
    )


masked_lm = partial(bert, kind=transformers.BertForMaskedLM)
seq2seq = partial(bart, kind=transformers.BartForConditionalGeneration)


def classifier(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(models.mlp(), nn.BatchNorm1d(16), nn.Linear(16, 3))


def examples(classifies=False):
    """Of different lengths, and with a prompt that has no labels."""
    rows = []
    for i, it in enumerate(models.token_examples(8)):
        mask = (torch.arange(16) < 16 - i).long()
        labels = it["labels"].where((mask == 1) & (torch.arange(16) > i % 3), -100)
        labels = torch.tensor(i % 3) if classifies else labels
        rows.append({"input_ids": it["input_ids"], "attention_mask": mask, "labels": labels})
    return rows


def whole_batch(classifies=False):
    return next(iter(DataLoader(examples(classifies), 8)))


def summed_divergence(student, teacher, counted):
    own, theirs = (
        F.log_softmax(logits[counted].double() / 2, -1) for logits in (student, teacher.detach())
    )
    return 4 * (theirs.exp() * (theirs - own)).sum()


def mixture(student, teacher, labels):
    counted = labels != -100
    divergence = summed_divergence(student, teacher, counted) / counted.sum()
    return F.cross_entropy(student[counted], labels[counted]) / 3 + 2 / 3 * divergence


def aligned(model, logits, labels):
    if model.config.model_type in ("llama", "mixtral", "git"):
        return logits[:, -labels.shape[1] : -1], labels[:, 1:]
    return logits, labels


def expected_gradients(model, teacher, batch):
    model = copy.deepcopy(model)
    student, labels = aligned(model, model(**batch).logits, batch["labels"])
    mixture(student, aligned(model, teacher(**batch).logits, batch["labels"])[0], labels).backward()
    return gradients(model.parameters())


def gradients(parameters):
    return [weight.grad.clone() for weight in parameters if weight.grad is not None]


class Noting(torch.optim.SGD):
    """Keeps each step's gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.0)
        self.seen = []

    def step(self, closure=None):
        loss = super().step(closure)
        self.seen.append(gradients(self.param_groups[0]["params"]))
        return loss


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


def step_in_session(model, batch, loss_of=lambda _, output: output.loss, **options):
    optimizer = Noting(model.parameters())
    with Sparse24Session(model, optimizer, **{"schedule": DENSE_AT_FIRST} | options) as session:
        for _ in range(2):
            (loss := loss_of(session, model(**batch))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return optimizer.seen, loss, session


class Classifying(lightning.LightningModule):
    def __init__(self, network, loss=F.cross_entropy):
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        return {"loss": self.loss(self(batch["x"]), batch["labels"]), "other": 1}

    def configure_optimizers(self):
        return Noting(self.parameters())


def points():
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 1, 2, -100, 1, 1, 0, 2])
    return DataLoader([{"x": a, "labels": b} for a, b in zip(x, labels, strict=True)], 4)


def first_gradients_in_huggingface(model, teacher, folder, micro_batches, kind=None, **sizes):
    callback = Sparse24TrainerCallback(schedule=DENSE_AT_FIRST, distill=teacher)
    sizes["gradient_accumulation_steps"] = micro_batches
    sizes["per_device_train_batch_size"] = 8 // micro_batches
    trainer = models.hf_trainer(model, [callback], folder, "cpu", Noting, max_steps=2, **sizes)
    trainer.train_dataset, optimizer = examples(not model.can_generate()), trainer.optimizer
    trainer.__class__ = kind or transformers.Trainer
    trainer.train()
    assert "compute_loss" not in vars(trainer)
    return optimizer.seen[0]


def fit(module, distill, **overrides):
    callback = Sparse24Callback(schedule=DENSE_AT_FIRST, distill=distill)
    trainer = models.lightning_trainer([callback], max_steps=2, **overrides)
    trainer.fit(module, points())
    return trainer
