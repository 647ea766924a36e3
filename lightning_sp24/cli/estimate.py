"""Measure a model's own layer shapes on this GPU, and show what each setting would save.

The weights are not downloaded: only the model's configuration is read.
"""

import argparse
import copy
import importlib.util
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, tables
from lightning_sp24.backends.native import is_hopper
from lightning_sp24.conversion.convert import convert, sparse_layers
from lightning_sp24.conversion.experts import named_layers, stacks_of
from lightning_sp24.conversion.selection import Decision, Selection, with_attention
from lightning_sp24.conversion.structure import find_mlp_sides
from lightning_sp24.errors import Sparse24Warning, warn
from lightning_sp24.timing import device_times
from lightning_sp24.training.driver import Driver
from lightning_sp24.training.schedule import Timeline
from lightning_sp24.weights.stack import Stack, gets_sorted_tokens, parent_of
from lightning_sp24.weights.store import features

Setting = tuple[Mapping[str, Any], float | None]
"""The callback's options, and their token efficiency from `benchmarks.equal_loss`."""
SETTINGS: Sequence[Setting] = (
    ({"recipe": "dense", "fp8": "all"}, 0.99),
    ({"recipe": "speedup", "fp8": "all"}, 0.94),
    ({"recipe": "speedup"}, None),
    ({"recipe": "sparse", "fp8": "all"}, 0.85),
    ({"recipe": "sparse"}, None),
)
_RUN_STEPS = 3000
_CPU_TIME_OVER_LINEAR = 2.5
"""An eager step's CPU time over its dense linear layers'. With no trainer: BERT 1.7, Llama 2.4."""
_CPU_CALLS, _CPU_ROUNDS = 5, 15


@dataclass(frozen=True)
class Shape:
    """The linear layers, or the modules of experts, whose parameters have these sizes."""

    sizes: tuple[torch.Size, ...]
    module: nn.Module = field(compare=False)
    """One of them, on the meta device."""


Shapes = Mapping[str, Counter[Shape]]
"""The layers that "auto" and "all" select, those "with attention", and the MLPs' "first"."""


class Work(NamedTuple):
    """What one layer does. The last four are the arguments of `LayerConfig.gemms`."""

    shape: Shape
    fp8: bool
    enabled: bool = False
    gemms: str | None = None
    gradient: str = "ste"
    opens_mlp: bool = False


class Cost(NamedTuple):
    """The milliseconds that forward and backward take together."""

    gpu: float
    cpu: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a transformers model: a hub name or a local folder")
    add("--tokens", type=int, required=True, help="tokens in one micro-batch on one GPU")
    add("--step-ms", type=float, help="a dense micro-batch's time, to estimate the whole speed-up")


def run(args: argparse.Namespace) -> int:
    if args.tokens < 1:
        raise ValueError("--tokens must be positive: it is batch size times sequence length.")
    model = _skeleton(args.model)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := backends.device_obstacle(device):
        raise ValueError(f"There is no speed-up to measure here: {obstacle}.")
    active = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0
    shapes = layer_shapes(model, _why_experts_are_left_out(model, device, active))

    settings = [setting for setting in SETTINGS if is_hopper(device) or "fp8" not in setting[0]]
    runs = [{}, *(options for options, _ in settings)]
    works = {work for options in runs for layers, _ in _phases(options, shapes) for work in layers}
    try:
        costs = _measure(works, args.tokens, active)
    except torch.OutOfMemoryError:
        raise ValueError("One layer does not fit on this GPU with so many --tokens.") from None
    print(f"On the {torch.cuda.get_device_name()}, with {args.tokens} tokens:\n")
    print(describe(settings, shapes, costs.__getitem__, args.step_ms))
    return 0


def describe(
    settings: Sequence[Setting],
    shapes: Shapes,
    cost_of: Callable[[Work], Cost],
    step_ms: float | None,
) -> str:
    def costs(options: Mapping[str, Any]) -> Iterator[tuple[Cost, float]]:
        for layers, share in _phases(options, shapes):
            yield _weighted_sum((cost_of(work), count) for work, count in layers.items()), share

    dense = _weighted_sum(costs({}))
    if step_ms is not None and not step_ms > dense.gpu:
        raise ValueError(f"--step-ms is less than the {dense.gpu:.1f} ms of the linear layers.")
    rows = [["linear layers, heads apart", "GPU ms", "CPU ms", "speed", "step", "at equal loss"]]
    for options, token_efficiency in (({}, 1.0), *settings):
        mean, whole, at_equal_loss = _weighted_sum(costs(options)), "-", "-"
        if step_ms is not None:
            steps = (share * _step_ms(cost, dense, step_ms) for cost, share in costs(options))
            whole = f"{(speed := step_ms / sum(steps)):.2f}x"
            at_equal_loss = f"{token_efficiency * speed:.2f}x" if token_efficiency else "-"
        name = ", ".join(f'{key}="{value}"' for key, value in options.items()) or "dense"
        times = f"{mean.gpu:.1f}", f"{mean.cpu:.1f}", f"{max(dense) / max(mean):.2f}x"
        rows.append([name, *times, whole, at_equal_loss])
    return (
        f"{tables.as_text(rows)}\n\n"
        "These are means over a run, forward and backward under bf16 autocast.\n"
        f"An eager step of about {_CPU_TIME_OVER_LINEAR * dense.cpu:.0f} ms or less is CPU-bound, "
        "and gains nothing.\nFused MLPs and torch.compile make FP8 cheaper than shown.\n"
        "The last two columns need --step-ms. The last counts a small decoder's token efficiency, "
        "which your model may not share."
    )


def layer_shapes(model: nn.Module, no_stacks: str = "") -> Shapes:
    """The model's layers, counted by shape. `no_stacks` is a reason to leave experts out."""

    def count(decisions: list[Decision]) -> Counter[Shape]:
        modules = {parent_of(decision.module): None for decision in decisions if decision.target}
        sizes = [tuple(weight.shape for weight in module.parameters()) for module in modules]
        return Counter(map(Shape, sizes, modules))

    auto, every = (Selection(key, None).decide(model, False, no_stacks) for key in ("auto", "all"))
    stacks = [decision for decision in auto if isinstance(decision.module, Stack)]
    if left := [decision.reason for decision in stacks if not decision.target]:
        warn(f"The estimate leaves stacked experts dense ({left[0]}), as exclude='*.experts' does.")
    firsts = {layer for layers, _ in find_mlp_sides(model) for layer in layers}
    return {
        "auto": count(auto),
        "all": count(every),
        "with attention": count(with_attention(model, auto)),
        "first": count([decision for decision in auto if decision.module in firsts]),
    }


def _phases(options: Mapping[str, Any], shapes: Shapes) -> Iterator[tuple[Counter[Work], float]]:
    """Each phase's layers, with its fraction of a run from scratch."""
    checked, fp8 = Driver(**options)._options, "fp8" in options
    every = shapes["all"] | shapes["auto"]
    if checked.is_default:
        yield Counter({Work(shape, False): count for shape, count in every.items()}), 1
        return
    recipe = checked.recipe_for(are_trained=False)
    selected = shapes["with attention" if checked.takes_attention(recipe) else "auto"]
    timeline = Timeline.resolve(checked.phases(recipe, _RUN_STEPS), _RUN_STEPS)
    for phase, share in timeline.shares(_RUN_STEPS):
        assert not isinstance(phase.gemms, Mapping)
        layers = Counter({Work(shape, fp8): count for shape, count in (every - selected).items()})
        for shape, count in selected.items():
            work = Work(shape, fp8, phase.enabled, phase.gemms, phase.gradient)
            firsts = min(count, shapes["first"][shape])
            layers += Counter({work: count - firsts, work._replace(opens_mlp=True): firsts})
        yield layers, share


def _weighted_sum(terms: Iterable[tuple[Cost, float]]) -> Cost:
    scaled = ((weight * cost.gpu, weight * cost.cpu) for cost, weight in terms)
    return Cost(*map(sum, zip(*scaled, strict=True)))


def _step_ms(layers: Cost, dense: Cost, dense_step_ms: float) -> float:
    """A step with these linear layers in place of the `dense` ones, on its slower processor."""
    dense_cpu = min(_CPU_TIME_OVER_LINEAR * dense.cpu, dense_step_ms)
    return max(dense_step_ms - dense.gpu + layers.gpu, dense_cpu - dense.cpu + layers.cpu)


def _why_experts_are_left_out(model: nn.Module, device: torch.device, active: int) -> str:
    for stack in (layer for _, layer in named_layers(model) if isinstance(layer, Stack)):
        sides = stack.out_features, stack.in_features
        if obstacle := backends.grouped_obstacle("auto", device, sides):
            return obstacle
    return "" if active else "the configuration has no num_experts_per_tok"


def _skeleton(name: str) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("This command needs transformers: pip install transformers.")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read a model's configuration from {name!r}: {error}") from None
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def _measure(works: set[Work], tokens: int, active: int) -> dict[Work, Cost]:
    costs = {}
    with warnings.catch_warnings(action="ignore", category=Sparse24Warning):
        for shape in {work.shape for work in works}:
            trial = _trial(shape.module, tokens, active, torch.device("cuda"))
            alike = [work for work in works if work.shape == shape]
            calls = {work: _forward_and_backward(work, *trial) for work in alike}
            rounds = [list(map(_cpu_seconds, calls.values())) for _ in range(_CPU_ROUNDS)]
            gpu = device_times(calls, seconds=0.1)
            for work, *cpu in zip(alike, *rounds, strict=True):
                costs[work] = Cost(1e3 * gpu[work], 1e3 * statistics.median(cpu))
    return costs


def _trial(
    module: Any, tokens: int, active: int, device: torch.device
) -> tuple[nn.Module, list[Tensor], Tensor]:
    """A dense layer, its arguments, and a gradient for its output. A token has `active` experts."""

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=device, dtype=torch.bfloat16, requires_grad=True)

    if not (stacks := stacks_of(module)):
        inputs, outputs = features(module)
        linear = nn.Linear(inputs, outputs, module.bias is not None, device=device)
        return linear, [noise(tokens, inputs)], noise(tokens, outputs).detach()
    # transformers' grouped GEMM takes bf16 weights only.
    experts = copy.deepcopy(module).bfloat16().to_empty(device=device)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.02)
    if gets_sorted_tokens(experts):
        arguments = [noise(experts.num_experts * tokens, stacks[0].in_features)]
    else:
        _, chosen = torch.rand(tokens, experts.num_experts, device=device).topk(active)
        arguments = [noise(tokens, stacks[0].in_features), chosen, noise(tokens, active)]
    return experts, arguments, torch.randn_like(arguments[0])


def _forward_and_backward(
    work: Work, dense: nn.Module, inputs: list[Tensor], upstream: Tensor
) -> Callable[..., object]:
    layer = copy.deepcopy(dense, {id(parameter): parameter for parameter in dense.parameters()})
    if work.fp8 or work.enabled:
        convert(layer, fp8="all" if work.fp8 else False)
        for index, converted in enumerate(sparse_layers(layer).values()):  # experts have two
            state = converted.sp24
            state.gemms = state.config.gemms(*work[2:5], work.opens_mlp and index == 0)
    leaves = [tensor for tensor in (*inputs, *layer.parameters()) if tensor.requires_grad]

    def call(times: int = 1) -> object:
        with torch.autocast(upstream.device.type, torch.bfloat16, cache_enabled=False):
            outputs = [layer(*inputs) for _ in range(times)]
        return torch.autograd.grad(outputs, leaves, [upstream] * times)

    return call


def _cpu_seconds(call: Callable[[int], object]) -> float:
    """The CPU time of one more layer, as a model starts its backward pass only once."""

    def launching(times: int) -> float:
        torch.cuda.synchronize()  # so that no launch has to wait
        start = time.perf_counter()
        call(times)
        return time.perf_counter() - start

    return max(launching(_CPU_CALLS) - launching(1), 0) / (_CPU_CALLS - 1)
