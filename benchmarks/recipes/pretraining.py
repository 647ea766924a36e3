"""Llamas trained from scratch, by default one of 6 layers for an epoch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from torch import nn

from benchmarks import steps
from benchmarks.models import blocks
from benchmarks.recipes.runs import DEVICE, Scores, Setting, Study, fit
from benchmarks.recipes.text import Corpus, read_lines

LEARNING_RATE = 8e-4


class Scale(NamedTuple):
    width: int
    layers: int
    vocabulary: int = 8192
    length: int = 512
    batch: int = 32
    steps: int | None = None
    """None is one epoch."""


SIX_LAYERS = Scale(512, 6)


@dataclass(frozen=True)
class Pretraining(Setting):
    mlp_ratio: int = 4
    normalises_attention: bool = False
    """Whether queries and keys are normalised, as in Qwen3."""
    baseline: str = "dense"
    """Which of `steps.SETTINGS` the model starts in."""


RECIPES = {
    "dense": Pretraining(LEARNING_RATE),
    "dense, half the MLP": Pretraining(LEARNING_RATE, mlp_ratio=2),
    "sparse": Pretraining(LEARNING_RATE, {"recipe": "sparse"}),
    "speedup": Pretraining(LEARNING_RATE, {"recipe": "speedup"}),
}
FAST_SETTINGS = {
    "all": Pretraining(LEARNING_RATE, {"layers": "all"}),
    "all + mvue": Pretraining(LEARNING_RATE, {"layers": "all", "weight_grad": "mvue"}),
    "all + fp8": Pretraining(LEARNING_RATE, {"layers": "all", "fp8": True}),
    "all + mvue + fp8": Pretraining(
        LEARNING_RATE, {"layers": "all", "weight_grad": "mvue", "fp8": True}
    ),
}


def load(train: Path, held_out: Path, scale: Scale) -> Corpus:
    """Under a byte-level BPE that is learnt from the training text."""
    lines = read_lines(train)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, scale.vocabulary, show_progress=False)

    def tokenize(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    return Corpus.encode(lines, read_lines(held_out), tokenize, scale.length)


def build(scale: Scale, setting: Pretraining, seed: int) -> nn.Module:
    """On a GPU its blocks and its loss are compiled."""
    heads = max(scale.width // 64, 2)
    config = transformers.AutoConfig.for_model(
        "qwen3" if setting.normalises_attention else "llama",
        vocab_size=scale.vocabulary,
        hidden_size=scale.width,
        intermediate_size=setting.mlp_ratio * scale.width,
        num_hidden_layers=scale.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=scale.width // heads,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    steps.SETTINGS[setting.baseline](model)
    if DEVICE == "cuda":
        # One process compiles each phase of each setting that it is given.
        torch._dynamo.config.recompile_limit = 64
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
        for block in blocks(model):
            block.compile(dynamic=False)
    return model


def score(corpus: Corpus, scale: Scale, setting: Pretraining, seed: int) -> Scores:
    model = build(scale, setting, seed)
    fit(model, corpus.batches(scale.batch, seed, scale.steps), setting)
    return corpus.losses(model)


def study(train: Path, held_out: Path, settings: Mapping[str, Pretraining] = RECIPES) -> Study:
    corpus = load(train, held_out, SIX_LAYERS)
    title = f"Loss of a 6-layer Llama after {len(corpus.train) // SIX_LAYERS.batch} steps"
    return Study(title, settings, functools.partial(score, corpus, SIX_LAYERS))
