"""Whole-model `generate` at batch 1, packed beside dense.

With a static cache on a GPU, transformers compiles the decoding step into a CUDA graph.
"""

import copy
from typing import Any

import torch
import transformers

from benchmarks.clock import now
from benchmarks.table import Table
from benchmarks.trainers import BusyWatch
from lightning_sp24 import convert, pack_for_inference, restore

PROMPT, NEW_TOKENS = 32, 256
_WARM_UPS, _ROUNDS = 2, 4


def run(config: Any, device: torch.device, new_tokens: int = NEW_TOKENS) -> Table:
    """The weights are random. Dense keeps all of its own, as zeros would draw less power."""
    torch.manual_seed(0)
    with device:
        dense: Any = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    convert(packed := copy.deepcopy(dense), "all", pattern="rowwise")
    restore(packed)
    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=device)
    with torch.no_grad():
        expected = packed(prompt).logits.float()
        pack_for_inference(packed)
        if (error := (packed(prompt).logits - expected).norm() / expected.norm()) > 0.05:
            raise RuntimeError(f"The packed model's logits are off by {error:.0%}.")

    def seconds(model: Any) -> float:
        start = now(device)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        model.generate(prompt, cache_implementation="static", use_cache=True, **lengths)
        return now(device) - start

    rounds = [(seconds(dense), seconds(packed)) for _ in range(_WARM_UPS + _ROUNDS)]
    slow, fast = map(min, zip(*rounds[_WARM_UPS:], strict=True))
    sizes = f"width {config.hidden_size}, {config.num_hidden_layers} layers"
    rows = {
        "dense": {"tokens a second": new_tokens / slow},
        "packed": {"tokens a second": new_tokens / fast, "over dense x": slow / fast},
    }
    if device.type == "cuda":  # last, as the profiler slows later launches
        for row, model in zip(rows.values(), (dense, packed), strict=True):
            (watch := BusyWatch(new_tokens)).start()
            seconds(model)
            watch.stop()
            row["GPU-busy ms a token"] = 1e3 * watch.seconds
    return Table(f"generate at {sizes}, batch 1, {PROMPT} + {new_tokens} tokens", rows)
