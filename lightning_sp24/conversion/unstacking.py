"""Showing stacked experts as MLPs of ordinary linear layers, whose weights are views of the stacks.

Whatever works on linear layers then works on experts. It is far slower than a grouped GEMM, so it
is for the passes of one-shot pruning only.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.experts import Stack, find_stacks, gets_sorted_tokens

_TRIAL_TOKENS = 4
_TOLERANCE = 0.05  # a 16-bit result rounds several times, in another order


class Expert(nn.Module):
    gate: Callable[..., Tensor]

    def __init__(self, stacks: Iterable[Stack], index: int, gate: Callable[..., Tensor]) -> None:
        super().__init__()
        for stack in stacks:
            self.add_module(stack.attribute, _view_as_layer(stack, index))
        vars(self)["gate"] = gate  # without registering the owner's activation a second time
        self.chosen: Tensor | None = None
        """During a call of its owner: which of the batch's tokens it is given."""

    def forward(self, rows: Tensor) -> Tensor:
        first, last = self.children()
        return last(self.gate(first(rows)))


def _view_as_layer(stack: Stack, index: int) -> nn.Linear:
    weight, bias = stack.matrices[index], stack.bias_attribute
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(getattr(stack.owner, bias).detach()[index], requires_grad=False)
    return layer


class Unstacked:
    """The stand-ins for one module's experts."""

    def __init__(self, first: Stack, last: Stack) -> None:
        self._owner, self._stacks = first.owner, (first, last)
        gate = _gate_of(first)
        self.experts = [Expert(self._stacks, it, gate) for it in range(len(first.matrices))]
        self.layers = [layer for it in self.experts for layer in it.children()]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The owner has a child for each expert, named by its index, in place of its stacks."""
        members = vars(self._owner)
        own = {key: members[key] for key in ("_parameters", "_modules")}
        stacked = {name for it in self._stacks for name in (it.attribute, it.bias_attribute)}
        try:
            members["_parameters"] = {
                name: it for name, it in own["_parameters"].items() if name not in stacked
            }
            members["_modules"] = own["_modules"] | {str(i): e for i, e in enumerate(self.experts)}
            members["forward"] = self._forward
            yield
        finally:
            members.pop("forward", None)
            members.update(own)

    @torch.no_grad()
    def computes_the_same(self) -> bool:
        """By a trial run. A later transformers may give its experts steps that these lack."""
        if "forward" in vars(self._owner):
            return False
        weight, count = self._stacks[0].matrices, len(self.experts)
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(weight)

        if gets_sorted_tokens(self._owner):
            call = [noise(count * _TRIAL_TOKENS, weight.shape[2])]
        else:
            scores, indices = noise(_TRIAL_TOKENS, count).topk(min(count, 2))
            call = [noise(_TRIAL_TOKENS, weight.shape[2]), indices, scores]
        try:
            wanted, found = self._owner.forward(*call).float(), self._forward(*call).float()
            return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
        except Exception:  # the model's own code, which may want other arguments
            return False

    @property
    def _forward(self) -> Callable[..., Tensor]:
        return self._forward_sorted if gets_sorted_tokens(self._owner) else self._forward_routed

    def _forward_routed(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            is_hit = top_k_index == index
            chosen = is_hit.any(1)
            rows = self._run(index, hidden_states, chosen)
            if getattr(self._owner, "has_post_expert_norm", False):
                rows = self._owner._apply_post_expert_norm(
                    rows, top_k_index.new_full((len(rows),), index)
                )
            output[chosen] += rows.float() * (top_k_weights * is_hit).sum(1, keepdim=True)[chosen]
        return output.to(hidden_states.dtype)

    def _forward_sorted(self, hidden_states: Tensor) -> Tensor:
        """A token that is not routed to an expert is zero, and so is its output."""
        by_expert = hidden_states.unflatten(0, (len(self.experts), -1))
        output = torch.zeros_like(by_expert)
        for index, rows in enumerate(by_expert):
            if (chosen := rows.any(1)).any():
                output[index, chosen] = self._run(index, rows, chosen)
        return output.flatten(0, 1)

    def _run(self, index: int, rows: Tensor, chosen: Tensor) -> Tensor:
        expert = self.experts[index]
        expert.chosen = chosen
        try:
            return expert(rows[chosen])
        finally:
            expert.chosen = None


def _gate_of(first: Stack) -> Callable[..., Tensor]:
    if first.attribute == "up_proj":
        return first.owner.act_fn
    if gets_sorted_tokens(first.owner):
        return functools.partial(_gate_halves, first.owner.act_fn)
    return first.owner._apply_gate


def _gate_halves(activation: Any, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activation(gate) * up


def unstack(model: nn.Module) -> list[Unstacked]:
    """For each module of experts whose computation is understood. The model is not changed."""
    with torch.inference_mode(False):  # pruning takes gradients through the views
        candidates = (Unstacked(*stacks) for stacks in find_stacks(model))
        return [it for it in candidates if it.computes_the_same()]


@contextlib.contextmanager
def installed(stand_ins: Iterable[Unstacked]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for it in stand_ins:
            stack.enter_context(it.installed())
        yield
