"""Times fine-tuning through the HuggingFace Trainer, with the callback and with its peers."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.finetuning.comparison import Comparison
from benchmarks.finetuning.contenders import BASELINE, CONTENDERS
from benchmarks.finetuning.jobs import JOBS, SHAPES, Job
from benchmarks.finetuning.turns import DEVICE


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; all by default")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="and dense")
    add("--profile", nargs="+", choices=CONTENDERS, default=[], help="list these ones' kernels")
    add("--wall-only", action="store_true", help="leave out GPU-busy time and launches")
    add("--warm", action="store_true", help="only fill the compilers' caches, with one layer")
    add("--rounds", type=_positive, default=2, help="each contender's turns")
    add("--steps", type=_positive, default=5, help="the timed steps of a turn")
    add("--shape", help=f"of {', '.join(SHAPES)}, or the path of a config.json")
    add("--rank", type=_positive, help="of the LoRA jobs")
    for size in ("layers", "vocabulary", "rows", "length"):
        add(f"--{size}", type=_positive, help="in place of the job's own")
    add("--out", type=Path, default=Path("runs/benchmark"), help="the folder of finetuning.jsonl")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.jobs if name not in JOBS]:
        parser.error(f"there is no job {unknown[0]!r}. Choose from {', '.join(JOBS)}.")
    if (shape := arguments.shape) and shape not in SHAPES and not Path(shape).is_file():
        parser.error(f"--shape {shape!r} is no file, and not one of {', '.join(SHAPES)}.")
    if arguments.wall_only and arguments.profile:
        parser.error("--wall-only leaves out the profile that --profile asks for. Drop one.")
    if DEVICE == "cpu" and not arguments.shape:
        parser.error("no GPU was found. To try it on the CPU, give --shape a tiny config.json.")
    return arguments


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _resized(job: Job, arguments: argparse.Namespace) -> Job:
    model = job.model._replace(
        shape=arguments.shape or job.model.shape,
        rank=job.model.rank and (arguments.rank or job.model.rank),
        layers=1 if arguments.warm else arguments.layers,
        vocabulary=arguments.vocabulary,
    )
    rows, length = arguments.rows or job.rows, arguments.length or job.length
    return job._replace(model=model, rows=rows, length=length)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    logging.disable(logging.WARNING)  # the Trainer's start-up messages
    names = list(dict.fromkeys([BASELINE, *arguments.contenders, *arguments.profile]))
    if arguments.warm:
        names = [name for name in names if CONTENDERS[name].is_compiled or CONTENDERS[name].peer]
    arguments.out.mkdir(parents=True, exist_ok=True)
    file = None if arguments.warm else arguments.out / "finetuning.jsonl"
    jobs = [_resized(JOBS[name], arguments) for name in arguments.jobs or JOBS]
    comparisons = [Comparison(job, names, file) for job in jobs]

    # A job's contenders share the limit, and keep their compiled code from turn to turn.
    with torch._dynamo.config.patch(recompile_limit=64):
        for comparison in comparisons:
            torch.compiler.reset()  # or one job's shapes would make the next one's dynamic
            comparison.time(1 if arguments.warm else arguments.rounds, arguments.steps)
        # Last, as a process that has used the profiler stays slower at launching kernels.
        for comparison in () if arguments.warm or arguments.wall_only else comparisons[::-1]:
            comparison.profile(arguments.profile)
            torch.compiler.reset()
    if failed := {name for comparison in comparisons for name in comparison.failed}:
        raise SystemExit(f"These contenders failed: {', '.join(sorted(failed))}.")


if __name__ == "__main__":
    main()
