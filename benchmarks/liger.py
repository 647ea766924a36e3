"""Eager steps of the Llamas with Liger's kernels, alone and with ours."""

import importlib.util
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import steps
from benchmarks.models import MODELS, Workload
from benchmarks.table import Table

_SETTINGS = {"Liger": "dense", "Liger + default": "default", "Liger + fastest": "fastest"}


def run(models: dict[str, Workload]) -> Iterator[Table]:
    names = [name for name in models if name.startswith("Llama")]
    if names and importlib.util.find_spec("liger_kernel"):
        torch.cuda.empty_cache()
        # Liger patches transformers for the whole process, which breaks later compiles.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            table = process.submit(_measure, names).result()
        yield table


def _measure(names: list[str]) -> Table:
    def seconds(name: str, setting: str) -> float:
        return steps.measure(steps.training_step(MODELS[name], setting, compiled=False))[0]

    dense = {name: seconds(name, "dense") for name in names}
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    table = Table("Eager step with Liger, over dense bf16 without it")
    for name, base in dense.items():
        speedups = {
            f"{label} x": base / seconds(name, setting) for label, setting in _SETTINGS.items()
        }
        table.rows[name] = {"dense ms": base * 1e3, **speedups}
    return table
