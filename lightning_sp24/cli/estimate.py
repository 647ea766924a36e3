"""Measure a model's own layer shapes on this GPU, and show what each setting would save.

The weights are not downloaded: only the model's configuration is read.
"""

import argparse
import copy
import importlib
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, tables
from lightning_sp24.backends.native import is_hopper
from lightning_sp24.cli import _forecast as forecast
from lightning_sp24.cli._forecast import Cost, Experts, Setting, Shape, Shapes, Work
from lightning_sp24.conversion.convert import convert, sparse_layers
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.later_blocks import select_later_blocks
from lightning_sp24.conversion.selection import Decision, Selection
from lightning_sp24.errors import Sparse24Warning, warn
from lightning_sp24.timing import device_times
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, gets_sorted_tokens
from lightning_sp24.weights.store import features

_CPU_CALLS, _CPU_ROUNDS = 5, 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a transformers model: a hub name or a local folder")
    parser.add_argument(
        "--tokens", type=int, required=True, help="tokens in one micro-batch on one GPU"
    )
    parser.add_argument(
        "--step-ms", type=float, help="a dense micro-batch's time, to estimate the whole speed-up"
    )


def run(args: argparse.Namespace) -> int:
    if args.tokens < 1:
        raise SystemExit("--tokens must be positive: it is batch size times sequence length.")
    model = _skeleton(args.model)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := backends.device_obstacle(device):
        raise SystemExit(f"There is no speed-up to measure here: {obstacle}.")
    shapes = layer_shapes(model, _why_experts_are_left_out(model, device))

    settings = [it for it in forecast.SETTINGS if is_hopper(device) or "fp8" not in it.options]
    every_phase = (layers for it in settings for layers, _ in forecast.phases(it.options, shapes))
    try:
        costs = _measure(set(forecast.dense_layers(shapes)).union(*every_phase), args.tokens)
    except torch.OutOfMemoryError:
        raise SystemExit("One layer does not fit on this GPU with so many --tokens.") from None
    print(f"On the {torch.cuda.get_device_name()}, with {args.tokens} tokens:\n")
    print(describe(settings, shapes, costs.__getitem__, args.step_ms))
    return 0


def describe(
    settings: Sequence[Setting],
    shapes: Shapes,
    cost_of: Callable[[Work], Cost],
    step_ms: float | None,
) -> str:
    dense = forecast.total(forecast.dense_layers(shapes), cost_of)
    if step_ms is not None and not step_ms > dense.gpu:
        raise SystemExit(
            f"--step-ms is less than the {dense.gpu:.1f} ms of the linear layers alone."
        )
    rows = [["linear layers, heads apart", "GPU ms", "CPU ms", "speed", "step", "at equal loss"]]
    rows.append(["dense", *(f"{it:.1f}" for it in dense), "", "", ""])
    for options, token_efficiency in settings:
        run = [
            (forecast.total(it, cost_of), share) for it, share in forecast.phases(options, shapes)
        ]
        mean = Cost(*(sum(share * it[side] for it, share in run) for side in (0, 1)))
        name = ", ".join(f'{key}="{value}"' for key, value in options.items())
        row = [name if options.keys() - {"fp8"} else "dense FP8", *(f"{it:.1f}" for it in mean)]
        row.append(f"{max(dense) / max(mean):.2f}x")
        if step_ms is not None:
            speed = step_ms / sum(
                share * max(forecast.step(it, dense, step_ms)) for it, share in run
            )
            row += f"{speed:.2f}x", f"{token_efficiency * speed:.2f}x" if token_efficiency else "-"
        rows.append(row)
    rows = [row[: len(rows[-1])] for row in rows]
    cpu = forecast.CPU_TIME_OVER_LINEAR * dense.cpu
    return tables.as_text(rows) + "\n" + _explanation(cpu, step_ms is not None)


def _explanation(cpu_ms: float, has_step: bool) -> str:
    last = (
        "The last column counts a small Llama's token efficiency, which your model may not share."
        if has_step
        else "Pass --step-ms for the speed of the whole step, and the speed at equal loss."
    )
    return (
        "\nThese are means over a run from scratch, forward and backward under bf16 autocast.\n"
        f"An eager step of about {cpu_ms:.0f} ms or less is CPU-bound, and gains nothing.\n"
        f"Fused MLPs and torch.compile make FP8 cheaper than shown.\n{last}"
    )


def layer_shapes(model: nn.Module, no_stacks: str = "") -> Shapes:
    """How many layers of each shape "auto", "all" and "speedup" would convert. `no_stacks` is a
    reason to leave stacked experts out.
    """

    def count(decisions: list[Decision]) -> Counter[Shape]:
        chosen = [it.module for it in decisions if it.target]
        parents = dict.fromkeys(it.parent for it in chosen if isinstance(it, Stack))
        layers = (
            (*features(it), it.bias is not None) for it in chosen if not isinstance(it, Stack)
        )
        return Counter([*layers, *(_describe_experts(it, model) for it in parents)])

    auto, every = (Selection(it, None).decide(model, no_stacks=no_stacks) for it in ("auto", "all"))
    if left := [it for it in auto if isinstance(it.module, Stack) and not it.target]:
        warn(
            f"The estimate is for a run that leaves the stacked experts dense ({left[0].reason}), "
            "as exclude='*.experts' does."
        )
    later = select_later_blocks(model, auto)
    return {"auto": count(auto), "all": count(every), "later blocks": count(later)}


def _active_experts(model: Any) -> int:
    return getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0


def _describe_experts(parent: nn.Module, model: nn.Module) -> Experts:
    shapes = tuple(tuple(it.shape) for it in parent.parameters())
    return Experts(shapes, _active_experts(model), parent)


def _why_experts_are_left_out(model: nn.Module, device: torch.device) -> str:
    for stack in (it for _, it in named_layers(model) if isinstance(it, Stack)):
        sides = stack.out_features, stack.in_features
        if obstacle := backends.grouped_obstacle("auto", device, sides):
            return obstacle
        if not _active_experts(model):
            return "the configuration has no num_experts_per_tok"
    return ""


def _skeleton(name: str) -> nn.Module:
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError:
        raise SystemExit("`estimate` needs transformers: run `pip install transformers`.") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read a model's configuration from {name!r}: {error}") from None
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def _measure(works: Iterable[Work], tokens: int) -> dict[Work, Cost]:
    by_shape, costs = defaultdict(list), {}
    for work in works:
        by_shape[work.shape].append(work)
    with warnings.catch_warnings(action="ignore", category=Sparse24Warning):
        for shape, alike in by_shape.items():
            layer, inputs, upstream = _trial(shape, tokens, torch.device("cuda"))
            calls = {it: _forward_and_backward(it, layer, inputs, upstream) for it in alike}
            rounds = [{it: _cpu_seconds(calls[it]) for it in alike} for _ in range(_CPU_ROUNDS)]
            for work, gpu in device_times(calls, seconds=0.1).items():
                costs[work] = Cost(1e3 * gpu, 1e3 * statistics.median(it[work] for it in rounds))
    return costs


def _trial(
    shape: Shape, tokens: int, device: torch.device
) -> tuple[nn.Module, list[Tensor], Tensor]:
    """A dense layer, its arguments, and a gradient for its output."""

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=torch.bfloat16)

    if not isinstance(shape, Experts):
        inputs = [noise(tokens, shape[0]).requires_grad_()]
        return nn.Linear(*shape, device=device), inputs, noise(tokens, shape[1])
    # transformers' grouped GEMM takes bf16 weights only.
    parent: Any = copy.deepcopy(shape.module).bfloat16().to_empty(device=device)
    for parameter in parent.parameters():
        nn.init.normal_(parameter, std=0.02)
    width = Stack(parent, LAST_PROJECTION).out_features
    if gets_sorted_tokens(parent):
        inputs = [noise(parent.num_experts * tokens, width).requires_grad_()]
    else:
        scores, indices = torch.rand(tokens, parent.num_experts, device=device).topk(shape.active)
        inputs = [
            noise(tokens, width).requires_grad_(),
            indices,
            scores.bfloat16().requires_grad_(),
        ]
    return parent, inputs, noise(*inputs[0].shape)


def _forward_and_backward(
    work: Work, dense: nn.Module, inputs: list[Tensor], upstream: Tensor
) -> Callable[..., object]:
    layer = copy.deepcopy(dense, {id(it): it for it in dense.parameters()})
    if work.fp8 or work.phase != forecast.DENSE:
        convert(layer, fp8="all" if work.fp8 else False)
        for converted in sparse_layers(layer).values():
            phase: Any = work.phase
            converted.sp24.gemms = converted.sp24.config.gemms(
                phase.enabled, phase.gemms, phase.gradient
            )
    leaves = [it for it in (*inputs, *layer.parameters()) if it.requires_grad]

    def call(times: int = 1) -> object:
        with torch.autocast(upstream.device.type, torch.bfloat16, cache_enabled=False):
            outputs = [layer(*inputs) for _ in range(times)]
        return torch.autograd.grad(outputs, leaves, [upstream] * times)

    return call


def _cpu_seconds(call: Callable[[int], object]) -> float:
    """Of one more layer, as a model starts its backward pass only once. No launch has to wait."""

    def launching(times: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(times)
        return time.perf_counter() - start

    return max(launching(_CPU_CALLS) - launching(1), 0) / (_CPU_CALLS - 1)
