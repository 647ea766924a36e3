"""Prints each setting's speed at equal loss: its token efficiency times its run's step speed."""

import argparse
import json
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import torch

from benchmarks.equal_loss import efficiency, race, sources
from benchmarks.equal_loss.settings import (
    DENSE,
    LEARNING_RATES,
    SETTINGS,
    YARDSTICK,
    with_callback,
)
from benchmarks.equal_loss.speed import StepTimes
from benchmarks.models import MODELS
from benchmarks.recipes.pretraining import Pretraining
from benchmarks.recipes.runs import Scores, summarise
from benchmarks.table import Table
from lightning_sp24 import Sparse24Callback


def setting(text: str) -> tuple[str, Pretraining]:
    if text in SETTINGS:
        return text, SETTINGS[text]
    try:
        Sparse24Callback(**(options := json.loads(text)))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither one of {list(SETTINGS)} nor the callback's options as a JSON "
            f"object: {error}"
        ) from None
    return text, with_callback(options)


def tabulate(scores: Mapping[str, list[Scores]], speeds: Mapping[str, float]) -> Table:
    def with_speed(run: Scores, speed: float) -> Scores:
        return run | {"step speed": speed, "at equal loss": speed * run["token efficiency"]}

    rows = {
        name: [with_speed(score, speeds[name]) for score in runs] for name, runs in scores.items()
    }
    table = summarise("Over dense bf16", rows)
    for row in table.rows.values():
        row.pop("step speed ±", None)
    return table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.equal_loss", description=__doc__)
    add = parser.add_argument
    add("settings", nargs="*", type=setting, help=f"of {list(SETTINGS)}, or options as JSON")
    add("--race", action="store_true", help="race them in real seconds instead")
    add("--seeds", type=int, default=3)
    add("--width", type=int, default=YARDSTICK.width, help="of the Llama that is trained")
    add("--rates", nargs="+", type=float, help="learning rates, of which dense's best is used")
    add("--model", choices=MODELS, default="Llama-8B-wide", help="whose step is timed")
    add("--sources", nargs="+", type=Path, default=[Path(sysconfig.get_path("purelib"))])
    add("--workers", type=int, default=4, help="runs that share the GPU")
    add("--out", type=Path, default=Path("runs/equal-loss"), help="keeps the corpus and the runs")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.workers) < 1:
        parser.error("--seeds and --workers must be 1 or more")
    if arguments.width < 64 or arguments.width % 64:
        parser.error("--width must be a multiple of 64")
    if missing := [str(folder) for folder in arguments.sources if not folder.is_dir()]:
        parser.error(f"--sources takes folders, not {', '.join(missing)}")
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a Hopper GPU with 80 GB, and no GPU was found.\n")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    settings, out = dict(arguments.settings) or SETTINGS, arguments.out
    out.mkdir(parents=True, exist_ok=True)
    try:
        corpus = sources.prepare(arguments.sources, YARDSTICK, out)
    except ValueError as error:
        raise SystemExit(f"{error} Add folders of code with --sources.") from None
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    if "torchao float8" not in SETTINGS:
        print("Left out: what needs `pip install torchao`.\n")

    if arguments.race:
        curves = race.race(sources.load(corpus), race.SCALE, settings)
        (out / "race.json").write_text(json.dumps(curves))
        title = f"A Llama of width {race.SCALE.width} with {race.SCALE.layers} layers"
        race.draw(title, curves, out / "race.png")
        print(race.tabulate(curves).format(digits=3))
        return

    scale, steps = YARDSTICK._replace(width=arguments.width), YARDSTICK.steps or 0
    runs = efficiency.Runs(corpus, corpus.with_suffix(".json"), arguments.workers)
    rates = arguments.rates or [rate * YARDSTICK.width / scale.width for rate in LEARNING_RATES]
    rate = efficiency.best_rate(runs, scale, rates)
    scores = efficiency.measure(runs, scale, settings, rate, arguments.seeds)
    times = StepTimes(MODELS[arguments.model])
    dense = times.mean(DENSE, steps)
    table = tabulate(
        scores, {name: dense / times.mean(setting, steps) for name, setting in settings.items()}
    )
    print(f"Learning rate {rate:g}. Steps of {arguments.model}:")
    for name, seconds in times.seconds.items():
        print(f"{1e3 * seconds:7.1f} ms  {name}")
    print()
    print(table.format(digits=3))


if __name__ == "__main__":
    main()
