"""A mixture of experts trained from scratch, on bytes, and small enough for a CPU."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.recipes.choices import TINY, as_bytes
from benchmarks.recipes.pretraining import Scale
from benchmarks.recipes.runs import DEVICE, Scores, Setting, Study, fit
from benchmarks.recipes.text import Corpus

EXPERTS, ACTIVE = 8, 2
LEARNING_RATE = 2e-3


@dataclass(frozen=True)
class Mixture(Setting):
    expert_ratio: int = 2


SETTINGS = {
    "dense": Mixture(LEARNING_RATE),
    "dense, half of each expert": Mixture(LEARNING_RATE, expert_ratio=1),
    "sparse": Mixture(LEARNING_RATE, {"recipe": "sparse"}),
    # Only the reference backend estimates the experts' wgrad.
    "speedup": Mixture(
        LEARNING_RATE, {"recipe": "speedup", "layers": "mlp", "backend": "reference"}
    ),
}


def score(corpus: Corpus, scale: Scale, setting: Mixture, seed: int) -> Scores:
    config = transformers.MixtralConfig(
        vocab_size=scale.vocabulary,
        hidden_size=scale.width,
        intermediate_size=setting.expert_ratio * scale.width,
        num_hidden_layers=scale.layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=ACTIVE,
        router_aux_loss_coef=0.01,
        output_router_logits=True,
        use_cache=False,
    )
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    fit(model, corpus.batches(scale.batch, seed, scale.steps), setting)
    model.config.output_router_logits = False  # which keeps the balancing loss out of the score
    return corpus.losses(model)


def study(train: Path, held_out: Path) -> Study:
    title = f"Loss for each byte with {EXPERTS} experts at width {TINY.width}, {TINY.steps} steps"
    return Study(title, SETTINGS, functools.partial(score, as_bytes(train, held_out), TINY))
