"""Held-out loss of each fast setting: a 6-layer Llama, one epoch from scratch.

python -m benchmarks.accuracy TRAIN_TEXT HELD_OUT_TEXT
"""

import argparse
import lzma
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

from benchmarks.table import Table
from lightning_sp24 import convert

VOCABULARY, LENGTH, BATCH = 8192, 512, 32
SETTINGS: dict[str, dict[str, Any] | None] = {
    "dense": None,
    "default": {},
    "all": {"layers": "all"},
    "all + mvue": {"layers": "all", "weight_grad": "mvue"},
    "all + fp8": {"layers": "all", "fp8": True},
    "all + mvue + fp8": {"layers": "all", "weight_grad": "mvue", "fp8": True},
}


def tokenize(paths: list[Path]) -> list[Tensor]:
    """Rows of LENGTH tokens for each file, under a byte-level BPE learnt from the first."""
    raw = [lzma.decompress(p.read_bytes()) if p.suffix == ".xz" else p.read_bytes() for p in paths]
    texts = [data.decode("utf-8-sig").splitlines(keepends=True) for data in raw]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[0], VOCABULARY, show_progress=False)
    streams = [[i for line in tokenizer.encode_batch(lines) for i in line.ids] for lines in texts]
    return [torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH) for ids in streams]


def held_out_loss(setting: str, seed: int, train: Tensor, held_out: Tensor) -> float:
    torch.manual_seed(seed)
    sizes: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, **sizes)
    model: torch.nn.Module = transformers.LlamaForCausalLM(config)
    model.cuda()
    if (options := SETTINGS[setting]) is not None:
        convert(model, backend="native", **options)
    batches = train[torch.randperm(len(train))].cuda().split(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, len(batches) // 20, len(batches)
    )

    def loss(tokens: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    for tokens in batches:
        loss(tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return sum(loss(t).item() * len(t) for t in held_out.cuda().split(BATCH)) / len(held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs=2, help="UTF-8 text, plain or .xz")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    data = tokenize(arguments.texts)
    # One run leaves the GPU partly idle, so several share it.
    with ProcessPoolExecutor(len(SETTINGS), get_context("spawn")) as pool:
        runs = {
            setting: [pool.submit(held_out_loss, setting, s, *data) for s in range(arguments.seeds)]
            for setting in SETTINGS
        }
    table = Table(f"Held-out loss after {-(-len(data[0]) // BATCH)} steps")
    for setting, futures in runs.items():
        losses = [future.result() for future in futures]
        table.rows[setting] = {f"seed {seed}": loss for seed, loss in enumerate(losses)}
        table.rows[setting]["mean"] = statistics.mean(losses)
    print(table.format(digits=3))


if __name__ == "__main__":
    main()
