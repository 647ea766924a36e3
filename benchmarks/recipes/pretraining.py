"""A 6-layer Llama of width 512, trained from scratch for one epoch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from benchmarks.models import blocks
from benchmarks.recipes.runs import DEVICE, Scores, Setting, Study, fit
from benchmarks.recipes.text import Corpus, read_lines

VOCABULARY, LENGTH, BATCH = 8192, 512, 32
WIDTH, LAYERS = 512, 6
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Pretraining(Setting):
    mlp_ratio: int = 4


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


def load(train: Path, held_out: Path) -> Corpus:
    """Under a byte-level BPE that is learnt from the training text."""
    lines = read_lines(train)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, VOCABULARY, show_progress=False)

    def tokenize(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    return Corpus.encode(lines, read_lines(held_out), tokenize, LENGTH)


def llama(width: int, mlp: int, layers: int, seed: int) -> nn.Module:
    """On a GPU its blocks and its loss are compiled."""
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 64, 1),
    }
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes)
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model: Any = transformers.LlamaForCausalLM(config)
    if DEVICE == "cuda":
        # One process compiles each phase of each setting that it is given.
        torch._dynamo.config.recompile_limit = 64
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
        for block in blocks(model):
            block.compile(dynamic=False)
    return model


def score(corpus: Corpus, setting: Pretraining, seed: int) -> Scores:
    model = llama(WIDTH, setting.mlp_ratio * WIDTH, LAYERS, seed)
    fit(model, corpus.batches(BATCH, seed), setting)
    return corpus.losses(model)


def study(train: Path, held_out: Path, settings: Mapping[str, Pretraining] = RECIPES) -> Study:
    corpus = load(train, held_out)
    title = f"Loss of a {LAYERS}-layer Llama after {len(corpus.train) // BATCH} steps"
    return Study(title, settings, functools.partial(score, corpus))
