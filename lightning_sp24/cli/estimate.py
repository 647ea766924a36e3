"""Time a model's own layers, norms and head on this GPU, and show what each setting would save.

The weights are not downloaded: only the model's configuration is read.
"""

import argparse
import importlib.util
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import nn

from lightning_sp24 import backends, tables
from lightning_sp24.backends import devices
from lightning_sp24.cli import _sample
from lightning_sp24.cli._sample import Call, Kind, Part
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.timing import device_times
from lightning_sp24.training.driver import Driver
from lightning_sp24.training.run import Run
from lightning_sp24.weights.stack import Stack


class Setting(NamedTuple):
    options: Mapping[str, Any]
    """The callback's options. Without any, there is no callback."""
    token_efficiency: float | None = None
    """In pre-training, from `benchmarks.equal_loss`."""


class Cost(NamedTuple):
    """The milliseconds that forward and backward take together."""

    gpu: float
    cpu: float


class Stretch(NamedTuple):
    """What the parts of each kind cost in one phase, and that phase's fraction of a run."""

    costs: Mapping[Kind, Cost]
    share: float


_SETTINGS = (
    Setting({}, 1.0),
    Setting({"recipe": "dense", "fp8": "all"}, 0.99),
    Setting({"recipe": "speedup", "fp8": "all"}, 0.94),
    Setting({"recipe": "speedup"}),
    Setting({"recipe": "sparse", "fp8": "all"}, 0.85),
    Setting({"recipe": "sparse"}),
)
_KINDS: tuple[Kind, ...] = get_args(Kind)
_RUN_STEPS = 3000
_CPU_TIME_OVER_LAYERS = 2.5
"""An eager step's CPU time over its dense linear layers'. With no trainer: BERT 1.7, Llama 2.4."""
_CPU_CALLS, _ROUNDS = 5, 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a transformers model: a hub name or a local folder")
    add("--tokens", type=int, required=True, help="tokens in one micro-batch on one GPU")
    add("--step-ms", type=float, help="a dense micro-batch's time, to estimate the whole speed-up")
    add("--lora-rank", type=int, help="train LoRA adapters of this rank on a frozen bf16 base")


def run(args: argparse.Namespace) -> int:
    if args.tokens < 1:
        raise ValueError("--tokens must be positive: it is batch size times sequence length.")
    if args.lora_rank is not None and args.lora_rank < 1:
        raise ValueError("--lora-rank must be positive. Leave it out to train all the weights.")
    if args.lora_rank and importlib.util.find_spec("peft") is None:
        raise ValueError("--lora-rank needs PEFT: pip install peft.")
    skeleton = _skeleton(args.model)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := backends.device_obstacle(device):
        raise ValueError(f"There is no speed-up to measure here: {obstacle}.")
    parts = _sample.find_parts(skeleton, _why_experts_are_left_out(skeleton, device))
    settings = settings_for(devices.architecture(device), bool(args.lora_rank))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = _sample.materialise(skeleton, device, args.lora_rank)
            runs = [list(_measure(model, parts, options, args.tokens)) for options, _ in settings]
    except torch.OutOfMemoryError:
        raise ValueError(
            "One block and the head do not fit on this GPU with so many --tokens."
        ) from None
    print(f"On the {torch.cuda.get_device_name()}, with {args.tokens} tokens:\n")
    print(describe(settings, runs, args.step_ms))
    return 0


def settings_for(gpu: devices.Architecture, has_adapters: bool) -> list[Setting]:
    """The settings that this GPU runs, dense first. Adapters need a base that keeps its weights."""

    def runs(options: Mapping[str, Any]) -> bool:
        prunes = options.get("recipe") == "sparse"
        has_gemms = "fp8" not in options or (gpu.sparse_fp8 if prunes else gpu.dense_fp8)
        return has_gemms and not (prunes and has_adapters)

    settings = [setting for setting in _SETTINGS if runs(setting.options)]
    return [Setting(options) for options, _ in settings] if has_adapters else settings


def describe(
    settings: Sequence[Setting], runs: Sequence[Sequence[Stretch]], step_ms: float | None
) -> str:
    """The table of the settings' `runs`, of which the first is dense."""
    dense = _mean(runs[0])
    if step_ms is not None and not step_ms > dense.gpu:
        raise ValueError(f"--step-ms is less than the {dense.gpu:.1f} ms of the timed parts alone.")
    dense_cpu = max(_CPU_TIME_OVER_LAYERS * _mean(runs[0], ["layers"]).cpu, dense.cpu)

    def whole_step(stretch: Stretch, dense_step: float) -> float:
        """A step with this phase's parts in place of the dense ones, on its slower processor."""
        gpu, cpu = _mean([stretch._replace(share=1)])
        return max(dense_step - dense.gpu + gpu, min(dense_cpu, dense_step) - dense.cpu + cpu)

    rows = [["setting", *_KINDS, "GPU ms", "CPU ms", "speed", "step", "at equal loss"]]
    for (options, token_efficiency), stretches in zip(settings, runs, strict=True):
        mean, whole, at_equal_loss = _mean(stretches), "-", "-"
        if step_ms is not None:
            steps = (stretch.share * whole_step(stretch, step_ms) for stretch in stretches)
            whole = f"{(speed := step_ms / sum(steps)):.2f}x"
            at_equal_loss = f"{token_efficiency * speed:.2f}x" if token_efficiency else "-"
        name = ", ".join(f'{key}="{value}"' for key, value in options.items()) or "dense"
        times = [f"{ms:.1f}" for ms in (*(_mean(stretches, [kind]).gpu for kind in _KINDS), *mean)]
        rows.append([name, *times, f"{max(dense) / max(mean):.2f}x", whole, at_equal_loss])
    return (
        f"{tables.as_text(rows)}\n\n"
        "These are means over a run, forward and backward under bf16 autocast.\n"
        "GPU ms adds up the layers with any adapters, the norms, and the head with its loss.\n"
        f"An eager step of about {dense_cpu:.0f} ms or less is CPU-bound.\n"
        "The last two columns need --step-ms. The last counts a small decoder's token efficiency, "
        "which your model may not share."
    )


def _mean(stretches: Iterable[Stretch], kinds: Sequence[Kind] = _KINDS) -> Cost:
    return _weighted_sum((costs[kind], share) for costs, share in stretches for kind in kinds)


def _weighted_sum(terms: Iterable[tuple[Cost, float]]) -> Cost:
    scaled = ((weight * cost.gpu, weight * cost.cpu) for cost, weight in terms)
    return Cost(*map(sum, zip((0.0, 0.0), *scaled, strict=True)))


def _why_experts_are_left_out(model: nn.Module, device: torch.device) -> str:
    for stack in (layer for _, layer in named_layers(model) if isinstance(layer, Stack)):
        sides = stack.out_features, stack.in_features
        if obstacle := backends.grouped_obstacle("auto", device, sides):
            return obstacle
    return "" if _sample.active_experts(model) else "the configuration has no num_experts_per_tok"


def _skeleton(name: str) -> Any:
    """The model on the meta device, with its head if it is a causal language model."""
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("This command needs transformers: pip install transformers.")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read a model's configuration from {name!r}: {error}") from None
    # BERT and BART have causal forms too, which are not how they are trained.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    loader: Any = transformers.AutoModel
    if not (is_masked or getattr(config, "is_encoder_decoder", False)):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loader = transformers.AutoModelForCausalLM
        elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            loader = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return loader.from_config(config)


def _measure(
    model: nn.Module, parts: Sequence[Part], options: Mapping[str, Any], tokens: int
) -> Iterator[Stretch]:
    """Times the parts inside a batch of each phase of a real run, with all that it installs."""

    def costs() -> dict[Kind, Cost]:
        calls = ((part, _sample.forward_and_backward(model, part, tokens)) for part in parts)
        timed = {part: _time(part, call) for part, call in calls}
        return {
            kind: _weighted_sum((timed[part], part.copies) for part in parts if part.kind == kind)
            for kind in _KINDS
        }

    if not options:
        yield Stretch(costs(), 1)
        return
    training, start = Run(Driver(**options)._options, model, _RUN_STEPS), 0
    try:
        for _, share in training.timeline.shares(_RUN_STEPS):
            # A phase's first step also measures its operands, and so is not typical.
            training.begin_batch(start + 1, ends_step=False, measured=False)
            yield Stretch(costs(), share)
            training.end_batch(ends_step=False)
            start += round(share * _RUN_STEPS)
    finally:
        training.finish(prune=False)


def _time(part: Part, call: Call) -> Cost:
    if part.kind == "head":  # whose logits are too large to hold a second time, in a CUDA graph
        return Cost(*map(statistics.median, zip(*_eager_times(call, 1), strict=True)))
    # The CPU time of one more call, as a model starts its backward pass only once.
    rounds = (_eager_times(call, count) for count in (_CPU_CALLS, 1))
    many, one = (statistics.median(cost.cpu for cost in costs) for costs in rounds)
    torch.cuda.empty_cache()  # which cannot be done while a graph is captured
    gpu = 1e3 * device_times({part: call}, seconds=0.1)[part]
    return Cost(gpu, max(many - one, 0) / (_CPU_CALLS - 1))


def _eager_times(call: Call, count: int) -> Iterator[Cost]:
    """For each round, how long `count` calls take to finish, and to launch."""
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()  # so that no launch has to wait
        start = time.perf_counter()
        call(count)
        launched = time.perf_counter()
        torch.cuda.synchronize()
        yield Cost(1e3 * (time.perf_counter() - start), 1e3 * (launched - start))
