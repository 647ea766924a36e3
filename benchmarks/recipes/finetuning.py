"""A pretrained language model, fine-tuned on a text with its MLP blocks pruned."""

import functools
from pathlib import Path

import torch
import transformers

from benchmarks.recipes import pruning
from benchmarks.recipes.runs import Scores, Setting, Study, fit
from benchmarks.recipes.text import Corpus, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, LENGTH = 300, 16, 256
LAYERS = "mlp"
LEARNING_RATES = {
    MODEL: {"dense": 2.5e-5, "fixed magnitude": 4e-4, "prune": 1e-4},
    "EleutherAI/pythia-14m": {"dense": 2.5e-5, "fixed magnitude": 4e-4, "prune": 5e-5},
}
"""Each setting's best on validation data. Any other model takes those of the first."""


def load(train: Path, held_out: Path, model: str = MODEL) -> Corpus:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def tokenize(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    return Corpus.encode(read_lines(train), read_lines(held_out), tokenize, LENGTH)


def score(model_name: str, corpus: Corpus, setting: Setting, seed: int) -> Scores:
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, use_cache=False
    )
    fit(model, corpus.batches(BATCH, seed, STEPS), setting)
    return corpus.losses(model)


def study(train: Path, held_out: Path, model: str = MODEL) -> Study:
    rates = LEARNING_RATES.get(model, LEARNING_RATES[MODEL])
    rates = rates | dict.fromkeys(("speedup", "speedup, FP8"), rates["dense"])
    rates["distilled"] = rates["prune"]
    settings = {name: pruning.setting(name, rate, LAYERS) for name, rate in rates.items()}
    title = f"Loss of {model} after {STEPS} steps"
    return Study(title, settings, functools.partial(score, model, load(train, held_out, model)))
