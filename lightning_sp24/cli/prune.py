"""Prune a pretrained transformers model to 2:4 and, with --recover-tokens, distil it back.

It calibrates on --data, or else on text that a causal language model samples itself. The model
stays in CPU memory, and the GPU gets one block at a time. The folder appears whole, or not at all.

Recovery saves its progress beside --out, and the same command goes on from there. Under
`torchrun -m lightning_sp24 prune`, FSDP2 shards it.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from lightning_sp24 import atomic, data_files
from lightning_sp24.cli import _pretrained
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.pruning.oneshot.prune import select_layers, usable_device
from lightning_sp24.pruning.report import describe_scores
from lightning_sp24.recovery.prune import Plan, prune_as_planned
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
    add("--recover-tokens", type=int, default=0, metavar="N", help="distil on so many tokens")
    add("--sampled-tokens", type=int, metavar="N", help="sample so many for that, beside --data")
    add("--device", help="where the work is done (default: the GPU, if there is one)")
    add("--packed", action="store_true", help="write the weights compact, for serving")
    add("--fp8", action="store_true", help="as --packed, with the 2:4 weights in FP8")


def run(args: argparse.Namespace) -> int:
    fewest, most = _pretrained.FEWEST_TOKENS, budget.MOST_TOKENS
    if args.tokens is not None and not fewest <= args.tokens <= most:
        raise ValueError(f"--tokens must be between {fewest} and {most}, not {args.tokens}.")
    if args.sequence_length is not None and args.sequence_length < 4:
        raise ValueError(f"--sequence-length must be 4 or more, not {args.sequence_length}.")
    out = _check_folder(args.out)
    progress = out.with_name(f"{out.name}.recovery") if args.recover_tokens else None
    plan = Plan(args.recover_tokens, args.sampled_tokens, progress, None, args.sequence_length)
    with _launched(args.device, plan.checked()) as device:
        _prune_and_save(args, out, plan, device)
    return 0


@contextlib.contextmanager
def _launched(name: str | None, plan: Plan) -> Iterator[torch.device]:
    """Joins torchrun's other processes, if any. Only the first of them speaks."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield usable_device(name)
        return
    if not plan.tokens or name not in ("cpu", "cuda"):
        raise ValueError(
            "Several processes need --recover-tokens, and a --device without a number."
        )
    if name == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if name == "cuda" else "gloo")
    with contextlib.ExitStack() as quiet:
        if dist.get_rank():
            quiet.enter_context(contextlib.redirect_stdout(None))
            quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield usable_device(name)
    dist.destroy_process_group()


def _prune_and_save(args: argparse.Namespace, out: Path, plan: Plan, device: torch.device) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("This command needs transformers: pip install transformers.")
    texts = None if args.data is None else data_files.read_texts(args.data, args.column)
    model, tokenizer = _pretrained.load(args.model, in_16_bits=args.packed or args.fp8)
    options = {"layers": args.layers, "exclude": args.exclude, "pattern": args.pattern}
    tokens = args.tokens or select_layers(model, **options).default_tokens(device)
    batches = None
    if texts is not None:
        if tokenizer is None:
            raise ValueError(f"{args.model} has no tokenizer to read --data with. Save one there.")
        length = sampling.sequence_length(model, tokens, args.sequence_length)
        rows = _pretrained.encode(texts, tokenizer, tokens, length, most=plan.tokens)
        first, rest = rows.tensor_split([-(-tokens // rows.shape[1]) if plan.tokens else len(rows)])
        batches = sampling.as_batches(first) + sampling.as_batches(rest)
    plan = plan._replace(calibration_tokens=tokens)
    report = prune_as_planned(model, batches, options, device, plan)
    if dist.is_initialized() and dist.get_rank():
        return
    dense_bytes = sum(weight.nbytes for weight in model.parameters())
    print(f"\n{report}\n")
    _save(model, tokenizer, out, args.packed, args.fp8)
    print(f"The model is in {args.out}.")
    if plan.folder:
        shutil.rmtree(plan.folder)
    stored = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    print(describe_scores(report) + " (not yet rounded to FP8)" * args.fp8)
    print(f"size: {dense_bytes / 1e6:,.1f} MB before, {stored / 1e6:,.1f} MB after")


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
