"""What a module of stacked experts does around its two GEMMs: gather, gate and weighted sum.

Nothing here waits for the GPU, and no sum depends on the order in which threads finish.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24.weights.stack import gets_sorted_tokens

LAST_PROJECTION = "down_proj"


class Groups(NamedTuple):
    """Describes rows that are sorted by expert."""

    experts: Tensor
    tokens: Tensor
    """Which expert each row is for, and which of the batch's tokens it is."""
    ends: Tensor
    """Where each expert's rows end, in int32."""
    batch_tokens: int


Mlp = Callable[[Tensor, Groups], Tensor]


def first_projection(holder: Any) -> str:
    return "gate_up_proj" if getattr(holder, "has_gate", True) else "up_proj"


def gate(holder: Any, rows: Tensor) -> Tensor:
    if gets_sorted_tokens(holder):
        gates, ups = rows.chunk(2, dim=-1)
        return holder.act_fn(gates) * ups
    return holder._apply_gate(rows) if holder.has_gate else holder.act_fn(rows)


def add_bias(rows: Tensor, by_expert: Tensor, groups: Groups) -> Tensor:
    """As a GEMM, whose backward sums in fp32. That of indexing would sum in 16 bits."""
    is_own = groups.experts.unsqueeze(1) == _indices(len(by_expert), rows)
    return rows.addmm(is_own.to(rows.dtype), by_expert.to(rows.dtype))


def forward(holder: Any, mlp: Mlp, /, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the arguments of the holder's own forward."""
    run: Any = _forward_sorted if gets_sorted_tokens(holder) else _forward_routed
    return run(holder, mlp, *args, **kwargs)


def _forward_routed(
    holder: Any, mlp: Mlp, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tokens, active = top_k_index.shape
    # transformers lets the index after the last expert stand for none.
    scores = top_k_weights.where(top_k_index < holder.num_experts, 0)
    experts, choices = top_k_index.flatten().clamp(max=holder.num_experts - 1).sort(stable=True)
    places = torch.empty_like(choices).scatter_(0, choices, _indices(len(choices), choices))
    every_expert = _indices(holder.num_experts, experts)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    groups = Groups(experts, choices // active, ends, tokens)

    rows = mlp(_Gather.apply(hidden_states, groups.tokens, places.view(tokens, active)), groups)
    if getattr(holder, "has_post_expert_norm", False):
        rows = holder._apply_post_expert_norm(rows, experts)
    by_token = _Gather.apply(rows, places, choices.unsqueeze(1)).unflatten(0, (tokens, active))
    return (by_token * scores.unsqueeze(2)).sum(1).to(hidden_states.dtype)


def _forward_sorted(holder: Any, mlp: Mlp, hidden_states: Tensor) -> Tensor:
    """A token that is not routed to an expert is zero, and so is its output."""
    rows = hidden_states.flatten(0, -2)
    tokens, places = len(rows) // holder.num_experts, _indices(len(rows), rows)
    ends = (_indices(holder.num_experts, rows).int() + 1) * tokens
    return mlp(rows, Groups(places // tokens, places % tokens, ends, tokens))


class _Gather(torch.autograd.Function):
    """`rows[sources]`. Backward is a gather too: `copies` says where each row has gone."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies)
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (copies,) = ctx.saved_tensors
        return grad[copies[:, 0]] if copies.shape[1] == 1 else grad[copies].sum(1), None, None


def _indices(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)
