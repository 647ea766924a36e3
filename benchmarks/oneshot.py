"""From a pretrained model to a served 2:4 one: perplexity beside the published methods and after
recovery training, the cost of pruning at 7B's width, and the speed of the packed model.

Perplexity is by the usual protocol: the test text, joined, in disjoint windows of the model's
context length. Every linear layer of the blocks is pruned row-wise, from the same calibration text.
"""

import argparse
import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks import baselines, generation
from benchmarks.clock import now
from benchmarks.models import MODELS
from benchmarks.table import Table
from lightning_sp24 import data_files, prune
from lightning_sp24.cli import _pretrained
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import sampling
from lightning_sp24.pruning.oneshot.prune import usable_device

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
BLOCKS_OF_7B = 32
HELD_OUT = 8


def windows_of(path: Path, tokenizer: Any, length: int) -> Tensor:
    ids = torch.tensor(tokenizer.encode(data_files.read_file(path), verbose=False))
    if len(ids) < length:
        raise SystemExit(f"{path} has fewer than {length} tokens.")
    return ids.unfold(0, length, length)


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [float(model(ids, labels=ids).loss) for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def accuracy(options: argparse.Namespace, device: torch.device) -> Iterator[Table]:
    dense: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    dense.to(device)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    length = options.length or min(dense.config.max_position_embeddings, 2048)
    windows = windows_of(options.test, tokenizer, length)[: options.windows]
    further = [windows_of(path, tokenizer, length) for path in options.recover_on]

    def other_text(tokens: int) -> Tensor:
        if options.calibration is None:
            return sampling.sample_text(dense, tokens, length, device)
        texts = data_files.read_texts(options.calibration)
        return _pretrained.encode(texts, tokenizer, tokens, length)

    text = other_text((options.sequences + HELD_OUT) * length)
    calibration = budget.split_held_out(text.to(device).split(1))[0]
    if options.calibration is None:  # as `prune` does with the text that it samples
        text = sampling.with_rare_tokens(text)
    batches = text.to(device).split(1)

    source = options.calibration or "text that the model sampled"
    table = Table(
        f"{options.model}: perplexity on {len(windows)} x {length} tokens of {options.test}, "
        f"calibrated on {len(calibration)} x {length} tokens of {source}"
    )
    base = perplexity(dense, windows)
    table.rows["dense"] = {"perplexity": base, "over dense": 1}

    def row(score: float, seconds: float) -> dict[str, float]:
        return {"perplexity": score, "over dense": score / base, "seconds": seconds}

    for name in (*baselines.METHODS, "lightning_sp24"):
        model, began = copy.deepcopy(dense), now(device)
        if name in baselines.METHODS:
            baselines.prune_with(baselines.METHODS[name], model, calibration)
        else:
            print(prune(model, batches, layers="all"))
        seconds, score = now(device) - began, perplexity(model, windows)
        table.rows[name] = row(score, seconds)
    yield table
    if not options.recover_tokens:
        return

    texts = " and ".join(map(str, [source, *options.recover_on]))
    table, model, began = (
        Table(f"The last, distilled on {texts}"),
        copy.deepcopy(dense),
        now(device),
    )
    given = [*batches, *(row for rows in further for row in rows.split(1))]
    recovery = {"recover_tokens": options.recover_tokens, "sampled_tokens": options.sampled_tokens}
    report = prune(model, given, layers="all", **recovery)
    seconds = now(device) - began  # pruning, sampling and compiling included
    table.rows[f"{report.recovered_tokens:,} tokens"] = row(perplexity(model, windows), seconds)
    yield table


def cost(options: argparse.Namespace, device: torch.device, shape: dict[str, Any]) -> Table:
    """The weights are random, and stay in CPU memory. Two depths part the blocks from the rest."""
    length = options.length or 2048
    title = f"Width {shape['hidden_size']}, bf16, {options.sequences} x {length} tokens"
    table, seconds = Table(f"{title}, all layers"), {}
    torch.linalg.eigh(torch.eye(256, device=device))  # which loads the solvers' libraries
    for depth in (1, options.blocks):
        config = transformers.LlamaConfig(**shape, num_hidden_layers=depth)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").cpu()
        batches = torch.randint(config.vocab_size, (options.sequences + HELD_OUT, length)).split(1)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        print(report := prune(model, batches, layers="all", device=device))
        seconds[depth] = report.seconds
        row = {"seconds": report.seconds, "layers refitted": len(report.refitted)}
        if device.type == "cuda":
            row["GPU GiB"] = torch.cuda.max_memory_reserved(device) / 2**30
        table.rows[f"depth {depth}"] = row
    each = (seconds[options.blocks] - seconds[1]) / (options.blocks - 1)
    total = seconds[1] + (BLOCKS_OF_7B - 1) * each
    table.rows[f"depth {BLOCKS_OF_7B}, extrapolated"] = {"seconds": total}
    return table


def serving(device: torch.device) -> Iterator[Table]:
    config = copy.deepcopy(MODELS["Llama-8B-wide"].config)
    config.num_hidden_layers = BLOCKS_OF_7B
    yield generation.run(config, device)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oneshot", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("accuracy", "cost", "serving"))
    add("--test", type=Path, help="the text to score, such as WikiText-2's raw test split")
    add("--calibration", type=Path, help="other text (default: the model samples its own)")
    add("--model", default="openai-community/gpt2")
    add("--sequences", type=int, default=128, help="to calibrate on")
    add("--length", type=int, help="of a sequence (default: the model's context, up to 2048)")
    add("--windows", type=int, help="score only so many")
    add("--recover-tokens", type=int, default=72_000_000, help="to distil on; 0 for none")
    add("--sampled-tokens", type=int, default=6_000_000, help="how many of those to sample")
    add("--recover-on", type=Path, nargs="+", default=[], metavar="FILE", help="more such text")
    add("--blocks", type=int, default=3, choices=range(2, 33), metavar="N", help="to time")
    add("--device", default="cuda")
    options = parser.parse_args(argv)
    if options.only in (None, "accuracy") and options.test is None:
        parser.error("name the text to score with --test, or pass --only cost or --only serving")
    if min(options.recover_tokens, options.sampled_tokens) < 0:
        parser.error("--recover-tokens and --sampled-tokens must be 0 or more")
    try:
        device = usable_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    if options.only in (None, "serving") and device.type != "cuda":
        parser.error("serving is timed on a GPU only; pass --only accuracy or --only cost")
    sections = {
        "accuracy": lambda: accuracy(options, device),
        "cost": lambda: [cost(options, device, LLAMA_7B)],
        "serving": lambda: serving(device),
    }
    for name in [options.only] if options.only else sections:
        for table in sections[name]():
            print(table.format(), flush=True)


if __name__ == "__main__":
    main()
