"""What is compared, and the models that it is compared on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks import steps
from benchmarks.recipes.pretraining import SQUARED_RELU, SWIGLU, Pretraining, Scale

# 6.3M weights in its blocks, and 98M tokens.
YARDSTICK = Scale(256, 6, vocabulary=4096, batch=64, steps=3000)
LEARNING_RATES = (2e-3, 3e-3, 4.5e-3)
"""At the yardstick's width. Dense takes its best on validation data, and the others follow it."""

ARCHITECTURES = {"swiglu": SWIGLU, "relu2": SQUARED_RELU}
TIMED_MODELS = {"swiglu": "Llama-8B-wide", "relu2": "Arcee-8B-wide"}

DENSE = Pretraining(LEARNING_RATES[0], betas=(0.9, 0.95), weight_decay=0.1, architecture=SWIGLU)


def with_callback(options: Mapping[str, Any]) -> Pretraining:
    return replace(DENSE, options=options)


BASELINES = {"dense": DENSE, "dense FP8": with_callback({"recipe": "dense", "fp8": "all"})}
SETTINGS: dict[str, Pretraining] = {
    **BASELINES,
    "speedup, FP8": with_callback({"recipe": "speedup", "fp8": "all"}),
    "sparse, FP8": with_callback({"recipe": "sparse", "fp8": "all"}),
    "speedup": with_callback({"recipe": "speedup"}),
    "sparse": with_callback({"recipe": "sparse"}),
}
if "torchao float8" in steps.SETTINGS:
    SETTINGS["torchao float8"] = replace(DENSE, baseline="torchao float8")
