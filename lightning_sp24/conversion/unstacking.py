"""Showing stacked experts as MLPs of ordinary linear layers, whose weights are views of the stacks.

Whatever works on linear layers then works on experts. It is far slower than a grouped GEMM, so it
is for the passes of one-shot pruning only.
"""

import functools
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.experts import find_stacks
from lightning_sp24.nn import routing
from lightning_sp24.nn.known_experts import recognise
from lightning_sp24.weights.stack import Stack, gets_sorted_tokens


class Expert(nn.Module):
    chosen: tuple[Tensor, int]
    """Which tokens the latest call was given, and how many the batch had."""

    def __init__(self, stacks: Iterable[Stack], index: int) -> None:
        super().__init__()
        for stack in stacks:
            weight, bias = stack.matrices[index], stack.bias
            layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            if bias is not None:
                layer.bias = nn.Parameter(bias.detach()[index], requires_grad=False)
            self.add_module(stack.attribute, layer)
            self.gate = functools.partial(routing.gate, stack.parent)

    def forward(self, rows: Tensor) -> Tensor:
        first, last = self.children()
        return last(self.gate(first(rows)))


class Unstacked:
    """One module's experts, each as a module of its own."""

    def __init__(self, first: Stack, last: Stack) -> None:
        self._parent, self._stacks = first.parent, (first, last)
        self.experts = [Expert(self._stacks, index) for index in range(first.experts)]
        self.layers = [layer for expert in self.experts for layer in expert.children()]

    def install(self) -> None:
        """Gives the parent a child for each expert in place of its stacks. This is not undone."""
        for stack in self._stacks:
            for name in (stack.attribute, stack.bias_attribute):
                self._parent._parameters.pop(name, None)
        for index, expert in enumerate(self.experts):
            self._parent.add_module(str(index), expert)
        self._parent.forward = functools.partial(routing.forward, self._parent, self._mlp)

    def _mlp(self, rows: Tensor, groups: routing.Groups) -> Tensor:
        output = torch.zeros_like(rows)
        spans = itertools.pairwise([0, *groups.routing.ends.tolist()])
        for expert, (start, end) in zip(self.experts, spans, strict=True):
            routed = start + (groups.experts[start:end] >= 0).nonzero().flatten()
            if gets_sorted_tokens(self._parent):  # where a row of zeros is not routed
                routed = routed[rows[start:end].any(1)]
            if len(routed):
                expert.chosen = groups.tokens[routed], groups.batch_tokens
                output[routed] = expert(rows[routed]).to(output.dtype)
        return output


def unstack(model: nn.Module) -> list[Unstacked]:
    """Unstacks each module of experts whose computation is understood. Nothing is installed."""
    with torch.inference_mode(False):  # pruning takes gradients through the views
        return [
            Unstacked(first, last)
            for first, last in find_stacks(model)
            if "forward" not in vars(first.parent) and not isinstance(recognise(first.parent), str)
        ]
