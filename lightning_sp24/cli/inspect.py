"""Say which tensors of a checkpoint or model folder are 2:4.

  transposable      at most two of every four entries are non-zero, along inputs and outputs
  row-wise          the same along the inputs only, which serves the forward pass
  column-wise only  along the outputs only, which does not

Tensors are read one at a time, and no code in the file is run.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import masks, tables
from lightning_sp24.cli._weights import read_tensors

_ENTRIES_AT_ONCE = 1 << 24
_SPARSE_PATTERNS = ("transposable", "row-wise")


class Finding(NamedTuple):
    name: str
    shape: str
    pattern: str
    entries: int
    zeros: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, help="a model folder, or a safetensors, Lightning or torch file")
    add("--all", action="store_true", help="a row for every tensor, instead of grouping the blocks")


def run(args: argparse.Namespace) -> int:
    shapes, examined = {}, {}
    for name, tensor in read_tensors(args.path):
        shapes[name] = tensor.shape
        if tensor.dim() in (2, 3) and tensor.numel():  # three axes: a stack of experts
            examined[name] = _examine(tensor)
    transposed = dict.fromkeys(_conv1d_weights(shapes), " (Conv1D)")
    transposed |= dict.fromkeys(_transposed_stacks(shapes), " (transposed)")
    findings = []
    for name in sorted(examined, key=_natural_order):
        patterns, zeros = examined[name]
        label = " x ".join(map(str, shapes[name])) + transposed.get(name, "")
        pattern = patterns[name in transposed]
        findings.append(Finding(name, label, pattern, shapes[name].numel(), zeros))

    sparse = [finding.entries for finding in findings if finding.pattern in _SPARSE_PATTERNS]
    fraction = sum(sparse) / max(sum(shape.numel() for shape in shapes.values()), 1)
    print(
        f"{args.path}: {len(sparse)} of {len(findings)} matrices are 2:4, "
        f"holding {fraction:.1%} of the stored values"
    )
    rows: list[Sequence[str]] = [("tensor", "count", "shape", "pattern", "zeros")]
    for together in ([finding] for finding in findings) if args.all else [findings]:
        rows += tables.grouped(together, lambda finding: finding[:3], _zeros)
    print(tables.as_text(rows))
    return 0


def _examine(tensor: Tensor) -> tuple[list[str], int | None]:
    """A tensor's pattern if it is stored as [..., out, in] and as [..., in, out], and its zeros."""
    # Other integers are indices, or several quantised weights packed into each entry.
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.dtype == torch.int8):
        return 2 * [f"not examined: {'no data' if tensor.is_meta else tensor.dtype}"], None
    height, width = tensor.shape[-2:]
    rows_fit, columns_fit, zeros = True, True, tensor.numel()
    strip_height = 4 * max(1, _ENTRIES_AT_ONCE * height // tensor.numel() // 4)
    for kept in (strip != 0 for strip in tensor.to_dense().split(strip_height, -2)):
        zeros -= int(kept.count_nonzero())
        rows_fit = rows_fit and masks.is_24(kept.flatten(0, -2))
        columns_fit = columns_fit and masks.is_24(kept.mT.flatten(0, -2))
    if zeros == tensor.numel():
        return 2 * ["all zeros"], zeros
    as_stored = _pattern(rows_fit, columns_fit, height, width)
    return [as_stored, _pattern(columns_fit, rows_fit, width, height)], zeros


def _pattern(inputs_fit: bool, outputs_fit: bool, outputs: int, inputs: int) -> str:
    # Along an axis of one or two entries anything fits, so that says nothing.
    if inputs_fit and inputs > 2:
        return "transposable" if outputs_fit else "row-wise"
    return "column-wise only" if outputs_fit and outputs > 2 else "dense"


def _conv1d_weights(shapes: Mapping[str, torch.Size]) -> Iterator[str]:
    """The weights stored as [in, out], as transformers' Conv1D does.

    Their bias has the length of the second axis. A square weight fits either way, so it follows
    the other layers of its name: GPT-2's `attn.c_proj` follows `mlp.c_proj`.
    """
    by_layer_name = defaultdict(list)
    for name, shape in shapes.items():
        *path, last = name.split(".")
        bias = shapes.get(".".join((*path, "bias")))
        if last == "weight" and len(shape) == 2 and bias == shape[1:]:
            by_layer_name[tuple(path[-1:])].append(name)
    for names in by_layer_name.values():
        if any(len(set(shapes[name])) == 2 for name in names):
            yield from names


def _transposed_stacks(shapes: Mapping[str, torch.Size]) -> Iterator[str]:
    """Gated experts that are stored as [experts, in, out], as GPT-OSS's and Llama 4's are."""
    for name, shape in shapes.items():
        last = name.removesuffix("gate_up_proj") + "down_proj"
        if len(shape) == 3 and shapes.get(last) == (shape[0], shape[2] / 2, shape[1]):
            yield from (name, last)


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _zeros(group: list[Finding]) -> list[str]:
    zeros = sum(finding.zeros or 0 for finding in group)
    entries = sum(finding.entries for finding in group)
    return ["-" if group[0].zeros is None else f"{zeros / entries:.1%}"]
