"""Say which tensors of a checkpoint or model folder are 2:4.

  transposable      at most two of every four entries are non-zero, along inputs and outputs
  row-wise          the same along the inputs only, which serves the forward pass
  column-wise only  along the outputs only, which does not

Tensors are read one at a time, and no code in the file is run.
"""

import argparse
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24 import tables
from lightning_sp24.cli._weights import StoredTensor, list_tensors

_SPARSE = ("transposable", "row-wise")
_ENTRIES_AT_ONCE = 1 << 24


class Finding(NamedTuple):
    name: str
    shape: str
    pattern: str
    entries: int
    zeros: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, help="a model folder, or a safetensors, Lightning or torch file"
    )
    parser.add_argument(
        "--all", action="store_true", help="a row for every tensor, instead of grouping the blocks"
    )


def run(args: argparse.Namespace) -> int:
    tensors = list_tensors(args.path)
    findings = sorted(_examine(tensors), key=lambda finding: _natural_order(finding.name))
    sparse = [finding for finding in findings if finding.pattern in _SPARSE]
    entries = sum(math.prod(tensor.shape) for tensor in tensors.values())
    fraction = sum(finding.entries for finding in sparse) / max(entries, 1)
    print(
        f"{args.path}: {len(sparse)} of {len(findings)} matrices are 2:4, "
        f"holding {fraction:.1%} of the stored values"
    )
    if findings:
        header = ("tensor", "count", "shape", "pattern", "zeros")
        print(tables.as_text([header, *_rows(findings, grouped=not args.all)]))
    return 0


def _examine(tensors: Mapping[str, StoredTensor]) -> Iterator[Finding]:
    transposed = dict.fromkeys(_conv1d_weights(tensors), " (Conv1D)")
    transposed |= dict.fromkeys(_transposed_stacks(tensors), " (transposed)")
    for name, (shape, load) in tensors.items():
        if len(shape) not in (2, 3) or 0 in shape:  # three axes: a stack of experts
            continue
        tensor = load()
        label = " x ".join(map(str, shape)) + transposed.get(name, "")
        # Other integers are indices, or several quantised weights packed into each entry.
        if not tensor.is_meta and (tensor.is_floating_point() or tensor.dtype == torch.int8):
            values = tensor.to_dense()
            pattern, zeros = _classify(values.mT if name in transposed else values)
        else:
            pattern, zeros = f"not examined: {'no data' if tensor.is_meta else tensor.dtype}", 0
        yield Finding(name, label, pattern, tensor.numel(), zeros)


def _classify(weight: Tensor) -> tuple[str, int]:
    """The pattern of a [..., out, in] weight, and its number of zeros."""
    outputs, inputs = weight.shape[-2:]
    rows_fit, columns_fit, nonzeros = True, True, 0
    for strip in weight.split(4 * max(1, _ENTRIES_AT_ONCE * outputs // weight.numel() // 4), -2):
        kept = strip != 0
        nonzeros += int(kept.count_nonzero())
        rows_fit = rows_fit and _groups_fit(kept)
        columns_fit = columns_fit and _groups_fit(kept.mT)

    # Along an axis of one or two entries anything fits, so that says nothing.
    if nonzeros == 0:
        pattern = "all zeros"
    elif rows_fit and inputs > 2:
        pattern = "transposable" if columns_fit else "row-wise"
    else:
        pattern = "column-wise only" if columns_fit and outputs > 2 else "dense"
    return pattern, weight.numel() - nonzeros


def _groups_fit(kept: Tensor) -> bool:
    groups = F.pad(kept, (0, -kept.shape[-1] % 4)).unflatten(-1, (-1, 4))
    return bool(groups.sum(-1, dtype=torch.uint8).max() <= 2)


def _conv1d_weights(tensors: Mapping[str, StoredTensor]) -> set[str]:
    """The weights stored as [in, out], as transformers' Conv1D does.

    Their bias has the length of the second axis. A square weight fits either way, so it follows
    the other layers of its name: GPT-2's `attn.c_proj` follows `mlp.c_proj`.
    """
    by_layer_name = defaultdict(list)
    for name, (shape, _) in tensors.items():
        *path, last = name.split(".")
        bias = tensors.get(".".join((*path, "bias")))
        if last == "weight" and len(shape) == 2 and bias and bias.shape == shape[1:]:
            by_layer_name[tuple(path[-1:])].append(name)
    return {
        name
        for names in by_layer_name.values()
        if any(len(set(tensors[name].shape)) == 2 for name in names)
        for name in names
    }


def _transposed_stacks(tensors: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Gated experts that are stored as [experts, in, out], as GPT-OSS's and Llama 4's are."""
    for name, (shape, _) in tensors.items():
        last = name.removesuffix("gate_up_proj") + "down_proj"
        if len(shape) == 3 and last in tensors:
            count, inputs, outputs = shape
            if tuple(tensors[last].shape) == (count, outputs / 2, inputs):
                yield from (name, last)


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def _rows(findings: list[Finding], grouped: bool) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for finding in findings:
        name = tables.without_indices(finding.name) if grouped else finding.name
        groups[name, finding.shape, finding.pattern].append(finding)
    for (name, shape, pattern), group in groups.items():
        fraction = sum(member.zeros for member in group) / sum(member.entries for member in group)
        zeros = "-" if pattern.startswith("not examined") else f"{fraction:.1%}"
        yield name if len(group) > 1 else group[0].name, str(len(group)), shape, pattern, zeros
