"""What a module of stacked experts does around its two GEMMs: gather, gate and weighted sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.grouped import Routing, row_multiple
from lightning_sp24.core.routing import Combine, Gather, sort_choices
from lightning_sp24.weights.stack import gets_sorted_tokens


class Call(NamedTuple):
    x: Tensor
    scores: Tensor | None
    """[tokens, active], in fp32 at least."""
    routing: Routing
    batch_tokens: int


class Groups(NamedTuple):
    """Describes rows that are sorted by expert. Padding is zero, and has -1 for its expert."""

    experts: Tensor
    tokens: Tensor
    """Which expert each row is for, and which of the batch's tokens it is."""
    routing: Routing
    """Its last expert has all remaining padding, so that a GEMM writes every row."""
    batch_tokens: int


Mlp = Callable[[Tensor, Groups], Tensor]


def first_projection(parent: Any) -> str:
    return "gate_up_proj" if getattr(parent, "has_gate", True) else "up_proj"


def gate(parent: Any, rows: Tensor) -> Tensor:
    if gets_sorted_tokens(parent):
        gates, ups = rows.chunk(2, dim=-1)
        return parent.act_fn(gates) * ups
    return parent._apply_gate(rows) if parent.has_gate else parent.act_fn(rows)


def add_bias(rows: Tensor, by_expert: Tensor, groups: Groups) -> Tensor:
    """Add each row's bias by a GEMM, whose backward sums in fp32, where indexing's would not."""
    one_hot = groups.experts.unsqueeze(1) == torch.arange(len(by_expert), device=rows.device)
    return rows.addmm(one_hot.to(rows.dtype), by_expert.to(rows.dtype))


def read_call(parent: Any, pads: bool, /, *args: Any, **kwargs: Any) -> Call:
    """Sort by expert what the parent's forward was given. Our GEMMs need a call that `pads`."""
    read: Any = _read_sorted if gets_sorted_tokens(parent) else read_routed
    x, chosen, scores, batch_tokens = read(parent, *args, **kwargs)
    routing = sort_choices(chosen, parent.num_experts, row_multiple(x.device) if pads else 1)
    return Call(x, scores, routing, batch_tokens)


def forward(parent: Any, mlp: Mlp, /, *args: Any, **kwargs: Any) -> Tensor:
    """Compute the parent's forward from its arguments, in plain torch, with `mlp` as experts."""
    return run(parent, mlp, read_call(parent, False, *args, **kwargs), "reference")


def run(parent: Any, mlp: Mlp, call: Call, backend: str) -> Tensor:
    x, scores, routing, batch_tokens = call
    ends, choices, places = routing
    rows = Gather.apply(x.to(ops.autocast_dtype(x)), routing, backend)
    row_indices = torch.arange(len(choices), dtype=torch.int32, device=ends.device)
    experts = torch.searchsorted(ends, row_indices, right=True).where(choices >= 0, -1)
    tokens = choices.clamp(min=0).long() // places.shape[1] % max(batch_tokens, 1)
    covering = Routing(torch.cat((ends[:-1], ends.new_full((1,), len(choices)))), choices, places)
    rows = mlp(rows, Groups(experts, tokens, covering, batch_tokens))
    if getattr(parent, "has_post_expert_norm", False):
        rows = parent._apply_post_expert_norm(rows, experts.clamp(min=0))
    return Combine.apply(rows, scores, routing, backend, x.dtype)


def read_routed(
    parent: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    shapes = [tuple(tensor.shape) for tensor in (hidden_states, top_k_index, top_k_weights)]
    is_matched = shapes[1] == shapes[2] and shapes[0][:1] == shapes[1][:1]
    if not is_matched or len(shapes[0]) != 2 or len(shapes[1]) != 2:
        raise RuntimeError(
            "Experts take [tokens, width] inputs with [tokens, active] indices and scores, not "
            f"{shapes[0]} with {shapes[1]} and {shapes[2]}."
        )
    if not hidden_states.device == top_k_index.device == top_k_weights.device:
        raise RuntimeError("The experts' input, indices and scores have to be on one device.")
    scores = top_k_weights.to(torch.promote_types(hidden_states.dtype, torch.float32))
    return hidden_states, top_k_index, scores.contiguous(), len(hidden_states)


def _read_sorted(parent: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, None, int]:
    """Read Llama 4's call, in which every expert gets every token, as zeros if not routed."""
    rows = hidden_states.flatten(0, -2)
    tokens = len(rows) // parent.num_experts
    chosen = torch.arange(len(rows), device=rows.device) // max(tokens, 1)
    return rows, chosen.unsqueeze(1), None, tokens
