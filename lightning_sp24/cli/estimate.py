"""Measure a model's own layer shapes on this GPU, and show what each setting would save.

The weights are not downloaded: only the model's configuration is read.
"""

import argparse
import importlib
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_sp24 import Sparse24Warning, backends, convert, tables
from lightning_sp24.backends.native import is_hopper
from lightning_sp24.conversion.selection import Selection
from lightning_sp24.timing import device_times
from lightning_sp24.weights.store import features

Shape = tuple[int, int, bool]  # inputs, outputs, has a bias

_SETTINGS: dict[str, dict[str, Any]] = {
    "": {},
    ', weight_grad="mvue"': {"weight_grad": "mvue"},
    ", fp8=True": {"fp8": True},
    ', weight_grad="mvue", fp8=True': {"weight_grad": "mvue", "fp8": True},
}
_DENSE = "dense"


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
    shapes = layer_shapes(_skeleton(args.model))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if obstacle := backends.device_obstacle(device):
        raise SystemExit(f"There is no speed-up to measure here: {obstacle}.")

    settings = {name: o for name, o in _SETTINGS.items() if is_hopper(device) or "fp8" not in o}
    every_shape = shapes["all"] | shapes["auto"]
    times = {shape: _measure(shape, args.tokens, settings) for shape in every_shape}
    dense = sum(times[shape][_DENSE] * count for shape, count in every_shape.items())
    if args.step_ms is not None and args.step_ms <= dense:
        raise SystemExit(f"--step-ms is less than the {dense:.1f} ms of the linear layers alone.")

    rows = [("setting", "ms saved", "linear layers", "whole step" if args.step_ms else "")]
    for layers, counts in shapes.items():
        for name in settings:
            saved = sum((times[s][_DENSE] - times[s][name]) * count for s, count in counts.items())
            whole = f"{args.step_ms / (args.step_ms - saved):.2f}x" if args.step_ms else ""
            rows.append(
                (
                    f'layers="{layers}"{name}',
                    f"{saved:.1f}",
                    f"{dense / (dense - saved):.2f}x",
                    whole,
                )
            )
    print(
        f"On the {torch.cuda.get_device_name()}, {args.tokens} tokens take {dense:.1f} ms "
        "forward and backward in the dense linear layers, heads apart.\n"
    )
    print(tables.as_text(rows))
    print(
        "\nThis is GPU time under bf16 autocast, packing included. A step that is CPU-bound "
        "gains nothing, and torch.compile makes FP8 cheaper than shown."
    )
    return 0


def layer_shapes(model: nn.Module) -> dict[str, Counter[Shape]]:
    """How many layers of each shape "auto" and "all" would convert."""
    return {
        layers: Counter(
            (*features(decision.module), decision.module.bias is not None)
            for decision in Selection(layers, None).decide(model)
            if decision.target
        )
        for layers in ("auto", "all")
    }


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


def _measure(shape: Shape, tokens: int, settings: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Milliseconds for one layer, forward and backward."""
    x, upstream = (torch.randn(tokens, n, device="cuda", dtype=torch.bfloat16) for n in shape[:2])

    def step(options: dict[str, Any] | None) -> Callable[[], object]:
        layer, leaf = nn.Linear(*shape, device="cuda"), x.detach().requires_grad_()
        if options is not None:
            convert(layer, **options)

        def forward_and_backward() -> object:
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                y = layer(leaf)
            return torch.autograd.grad(y, (leaf, *layer.parameters()), upstream)

        return forward_and_backward

    with warnings.catch_warnings(action="ignore", category=Sparse24Warning):
        contenders = {_DENSE: step(None)} | {name: step(o) for name, o in settings.items()}
        return {name: 1e3 * t for name, t in device_times(contenders, seconds=0.1).items()}
