"""Showing stacked experts as MLPs of ordinary linear layers, whose weights are views of the stacks.

Whatever works on linear layers then works on experts. It is far slower than a grouped GEMM, so it
is for the passes of one-shot pruning only.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.experts import find_stacks
from lightning_sp24.nn import routing
from lightning_sp24.nn.known_experts import recognise
from lightning_sp24.weights.stack import Stack, gets_sorted_tokens


class Expert(nn.Module):
    def __init__(self, stacks: Iterable[Stack], index: int, gate: Callable[..., Tensor]) -> None:
        super().__init__()
        for stack in stacks:
            self.add_module(stack.attribute, _view_as_layer(stack, index))
        self.gate = gate
        self.chosen: tuple[Tensor, int] | None = None
        """During a call of its parent: which tokens it is given, and how many the batch has."""

    def forward(self, rows: Tensor) -> Tensor:
        first, last = self.children()
        return last(self.gate(first(rows)))


def _view_as_layer(stack: Stack, index: int) -> nn.Linear:
    weight, bias = stack.matrices[index], stack.bias
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach()[index], requires_grad=False)
    return layer


class Unstacked:
    """The stand-ins for one module's experts."""

    def __init__(self, first: Stack, last: Stack) -> None:
        self._holder, self._stacks = first.parent, (first, last)
        gate = functools.partial(routing.gate, self._holder)
        self.experts = [Expert(self._stacks, it, gate) for it in range(first.experts)]
        self.layers = [layer for it in self.experts for layer in it.children()]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The parent has a child for each expert, named by its index, in place of its stacks."""
        members = vars(self._holder)
        own = {key: members[key] for key in ("_parameters", "_modules")}
        stacked = {name for it in self._stacks for name in (it.attribute, it.bias_attribute)}
        try:
            members["_parameters"] = {
                name: it for name, it in own["_parameters"].items() if name not in stacked
            }
            members["_modules"] = own["_modules"] | {str(i): e for i, e in enumerate(self.experts)}
            members["forward"] = functools.partial(routing.forward, self._holder, self._mlp)
            yield
        finally:
            members.pop("forward", None)
            members.update(own)

    def _mlp(self, rows: Tensor, groups: routing.Groups) -> Tensor:
        output = torch.zeros_like(rows)
        spans = itertools.pairwise([0, *groups.routing.ends.tolist()])
        for expert, (start, end) in zip(self.experts, spans, strict=True):
            own = start + (groups.experts[start:end] >= 0).nonzero().flatten()
            if gets_sorted_tokens(self._holder):  # where a row of zeros is not routed
                own = own[rows[start:end].any(1)]
            if len(own):
                expert.chosen = groups.tokens[own], groups.batch_tokens
                try:
                    output[own] = expert(rows[own]).to(output.dtype)
                finally:
                    expert.chosen = None
        return output


def unstack(model: nn.Module) -> list[Unstacked]:
    """For each module of experts whose computation is understood. The model is not changed."""
    with torch.inference_mode(False):  # pruning takes gradients through the views
        return [
            Unstacked(first, last)
            for first, last in find_stacks(model)
            if "forward" not in vars(first.parent) and not isinstance(recognise(first.parent), str)
        ]


@contextlib.contextmanager
def installed(stand_ins: Iterable[Unstacked]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for it in stand_ins:
            stack.enter_context(it.installed())
        yield
