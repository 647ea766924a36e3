"""Prune a pretrained transformers model to 2:4, with no training.

It calibrates on --data, or else on text that a causal language model samples itself. The model
stays in CPU memory, and the GPU gets one block at a time. The folder appears whole, or not at all.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lightning_sp24 import atomic, data_files
from lightning_sp24.cli import _pretrained
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.pruning.oneshot.prune import prune, select_layers, usable_device
from lightning_sp24.serving import packed_file, packed_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "default: %(default)s"
    add("model", metavar="MODEL", help="a name on the hub, or a model folder")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    add("--data", type=Path, metavar="FILE", help="text, CSV or JSON Lines, compressed or not")
    add("--column", help="the text's CSV column or JSON key (default: text)")
    add("--layers", nargs="+", default=["auto"], help="auto (the MLPs; default), all, or globs")
    add("--exclude", nargs="+", default=[], metavar="GLOB", help="layers to leave dense")
    add("--pattern", choices=("rowwise", "transposable"), default="rowwise", help=default)
    add("--tokens", type=int, help="how many to calibrate and score on (default: by the model)")
    add("--sequence-length", type=int, help=f"default: up to {budget.SAMPLE_LENGTH}")
    add("--device", help="where the work is done (default: the GPU, if there is one)")
    add("--packed", action="store_true", help="write the weights compact, for serving")
    add("--fp8", action="store_true", help="as --packed, with the 2:4 weights in FP8")


def run(args: argparse.Namespace) -> int:
    _check_sizes(args.tokens, args.sequence_length)
    out = _check_folder(args.out)
    device = usable_device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("This command needs transformers: pip install transformers.")
    texts = None if args.data is None else data_files.read_texts(args.data, args.column)
    model, tokenizer = _pretrained.load(args.model, in_16_bits=args.packed or args.fp8)
    options = {"layers": args.layers, "exclude": args.exclude, "pattern": args.pattern}
    choice = select_layers(model, **options)

    tokens = args.tokens or choice.default_tokens(device)
    if texts is None:
        rows = sampling.sample_text(model, tokens, args.sequence_length, device)
    elif tokenizer is None:
        raise ValueError(f"{args.model} has no tokenizer to read --data with. Save one there.")
    else:
        length = sampling.sequence_length(model, tokens, args.sequence_length)
        rows = _pretrained.encode(texts, tokenizer, tokens, length)
    report = prune(model, sampling.as_batches(rows), device=device, **options)
    print(f"\n{report}\n")
    _save(model, tokenizer, out, args.packed, args.fp8)
    print(f"The model is in {args.out}.")
    return 0


def _check_sizes(tokens: int | None, length: int | None) -> None:
    fewest, most = _pretrained.FEWEST_TOKENS, budget.MOST_TOKENS
    if tokens is not None and not fewest <= tokens <= most:
        raise ValueError(f"--tokens must be between {fewest} and {most}, not {tokens}.")
    if length is not None and length < 4:
        raise ValueError(f"--sequence-length must be 4 or more, not {length}.")


def _check_folder(folder: Path) -> Path:
    """Find out now, and not after the work, whether the output folder can be written."""
    out = folder.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{folder} exists, and is not an empty folder. Name another --out.")
    if out == Path.cwd() or out.is_mount():
        raise FileExistsError(f"{folder} is in use, and cannot be replaced. Name a folder in it.")
    try:
        tempfile.TemporaryDirectory(dir=next(filter(Path.exists, out.parents))).cleanup()
    except OSError as error:
        raise OSError(
            f"{folder} cannot be written: {error.strerror}. Name another --out."
        ) from None
    return out


def _save(model: Any, tokenizer: Any, out: Path, is_packed: bool, fp8: bool) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(out) as folder:
        folder.mkdir()
        if is_packed or fp8:
            packed_folder.write(model, folder, packed_file.contents(model, fp8=fp8))
        else:
            try:
                model.save_pretrained(folder)
            except SafetensorError as error:
                raise OSError(f"{out} could not be written: {error}") from error
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
