"""A whole model, packed beside dense: `generate` at batch 1, continuous batching and prefill.

With a static cache on a GPU, transformers compiles the decoding step into a CUDA graph.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from benchmarks.clock import now
from benchmarks.inference import DenseFp8
from benchmarks.table import Table
from benchmarks.trainers import BusyWatch
from lightning_sp24 import convert, pack_for_inference, restore

PROMPT, NEW_TOKENS, PREFILL, REQUESTS = 32, 256, 4096, 64
_ROUNDS, _PROFILED_TOKENS = 3, 32
_CACHE: Any = {"num_blocks": 3 * REQUESTS, "max_batch_tokens": REQUESTS * PROMPT}


class _Job(NamedTuple):
    tokens: int
    work: Callable[[Any], object]
    left_out: str = ""

    def seconds(self, models: dict[str, Any]) -> dict[str, float]:
        return {
            name: _seconds(self.work, it) for name, it in models.items() if name != self.left_out
        }


def run(config: Any, device: torch.device, new_tokens: int = NEW_TOKENS) -> Table:
    """The weights are random. Dense keeps all of its own, as zeros would draw less power."""
    torch.manual_seed(0)
    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=device)
    models = _contenders(config, prompt)
    jobs = {"generate": _Job(new_tokens, functools.partial(_generate, prompt, new_tokens, None))}
    if device.type == "cuda":
        text = torch.randint(config.vocab_size, (1, PREFILL), device=device)
        requests = torch.randint(config.vocab_size, (REQUESTS, PROMPT)).tolist()
        serve = functools.partial(_serve, requests, new_tokens)
        jobs["prefill"] = _Job(PREFILL, functools.partial(_prefill, text))
        jobs["batching"] = _Job(REQUESTS * new_tokens, serve, "dense FP8")  # as it is not compiled
    with torch._dynamo.config.patch(recompile_limit=32):
        for job in jobs.values():
            job.seconds(models)  # which compiles it, and captures its graphs
        rows = _compare(jobs, models)
        if device.type == "cuda":  # last, as the profiler slows later launches
            for name, model in models.items():
                rows[name]["generate GPU-busy ms a token"] = 1e3 * _busy(prompt, new_tokens, model)
    sizes = f"width {config.hidden_size}, {config.num_hidden_layers} layers"
    return Table(f"Serving at {sizes}, {PROMPT} + {new_tokens} tokens, over dense bf16", rows)


def _compare(jobs: dict[str, _Job], models: dict[str, Any]) -> dict[str, dict[str, float]]:
    dense_bytes = _bytes(models["dense"])
    rows = {
        name: {"% of dense bytes": 100 * _bytes(it) / dense_bytes} for name, it in models.items()
    }
    for title, job in jobs.items():
        rounds = [job.seconds(models) for _ in range(_ROUNDS)]
        best = {name: min(times[name] for times in rounds) for name in rounds[0]}
        for name, seconds in best.items():
            rows[name][f"{title} tokens a second"] = job.tokens / seconds
            rows[name][f"{title} x"] = best["dense"] / seconds
    return rows


def _contenders(config: Any, prompt: torch.Tensor) -> dict[str, Any]:
    with prompt.device:
        dense: Any = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    models = {"dense": dense}
    convert(pruned := copy.deepcopy(dense), "all", pattern="rowwise")
    restore(pruned)
    # 32 random layers make 5% of bf16's rounding, and 50% of FP8's. Other logits differ by 141%.
    for name, fp8, most_error in (("packed", False, 0.15), ("packed FP8", True, 0.7)):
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


def _generate(prompt: torch.Tensor, new_tokens: int, stop_at: int | None, model: Any) -> None:
    """Stopping early keeps the cache's size, and so the compiled graph."""

    def has_enough(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return ids.new_full((1,), ids.shape[1] - PROMPT == stop_at, dtype=torch.bool)

    limits = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    criteria = [] if stop_at is None else [has_enough]
    model.generate(
        prompt, cache_implementation="static", use_cache=True, stopping_criteria=criteria, **limits
    )


def _busy(prompt: torch.Tensor, new_tokens: int, model: Any) -> float:
    """The GPU's seconds for each of the first tokens. A profile of all would take minutes."""
    (watch := BusyWatch(_PROFILED_TOKENS)).start()
    _seconds(functools.partial(_generate, prompt, new_tokens, _PROFILED_TOKENS), model)
    watch.stop()
    return watch.seconds


def _serve(requests: list[list[int]], new_tokens: int, model: Any) -> None:
    """transformers finds FlashAttention 2 and 3 by itself. Without any, attention is slow."""
    if transformers.utils.is_flash_attn_4_available():
        model.set_attn_implementation("flash_attention_4")
    results = model.generate_batch(
        requests,
        transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(use_cuda_graph=True, **_CACHE),
        progress_bar=False,
        persistent_manager=True,  # so that the timed rounds replay the graphs of the first
    )
    model.set_attn_implementation("sdpa")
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
