"""Prints each setting's speed at equal loss: its token efficiency times its run's step speed."""

import argparse
import functools
import json
import statistics
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.equal_loss import efficiency, race, sources, speed
from benchmarks.equal_loss.efficiency import Run
from benchmarks.equal_loss.record import Record
from benchmarks.equal_loss.settings import (
    ARCHITECTURES,
    BASELINES,
    DENSE,
    LEARNING_RATES,
    SETTINGS,
    TIMED_MODELS,
    YARDSTICK,
    with_callback,
)
from benchmarks.models import MODELS
from benchmarks.recipes.pretraining import Pretraining, Scale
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


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.equal_loss", description=__doc__)
    add = parser.add_argument
    add("settings", nargs="*", type=setting, help=f"of {list(SETTINGS)}, or options as JSON")
    add("--architectures", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--only", choices=("loss", "speed", "table"), help="and take the rest from the record")
    mode("--race", action="store_true", help="race them for the first one's seconds instead")
    add("--seeds", type=int, default=3)
    add("--baseline-seeds", type=int, help="of dense and dense FP8, if not --seeds")
    add("--width", type=int, help="of the decoder that is trained")
    add("--steps", type=int, help="of a run; in a race, of the first setting")
    add("--timed", choices=MODELS, help="the model whose step is timed, if not the 8B-wide one")
    add("--rates", nargs="+", type=float, help="learning rates, of which dense's best is used")
    add("--sources", nargs="+", type=Path, default=[Path(sysconfig.get_path("purelib"))])
    add("--workers", type=int, default=4, help="runs that share the GPU")
    add("--out", type=Path, default=Path("runs/equal-loss"), help="keeps the corpus")
    add("--record", type=Path, help="keeps what has been measured; by default, in --out")
    add("--label", default="", help="keeps this version of the package apart in the record")
    arguments = parser.parse_args(argv)
    counts = arguments.seeds, arguments.baseline_seeds, arguments.workers
    if any(count is not None and count < 1 for count in counts):
        parser.error("--seeds, --baseline-seeds and --workers must be 1 or more")
    if arguments.width is not None and (arguments.width < 64 or arguments.width % 64):
        parser.error("--width must be a multiple of 64")
    if arguments.steps is not None and not 20 <= arguments.steps <= (YARDSTICK.steps or 0):
        parser.error(f"--steps must be from 20 to {YARDSTICK.steps}, which the corpus holds")
    if arguments.race and len(arguments.rates or ()) > 1:
        parser.error("a race takes one learning rate")
    if missing := [str(folder) for folder in arguments.sources if not folder.is_dir()]:
        parser.error(f"--sources takes folders, not {', '.join(missing)}")
    return arguments


def tabulate(title: str, losses: Mapping[str, list[Scores]], times: Mapping[str, Scores]) -> Table:
    """A speed at equal loss is the ratio of two settings' steps, times that of their efficiency."""

    def with_speeds(name: str, scores: Scores) -> Scores:
        for baseline in filter(losses.__contains__, BASELINES):
            if ratio := times.get(name, {}).get(f"over {baseline}"):
                theirs = statistics.mean(run["token efficiency"] for run in losses[baseline])
                scores = scores | {f"over {baseline}": ratio * scores["token efficiency"] / theirs}
        return scores

    rows = {name: [with_speeds(name, run) for run in runs] for name, runs in losses.items()}
    table = summarise(title, rows)
    table.rows = {name: {"seeds": len(rows[name]), **row} for name, row in table.rows.items()}
    return table


def on_architecture(
    settings: Mapping[str, Pretraining], architecture: str, learning_rate: float
) -> dict[str, Pretraining]:
    return {
        name: replace(
            setting, architecture=ARCHITECTURES[architecture], learning_rate=learning_rate
        )
        for name, setting in settings.items()
    }


def scaled(scale: Scale, arguments: argparse.Namespace) -> Scale:
    return scale._replace(
        width=arguments.width or scale.width, steps=arguments.steps or scale.steps
    )


def run_races(arguments: argparse.Namespace, corpus: Callable[[], Path], record: Record) -> None:
    scale, (rate,) = scaled(race.SCALE, arguments), arguments.rates or [race.LEARNING_RATE]
    for architecture in arguments.architectures:
        settings = on_architecture(dict(arguments.settings) or SETTINGS, architecture, rate)
        curves = race.race(lambda: sources.load(corpus()), scale, settings, arguments.seeds, record)
        title = f"{architecture} at width {scale.width} with {scale.layers} layers"
        print(race.tabulate(title, curves).format(digits=4), flush=True)
        race.draw(title, curves, arguments.record.with_name(f"race-{architecture}.png"))


def run_yardstick(
    arguments: argparse.Namespace, corpus: Callable[[], Path], record: Record
) -> None:
    named = {"dense": DENSE} | (dict(arguments.settings) or SETTINGS)
    scale, runs = scaled(YARDSTICK, arguments), efficiency.Runs(corpus, record, arguments.workers)
    rates = arguments.rates or [rate * YARDSTICK.width / scale.width for rate in LEARNING_RATES]
    trains, steps = arguments.only in (None, "loss"), scale.steps or 0

    def plan(architecture: str, rate: float) -> dict[str, Run]:
        settings = on_architecture(BASELINES | named, architecture, rate)
        return {name: Run(scale, setting) for name, setting in settings.items()}

    dense = {name: plan(name, rates[0])["dense"] for name in arguments.architectures}
    if trains and len(rates) > 1:
        runs.train(trial for run in dense.values() for trial in efficiency.trials(run, rates))
    plans = {
        name: plan(name, efficiency.best_rate(runs, run, rates)) for name, run in dense.items()
    }
    if trains:
        seeds = dict.fromkeys(named, arguments.seeds)
        seeds |= dict.fromkeys(
            named.keys() & BASELINES, arguments.baseline_seeds or arguments.seeds
        )
        # By seed, so that a command that is cut short leaves a whole table.
        wanted = [planned["dense"].shorter() for planned in plans.values()]
        for seed in range(max(seeds.values())):
            names = [name for name in named if seed < seeds[name]]
            wanted += [row[name]._replace(seed=seed) for row in plans.values() for name in names]
        runs.train(wanted)

    for architecture, planned in plans.items():
        model = arguments.timed or TIMED_MODELS[architecture]
        keys = {
            name: record.key(setting, "step", model, steps)
            for name, setting in (BASELINES | named).items()
        }
        if arguments.only in (None, "speed"):
            contenders = {name: planned[name].setting for name in named}
            for name, scores in speed.measure(MODELS[model], contenders, steps):
                record.put(keys[name], scores)
        if times := {name: scores for name, key in keys.items() if (scores := record.get(key))}:
            print(Table(f"The mean step of {model}", times).format(digits=3))
        if losses := efficiency.measure(runs, planned):
            title = f"{architecture} at equal loss, rate {planned['dense'].setting.learning_rate:g}"
            print(tabulate(title, losses, times).format(digits=3), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if arguments.only != "table":
        print(f"{device_name()}, torch {torch.__version__}\n", flush=True)
    arguments.record = arguments.record or arguments.out / "record.json"
    arguments.record.parent.mkdir(parents=True, exist_ok=True)
    record = Record(arguments.record, arguments.label)

    @functools.cache
    def corpus() -> Path:
        try:
            record.check_corpus(
                path := sources.prepare(arguments.sources, YARDSTICK, arguments.out)
            )
        except ValueError as error:
            raise SystemExit(str(error)) from None
        return path

    (run_races if arguments.race else run_yardstick)(arguments, corpus, record)


def device_name() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a Hopper GPU with 80 GB, and no GPU was found.")
    return torch.cuda.get_device_name()


if __name__ == "__main__":
    main()
