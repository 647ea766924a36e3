"""Prints every speed table, and writes them as JSON with a chart."""

import argparse
import importlib.util
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import cpu_time, experts, inference, kernels, liger, steps, trainers
from benchmarks.models import MODELS, Workload
from benchmarks.table import Table

SECTIONS: dict[str, Callable[[dict[str, Workload]], Iterator[Table]]] = {
    "kernels": lambda models: kernels.run(),
    "inference": lambda models: inference.run(),
    "cpu": lambda models: cpu_time.run(),
    "steps": steps.run,
    "liger": liger.run,
    "trainers": trainers.run,
    "experts": lambda models: experts.run(),
    "profile": steps.profile,
}
OPTIONAL = {"torchao": "torchao", "liger_kernel": "liger-kernel", "diffusers": "diffusers"}


def draw(tables: list[Table], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    tables = [table for table in tables if table.speedups]
    figure = Figure(figsize=(11, 2.6 * len(tables)), layout="constrained")
    figure.suptitle(f"Speed-up on one {device}")
    for (axes,), table in zip(figure.subplots(len(tables), squeeze=False), tables, strict=True):
        width = 0.8 / len(table.speedups)
        for index, column in enumerate(table.speedups):
            places = [row - 0.4 + (index + 0.5) * width for row in range(len(table.rows))]
            heights = [row[column] for row in table.rows.values()]
            bars = axes.bar(places, heights, width, label=column.removesuffix(" x"))
            axes.bar_label(bars, fmt="%.2f", fontsize=6)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.margins(y=0.12)
        labels = [name.replace(", ", "\n", 1) for name in table.rows]
        axes.set_xticks(range(len(labels)), labels, fontsize=7)
        axes.set_title(table.title, fontsize=10)
        axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="a folder")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmarks need a Hopper GPU with 80 GB, and no GPU was found.\n")
    logging.disable(logging.WARNING)  # the trainers' start-up messages
    arguments.out.mkdir(parents=True, exist_ok=True)

    device = torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}\n")
    for module, package in OPTIONAL.items():
        if not importlib.util.find_spec(module):
            print(f"Left out: what needs `pip install {package}`.\n")
    tables = []
    for section in filter(arguments.only.__contains__, SECTIONS):
        for table in SECTIONS[section]({name: MODELS[name] for name in arguments.models}):
            print(table.format(), flush=True)
            tables.append(table)
            results = {"device": device, "torch": torch.__version__}
            results["tables"] = {table.title: table.rows for table in tables}  # type: ignore[assignment]
            (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
    if any(table.speedups for table in tables):
        draw(tables, device, arguments.out / "speedups.png")


if __name__ == "__main__":
    main()
