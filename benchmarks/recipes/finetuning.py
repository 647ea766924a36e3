"""A pretrained language model, fine-tuned on a text: whole, with its MLPs pruned, or with LoRA."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.models import Batch
from benchmarks.recipes import pruning
from benchmarks.recipes.runs import DEVICE, Scores, Setting, Study, fit
from benchmarks.recipes.text import Corpus, read_lines
from lightning_sp24 import prune

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, LENGTH = 300, 16, 256
LAYERS = "mlp"
DENSE_SHARE, CALIBRATION_BATCH = 1 / 6, 64  # of the run in stages
LEARNING_RATES = {
    MODEL: {"dense": 2.5e-5, "fixed magnitude": 4e-4, "prune": 1e-4, "in stages": 3.5e-4},
    "EleutherAI/pythia-14m": {"dense": 2.5e-5, "fixed magnitude": 4e-4, "prune": 5e-5},
}
"""Each setting's best on validation data; "in stages" lies between the two best of a longer dense
stage. Any other model takes those of the first."""
UNMASKED = "dense", "speedup", "speedup, FP8"
LORA_ALPHA, LORA_RATE_FACTOR = 32, 10
"""With this alpha, LoRA takes about ten times the dense rate at any rank. It was not tuned here."""


def load(train: Path, held_out: Path, model: str = MODEL) -> Corpus:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def tokenize(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    return Corpus.encode(read_lines(train), read_lines(held_out), tokenize, LENGTH)


def score(
    model_name: str,
    corpus: Corpus,
    setting: Setting | tuple[Setting, Setting],
    seed: int,
    lora_rank: int | None = None,
) -> Scores:
    torch.manual_seed(seed)
    model, batches = _pretrained(model_name, lora_rank), corpus.batches(BATCH, seed, STEPS)
    if isinstance(setting, Setting):
        fit(model, batches, setting)
    else:
        _fit_in_stages(model, batches, *setting)
    return corpus.losses(model)


def _pretrained(name: str, lora_rank: int | None) -> nn.Module:
    """In fp32, or in bf16 beneath fp32 adapters on all linear layers but the head."""
    dtype = torch.bfloat16 if lora_rank else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False)
    if not lora_rank:
        return model
    import peft  # which only this study needs

    config = peft.LoraConfig(r=lora_rank, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def _fit_in_stages(
    model: nn.Module, batches: Sequence[Batch], dense: Setting, kept: Setting
) -> None:
    """Dense steps, then `prune` on the run's first batches, then "keep" with a teacher."""
    middle = round(DENSE_SHARE * len(batches))
    fit(model, batches[:middle], dense)
    options = {"recipe": "keep", "layers": LAYERS, "distill": copy.deepcopy(model)}
    rows = torch.cat([batch["input_ids"] for batch in batches])
    prune(model, rows.split(CALIBRATION_BATCH), layers=LAYERS, device=DEVICE)
    fit(model, batches[middle:], dataclasses.replace(kept, options=options))


def _setting(name: str, rate: float) -> Setting:
    """On a GPU, "speedup" takes its kernels even in layers that are too small to gain by them."""
    setting = pruning.setting(name, rate, LAYERS)
    if DEVICE == "cuda" and setting.options and name in UNMASKED:
        return dataclasses.replace(setting, options={**setting.options, "backend": "native"})
    return setting


def study(train: Path, held_out: Path, model: str = MODEL, lora_rank: int | None = None) -> Study:
    rates = LEARNING_RATES.get(model, LEARNING_RATES[MODEL])
    title = f"Loss of {model} after {STEPS} steps"
    settings: dict[str, Any]
    if lora_rank:
        title += f" of LoRA at rank {lora_rank}"
        settings = {name: _setting(name, LORA_RATE_FACTOR * rates["dense"]) for name in UNMASKED}
    else:
        rates = rates | dict.fromkeys(UNMASKED, rates["dense"]) | {"distilled": rates["prune"]}
        after_pruning = rates.pop("in stages", rates["prune"])
        settings = {name: _setting(name, rate) for name, rate in rates.items()}
        # So short a dense stage takes a higher rate than a whole run.
        settings["in stages"] = Setting(2 * rates["dense"]), Setting(after_pruning)
    corpus = load(train, held_out, model)
    return Study(title, settings, functools.partial(score, model, corpus, lora_rank=lora_rank))
