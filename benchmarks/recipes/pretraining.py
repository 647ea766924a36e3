"""Decoders trained from scratch, by default one of 6 layers for an epoch."""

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


class Architecture(NamedTuple):
    model_type: str
    activation: str
    widening: float = 1
    """Of the MLP. One that is not gated has as many weights at 1.5."""


LLAMA = Architecture("llama", "silu")
# These two normalise their queries and keys, and under `build` differ in their MLPs alone.
SWIGLU = Architecture("qwen3", "silu")
SQUARED_RELU = Architecture("apertus", "relu2", 1.5)


@dataclass(frozen=True)
class Pretraining(Setting):
    mlp_ratio: int = 4
    architecture: Architecture = LLAMA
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
    model_type, activation, widening = setting.architecture
    config = transformers.AutoConfig.for_model(
        model_type,
        hidden_act=activation,
        vocab_size=scale.vocabulary,
        hidden_size=scale.width,
        intermediate_size=round(widening * setting.mlp_ratio * scale.width),
        num_hidden_layers=scale.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=scale.width // heads,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},
        rms_norm_eps=1e-6,
        pad_token_id=None,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    steps.SETTINGS[setting.baseline](model)
    if DEVICE == "cuda":
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
        compile_blocks(model)
    return model


def compile_blocks(model: nn.Module) -> None:
    # One process compiles each phase of each setting that it is given.
    torch._dynamo.config.recompile_limit = 64
    for block in blocks(model):
        block.compile(dynamic=False)


def score(corpus: Corpus, scale: Scale, setting: Pretraining, seed: int) -> Scores:
    model = build(scale, setting, seed)
    fit(model, corpus.batches(scale.batch, seed, scale.steps), setting)
    return corpus.losses(model)


def study(train: Path, held_out: Path, settings: Mapping[str, Pretraining] = RECIPES) -> Study:
    corpus = load(train, held_out, SIX_LAYERS)
    title = f"Loss of a 6-layer Llama after {len(corpus.train) // SIX_LAYERS.batch} steps"
    return Study(title, settings, functools.partial(score, corpus, SIX_LAYERS))
