"""Finding attention's values, whose basis is free if only the output projection reads them.

Attention treats all features of a head alike. Names and shapes only propose such a link between two
layers: the model has to give the same output with the values scrambled.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.subclasses import ignores_bias
from lightning_sp24.pruning.isolation import seeded
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.weights.store import features

_VALUES = ("v", "v_proj", "value")
_FUSED_VALUES = ("c_attn", "qkv", "qkv_proj", "query_key_value")
_OUTPUTS = ("o", "o_proj", "out_proj", "c_proj", "dense", "proj")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_TOLERANCE = 1e-5  # a kernel may round its last few features differently


class Link(NamedTuple):
    """Features are given by their indices, [copies, heads, width]. Each head has its own basis."""

    writer: Any
    outputs: Tensor
    reader: Any
    inputs: Tensor

    @property
    def layers(self) -> set[Any]:
        return {self.writer, self.reader}


class _Move(NamedTuple):
    source: Tensor
    target: Tensor
    factors: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        moved = rows.clone()
        moved[..., self.target] = rows[..., self.source] * self.factors.to(rows)
        return moved


def find_links(runner: Runner, layers: Collection[nn.Module], batch: Batch) -> list[Link]:
    """The links among these layers that hold on the batch. Those of one kind are tried together."""
    model, kinds, found = runner.model, defaultdict(list), []
    free = _self_contained(model, layers)
    for kind, link in _propose(model):
        if link.layers <= free and link.inputs.shape[2] % 4 == 0:
            kinds[kind, features(link.writer)].append(link)
    if not kinds:
        return []
    wanted, unlinked = _run(runner, batch, free, [])
    for links in kinds.values():
        links = [link for link in links if link.layers <= unlinked]
        if links and all(map(_is_same, _run(runner, batch, free, links)[0], wanted)):
            found += links
            unlinked -= {layer for link in links for layer in link.layers}
    return found


def _self_contained(model: nn.Module, layers: Collection[Any]) -> set[nn.Module]:
    """Without the layers that have an adapter, which may be off, or a bias that is not theirs."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    adapted = set(map(structure.adapted_layer, model.modules()))
    return {
        layer
        for layer in set(layers) - adapted
        if layer.bias is None or (uses[layer.bias] == 1 and not ignores_bias(layer))
    }


def _propose(model: nn.Module) -> Iterator[tuple[object, Link]]:
    layers = {name: layer for name, layer in model.named_modules() if structure.is_linear(layer)}
    for name, writer in layers.items():
        path, _, own_name = name.rpartition(".")
        if own_name not in (*_VALUES, *_FUSED_VALUES):
            continue
        parent, as_in_bert = model.get_submodule(path), f"{path.rpartition('.')[0]}.output.dense"
        nearby = (*(f"{path}.{output}" for output in _OUTPUTS), as_in_bert)
        reader = next(filter(None, map(layers.get, nearby)), None)
        width = next(filter(None, map(vars(parent).get, _HEAD_WIDTHS)), None)
        if reader is None or not isinstance(width, int):
            continue
        written, read = features(writer)[1], features(reader)[0]
        values = written if own_name in _VALUES else (written - read) // 2
        if values <= 0 or values % width or read % values or written % values:
            continue
        outputs, heads = torch.arange(written), values // width
        inputs = torch.arange(read).view(heads, -1, width).transpose(0, 1)
        # A fused layer has the values after all queries and keys, or after those of each head.
        layouts = outputs[-values:].view(heads, width), outputs.view(heads, -1)[:, -width:]
        for index, layout in enumerate(layouts[: 1 if values == written else 2]):
            yield (type(parent), index), Link(writer, layout[None], reader, inputs)


def _run(
    runner: Runner, batch: Batch, layers: Collection[nn.Module], links: Collection[Link]
) -> tuple[list[Tensor], set[nn.Module]]:
    """The prediction and the loss with the links' features scrambled, and the layers called."""
    after, before, called = {}, {}, set()
    with seeded(0):
        for link in links:
            after[link.writer], before[link.reader] = _scrambling(link)

    def run(layer: nn.Module, forward: blocks.Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        input, *_ = (*args, *kwargs.values())
        called.add(layer)
        input = before[layer](input) if layer in before else input
        # Subnormal numbers, which fp16 often has, are the only ones that scaling rounds otherwise.
        output: Tensor = forward(F.hardshrink(input, torch.finfo(input.dtype).tiny))
        return after[layer](output) if layer in after else output

    with blocks.intercepted(layers, run):
        prediction, _, loss = runner.call(batch)
    return [part.to("cpu", copy=True) for part in (prediction, loss) if part is not None], called


def _scrambling(link: Link) -> tuple[_Move, _Move]:
    """A change of basis and its inverse, which round nothing, so that 16 bits can hide nothing.

    A new order shows a gate or a parameter for each feature. Factors show a norm or a clamp.
    """
    shape = link.inputs.shape[1:]
    order = torch.rand(shape).argsort(1)
    factors = (2 * torch.randint(2, shape) - 1) * 2.0 ** torch.randint(7, shape)
    written, read = (part.take_along_dim(order[None], 2) for part in (link.outputs, link.inputs))
    return _Move(written, written.roll(1, 2), factors), _Move(read.roll(1, 2), read, 1 / factors)


def _is_same(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape:
        return False
    error, size = (torch.linalg.vector_norm(part, math.inf) for part in (found - wanted, wanted))
    return bool(error <= _TOLERANCE * size < math.inf)
