"""Trains each setting of one study from several seeds, and prints and writes the scores."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.recipes import choices, classification, finetuning, mixture, pretraining
from benchmarks.recipes.runs import Study, compare, summarise

STUDIES: dict[str, Callable[..., Study]] = {
    "pretraining": pretraining.study,
    "fast-settings": functools.partial(pretraining.study, settings=pretraining.FAST_SETTINGS),
    "short-run": choices.short_run,
    "long-run": choices.long_run,
    "mixture": mixture.study,
}
PRETRAINED_STUDIES: dict[str, Callable[..., Study]] = {
    "classification": classification.study,
    "finetuning": finetuning.study,
}
STUDIES |= PRETRAINED_STUDIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("train", type=Path, help="the data to train and to validate on")
    parser.add_argument("held_out", type=Path, help="the data to report on")
    parser.add_argument("--model", help="a name or folder, for a study that fine-tunes one")
    parser.add_argument("--lora-rank", type=int, help="for finetuning: train adapters alone")
    parser.add_argument("--settings", nargs="+", help="names of the study's; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=4, help="runs that share the GPU")
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"), help="a folder")
    arguments = parser.parse_args()
    for path in (arguments.train, arguments.held_out):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if min(arguments.seeds, arguments.workers) < 1:
        parser.error("--seeds and --workers must be 1 or more")
    if arguments.model and arguments.study not in PRETRAINED_STUDIES:
        parser.error(f"{arguments.study} trains from scratch, so it takes no --model")
    if arguments.lora_rank is not None and arguments.lora_rank < 1:
        parser.error("--lora-rank must be 1 or more")
    if arguments.lora_rank and arguments.study != "finetuning":
        parser.error(f"only finetuning takes --lora-rank, not {arguments.study}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    given = {name: value for name in ("model", "lora_rank") if (value := vars(arguments)[name])}
    study = STUDIES[arguments.study](arguments.train, arguments.held_out, **given)
    names = arguments.settings or list(study.settings)
    if unknown := [name for name in names if name not in study.settings]:
        parser.error(f"{arguments.study} has the settings {list(study.settings)}, not {unknown}")
    study = study._replace(settings={name: study.settings[name] for name in names})
    scores = compare(study, arguments.seeds, arguments.workers)
    suffix = f"-lora-{arguments.lora_rank}" if arguments.lora_rank else ""
    (arguments.out / f"{arguments.study}{suffix}.json").write_text(json.dumps(scores, indent=1))
    print(summarise(study.title, scores).format(digits=3))


if __name__ == "__main__":
    main()
