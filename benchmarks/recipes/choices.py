"""One change at a time to the recipes for training from scratch, in a short run and a long one."""

import functools
from pathlib import Path
from typing import Any

from benchmarks.recipes import pretraining
from benchmarks.recipes.pretraining import SWIGLU, Pretraining, Scale
from benchmarks.recipes.runs import Study
from benchmarks.recipes.text import Corpus, read_lines
from lightning_sp24 import Phase

# 30 tokens for each parameter, where the 6-layer model sees half of one.
TINY = Scale(64, 2, vocabulary=256, length=64, batch=8, steps=10_000)

_TAIL = Phase(0.8, enabled=False)
_FREEZE = Phase(0.85, "dense", mask_interval=None)


def _scheduled(learning_rate: float, *schedule: Phase, **options: Any) -> Pretraining:
    return Pretraining(learning_rate, {"schedule": schedule, **options})


_short = functools.partial(_scheduled, 6e-4)
SHORT_RUN = {
    "dense": Pretraining(6e-4),
    "STE": _short(Phase(0)),
    "warm-up": _short(Phase(0.15)),
    "masked decay": _short(Phase(0, masked_decay=3e-4)),
    "interval 20": _short(Phase(0, mask_interval=20)),
    "freeze": _short(Phase(0), _FREEZE),
    "tail": _short(Phase(0), _TAIL),
    "all layers": _short(Phase(0), layers="all"),
    "8e-4, warm-up": _scheduled(8e-4, Phase(0.15)),
    "QK norm, dense": Pretraining(1.2e-3, architecture=SWIGLU),
    "QK norm, all layers": Pretraining(1.2e-3, {"layers": "all"}, architecture=SWIGLU),
}

_long = functools.partial(_scheduled, 2e-3)
_DECAYING = Phase(0.15, masked_decay=2e-4)
LONG_RUN = {
    "dense": Pretraining(2e-3),
    "STE": _long(Phase(0)),
    "warm-up": _long(Phase(0.15)),
    "warm-up, decay": _long(_DECAYING),
    "warm-up, ten times the decay": _long(Phase(0.15, masked_decay=2e-3)),
    "warm-up, decay, interval 40": _long(Phase(0.15, mask_interval=40, masked_decay=2e-4)),
    "warm-up, decay, freeze": _long(_DECAYING, _FREEZE),
    "warm-up, decay, tail": _long(_DECAYING, _TAIL),
    "warm-up, decay, all layers": _long(_DECAYING, layers="all"),
}


def short_run(train: Path, held_out: Path) -> Study:
    return pretraining.study(train, held_out, SHORT_RUN)


def as_bytes(train: Path, held_out: Path) -> Corpus:
    texts = read_lines(train), read_lines(held_out)
    corpus = Corpus.encode(*texts, lambda lines: map(str.encode, lines), TINY.length)
    return Corpus(corpus.train, corpus.validation[::4], corpus.held_out[::8])


def long_run(train: Path, held_out: Path) -> Study:
    """On bytes, and small enough for a CPU."""
    corpus = as_bytes(train, held_out)
    title = f"Loss for each byte at width {TINY.width}, after {TINY.steps} steps"
    return Study(title, LONG_RUN, functools.partial(pretraining.score, corpus, TINY))
