"""What the fine-tuning scripts share: their options, and loading a model and the user's text."""

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from data_files import DataError, read_texts

Example = dict[str, Tensor]

WARMUP_SHARE = 0.1
_HELD_OUT_SHARE = 0.05
_MOST_VALIDATION_SEQUENCES = 128
_TEXTS_AT_ONCE = 4096


class Task(NamedTuple):
    model: Any
    tokenizer: Any
    train: Dataset[Example]
    validation: Dataset[Example]


def parse_options(description: str | None, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", required=True, help="a causal language model: a hub name or a local folder")
    add(
        "--data", required=True, type=Path, help="a text, CSV or JSON Lines file, compressed or not"
    )
    add("--validation", type=Path, help="held-out text (default: the last 5%% of --data)")
    add("--column", default="text", help="the CSV column or JSON key to read (default: text)")
    add("--output", type=Path, default=Path("runs/finetuned"), help="default: %(default)s")
    add("--steps", type=positive_int, default=1000, help="default: %(default)s")
    add("--batch-size", type=positive_int, default=8, help="default: %(default)s")
    add("--sequence-length", type=positive_int, default=512, help="default: %(default)s")
    add("--learning-rate", type=float, default=3e-4, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--recipe", help="the callback's recipe (default: sparse)")
    add("--backend", default="auto", help="the callback's back end: auto, native, reference")
    add("--dense", action="store_true", help="train without the callback, for comparison")
    options = parser.parse_args(argv)
    if options.dense and (options.recipe or options.backend != "auto"):
        parser.error("--dense leaves the callback out, so it takes no --recipe or --backend")
    if options.sequence_length < 2:
        parser.error("--sequence-length must be 2 or more")
    if not 0 < options.learning_rate < math.inf:
        parser.error("--learning-rate must be positive")
    return options


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def load_task(options: argparse.Namespace) -> Task:
    """Exits with a plain message if the data or the model cannot be used."""
    try:
        files = [options.data, *filter(None, [options.validation])]
        texts = [read_texts(file, options.column) for file in files]
        model, tokenizer = _load_model(options.model, options.sequence_length)
        parts = [_to_sequences(part, tokenizer, options.sequence_length) for part in texts]
        train, validation = parts if options.validation else _hold_out(parts[0])
        if not (len(train) and len(validation)):
            raise DataError(
                f"The text fills {len(train)} training and {len(validation)} validation sequences "
                f"of {options.sequence_length} tokens. Add text, or lower --sequence-length."
            )
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    validation = validation[:: math.ceil(len(validation) / _MOST_VALIDATION_SEQUENCES)]
    return Task(model, tokenizer, _as_dataset(train), _as_dataset(validation))


def print_outcome(callback: Any, losses: Mapping[str, float], folder: Path) -> None:
    if callback is not None:
        print(f"\n{callback.report()}\n")
        for name, value in callback.stats.items():
            print(f"{name:<22}{value:.4g}")
    print("\nheld-out loss")
    for moment, loss in losses.items():
        print(f"  {loss:6.3f}  {moment}")
    print(f"\nThe model is in {folder}. Check it with: python -m lightning_sp24 inspect {folder}")


def _load_model(name: str, sequence_length: int) -> tuple[Any, Any]:
    if not Path(name).is_dir() and name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is not a folder. Give a model folder or a hub name.")
    # The weights stay in fp32, so that small updates are not rounded away.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    limit = getattr(model.config, "max_position_embeddings", math.inf)
    if sequence_length > limit:
        raise ValueError(f"{name} takes {limit} tokens at most. Lower --sequence-length.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what it makes of missing files
        raise ValueError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
    return model, tokenizer


def _to_sequences(texts: list[str], tokenizer: Any, length: int) -> Tensor:
    """The texts, a line each, as one stream of tokens cut into rows. No row needs padding."""
    pieces = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        lines = [f"{text}\n" for text in texts[start : start + _TEXTS_AT_ONCE]]
        encoded = tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
        pieces.append(torch.tensor([token for line in encoded for token in line]))
    tokens = torch.cat(pieces)
    return tokens[: len(tokens) // length * length].view(-1, length)


def _hold_out(sequences: Tensor) -> tuple[Tensor, Tensor]:
    split = len(sequences) - math.ceil(len(sequences) * _HELD_OUT_SHARE)
    return sequences[:split], sequences[split:]


def _as_dataset(sequences: Any) -> Dataset[Example]:
    return StackDataset(input_ids=sequences, labels=sequences)  # the model shifts the labels
