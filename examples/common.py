"""What every example shares: options, loading a pretrained model, and printing the outcome."""

import argparse
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

WARMUP_SHARE = 0.1
PRETRAINED_RECIPES = ("prune", "sparse", "speedup", "keep")


def make_parser(
    description: str | None, recipes: Sequence[str], **defaults: Any
) -> argparse.ArgumentParser:
    """The first recipe is the default. `defaults` replaces those of the other options."""
    parser = argparse.ArgumentParser(description=description)
    add, default = parser.add_argument, "default: %(default)s"
    add("--data", required=True, type=Path, help="the training data, compressed or not")
    add("--validation", type=Path, help="held-out data (default: a part of --data)")
    add("--column", help="the text's CSV column or JSON key (default: text)")
    add("--output", type=Path, default=Path("runs/finetuned"), help=default)
    add("--steps", type=positive_int, default=1000, help=default)
    add("--batch-size", type=positive_int, default=8, help=default)
    add("--sequence-length", type=positive_int, default=512, help=default)
    add("--learning-rate", type=float, default=3e-4, help=default)
    add("--seed", type=int, default=0, help=default)
    add("--recipe", choices=recipes, default=recipes[0], help=default)
    add("--backend", choices=("auto", "native", "cusparselt", "reference"), default="auto")
    add("--dense", action="store_true", help="train without the callback, for comparison")
    parser.set_defaults(**defaults)
    return parser


def parse_options(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Also seeds the generators, before any weight is drawn."""
    options = parser.parse_args(argv)
    is_tuned = options.recipe != parser.get_default("recipe") or options.backend != "auto"
    if options.dense and is_tuned:
        parser.error("--dense leaves the callback out, so it takes no --recipe or --backend")
    if options.sequence_length < 2:
        parser.error("--sequence-length must be 2 or more")
    if not 0 < options.learning_rate < math.inf:
        parser.error("--learning-rate must be positive")
    if options.output.is_file():
        parser.error(f"--output must be a folder, and {options.output} is a file")
    transformers.set_seed(options.seed)
    return options


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Unusable data or an unusable model ends the script with a message, not a traceback."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


@plain_errors()
def load_pretrained(kind: Any, options: argparse.Namespace, **settings: Any) -> tuple[Any, Any]:
    """The model that `--model` names, loaded by the auto class `kind`, and its tokenizer."""
    name = options.model
    if not Path(name).is_dir() and name.startswith((".", "/", "~", "runs/")):
        raise FileNotFoundError(f"{name} is not a folder. Give a model folder or a hub name.")
    # The weights stay in fp32, so that small updates are not rounded away.
    model = kind.from_pretrained(name, dtype=torch.float32, **settings)
    limit = getattr(model.config, "max_position_embeddings", math.inf)
    if options.sequence_length > limit:
        raise ValueError(f"{name} takes {limit} tokens at most. Lower --sequence-length.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what it makes of missing files
        raise ValueError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
    return model, tokenizer


def has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def training_arguments(options: argparse.Namespace) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        warmup_steps=WARMUP_SHARE,
        bf16=has_bf16_gpu(),  # sparse tensor cores need 16-bit operands
        use_cpu=not torch.cuda.is_available(),
        logging_steps=max(options.steps // 10, 1),
        save_strategy="no",
        seed=options.seed,
    )


def print_outcome(
    callback: Any, scores: Mapping[str, float], folder: Path, metric: str = "loss"
) -> None:
    if callback.stats:  # it has none if it was left out
        print(f"\n{callback.report()}\n")
        for name, value in callback.stats.items():
            print(f"{name:<22}{value:.4g}")
    print(f"\nheld-out {metric}")
    for moment, score in scores.items():
        print(f"  {score:6.3f}  {moment}")
    print(f"\nThe model is in {folder}. Check it with: python -m lightning_sp24 inspect {folder}")
