"""A whole model, packed beside dense: `generate` at batch 1, continuous batching and prefill.

With a static cache on a GPU, transformers compiles the decoding step into a CUDA graph.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.clock import now
from benchmarks.inference import DenseFp8
from benchmarks.table import Table
from benchmarks.trainers import BusyWatch
from lightning_sp24 import convert, pack_for_inference, restore

PROMPT, NEW_TOKENS, PREFILL, REQUESTS = 32, 256, 4096, 64
_WARM_UPS, _ROUNDS = 2, 4
_CACHE: Any = {"num_blocks": 4 * REQUESTS, "max_batch_tokens": REQUESTS * PROMPT}


def run(config: Any, device: torch.device, new_tokens: int = NEW_TOKENS) -> Table:
    """The weights are random. Dense keeps all of its own, as zeros would draw less power."""
    torch.manual_seed(0)
    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=device)
    models = _contenders(config, prompt)
    rows: dict[str, dict[str, float]] = {name: {} for name in models}

    def compare(job: str, tokens: int, work: Callable[[Any], object], *left_out: str) -> None:
        timed = {name: model for name, model in models.items() if name not in left_out}
        rounds = [
            {name: _seconds(work, model) for name, model in timed.items()}
            for _ in range(_WARM_UPS + _ROUNDS)
        ]
        best = {name: min(times[name] for times in rounds[_WARM_UPS:]) for name in timed}
        for name, seconds in best.items():
            rows[name] |= {f"{job} tokens a second": tokens / seconds}
            rows[name] |= {f"{job} x": best["dense"] / seconds}

    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def generate(model: Any) -> None:
        model.generate(prompt, cache_implementation="static", use_cache=True, **lengths)

    for name, model in models.items():
        rows[name]["% of dense bytes"] = 100 * _bytes(model) / _bytes(models["dense"])
    with torch._dynamo.config.patch(recompile_limit=32):
        compare("generate", new_tokens, generate)
        if device.type == "cuda":
            requests = torch.randint(config.vocab_size, (REQUESTS, PROMPT)).tolist()
            serve = functools.partial(_serve, requests, new_tokens)
            compare("batching", REQUESTS * new_tokens, serve, "dense FP8")  # which is not compiled
            text = torch.randint(config.vocab_size, (1, PREFILL), device=device)
            compare("prefill", PREFILL, functools.partial(_prefill, text))
            for name, model in models.items():  # last, as the profiler slows later launches
                (watch := BusyWatch(new_tokens)).start()
                _seconds(generate, model)
                watch.stop()
                rows[name]["generate GPU-busy ms a token"] = 1e3 * watch.seconds
    sizes = f"width {config.hidden_size}, {config.num_hidden_layers} layers"
    return Table(f"Serving at {sizes}, {PROMPT} + {new_tokens} tokens, over dense bf16", rows)


def _contenders(config: Any, prompt: torch.Tensor) -> dict[str, Any]:
    with prompt.device:
        dense: Any = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    models = {"dense": dense}
    convert(pruned := copy.deepcopy(dense), "all", pattern="rowwise")
    restore(pruned)
    # Random layers pass on each other's rounding, and unrelated logits would be off by 141%.
    for name, fp8, most_error in (("packed", False, 0.05), ("packed FP8", True, 0.7)):
        pack_for_inference(model := copy.deepcopy(pruned), fp8=fp8)
        with torch.no_grad():
            found, expected = (network(prompt).logits.float() for network in (model, pruned))
        if (error := (found - expected).norm() / expected.norm()) > most_error:
            raise RuntimeError(f"The {name} model's logits are off by {error:.0%}.")
        models[name] = model
    if prompt.is_cuda:
        models["dense FP8"] = model = copy.deepcopy(dense)
        for name, layer in list(model.model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.model.set_submodule(name, DenseFp8(layer))
    return models


def _serve(requests: list[list[int]], new_tokens: int, model: Any) -> None:
    results = model.generate_batch(
        requests,
        transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(use_cuda_graph=True, **_CACHE),
        progress_bar=False,
        persistent_manager=True,  # so that the timed rounds replay the graphs of the first
    )
    if sum(len(result.generated_tokens) for result in results.values()) < REQUESTS * new_tokens:
        raise RuntimeError("Continuous batching has not answered every request.")


@torch.no_grad()
def _prefill(text: torch.Tensor, model: Any) -> None:
    """With each block compiled, which fuses dense FP8's casts and takes only one compilation."""
    for block in model.model.layers:
        block.forward = functools.partial(_compiled(type(block).forward), block)
    model(text, use_cache=False, logits_to_keep=1)
    for block in model.model.layers:
        del block.forward


@functools.cache
def _compiled(forward: Callable[..., object]) -> Callable[..., object]:
    return torch.compile(forward, dynamic=False)


def _seconds(work: Callable[[Any], object], model: Any) -> float:
    start = now(model.device)
    work(model)
    return now(model.device) - start


def _bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
