"""One hand-written run of a small language model, which every engine has to reproduce."""

import contextlib
import copy
import functools
import re
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_sp24 import Phase, Sparse24Session
from tests import oracle

STEPS, STOP, CLIP = 6, 3, 0.25
VOCABULARY, WIDTH = 32, 16
CASES = {
    "sparse": {"schedule": [Phase(1, mask_interval=2, masked_decay=0.05), Phase(4, "sparse")]},
    "speedup": {"recipe": "speedup", "weight_grad": "exact"},  # each rank has its own noise
    "prune": {"recipe": "prune", "schedule": [Phase(2, mask_interval=2)]},
    "keep": {"recipe": "keep", "weight_grad": "exact"},
    "trained": {"weight_grad": "exact"},
}
NAMED = "sparse", "speedup", "prune", "keep"
"""The other case comes to "speedup" too, so one sharding engine of each kind is enough for it."""
CALIBRATED = ("prune",)


class Mlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Network(nn.Module):
    def __init__(self, hidden=48):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Mlp(hidden), Mlp(hidden)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = x + block(x)
        return {
            "loss": F.cross_entropy(self.head(x).flatten(0, 1).float(), (31 - input_ids).flatten())
        }


def network(case="sparse", hidden=48):
    torch.manual_seed(18)
    model = Network(hidden)
    for weight in matrices(model.state_dict()).values() if case == "keep" else ():
        weight *= oracle.rowwise_mask(weight)
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(7))
    for weight in matrices(model.state_dict()).values() if case == "trained" else ():
        weight += 0.1 * draw(len(weight), 1) * draw(weight.shape[1])
    return model


def matrices(weights):
    return {
        name: it
        for name, it in weights.items()
        if re.search("blocks|layers", name) and it.dim() == 2
    }


def sgd(model):
    """In two groups, as weight decay usually asks for."""
    trained = [it for it in model.named_parameters() if it[1].requires_grad]
    groups = [[it for name, it in trained if ("bias" in name) == kind] for kind in (False, True)]
    # torch's foreach kernels refuse a group that mixes split parameters with whole ones.
    return torch.optim.SGD([{"params": it} for it in groups], lr=0.5, momentum=0.5, foreach=False)


def tokens(step, length=8):
    return torch.randint(VOCABULARY, (4, length), generator=torch.Generator().manual_seed(step))


def share_of(step, device, rank=0, ranks=1, length=8):
    return tokens(step, length).chunk(ranks)[rank].to(device)


def take_step(model, optimizer, ids):
    with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
        loss = model(ids)["loss"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(weights):
    return {
        name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in weights.items()
    }


def outcome(weights, driver, state=None):
    """`state` is a session's, which only rank 0 may have."""
    layers = (state or {}).get("layers", {})
    layers = {name.removeprefix("model."): it for name, it in layers.items()}
    return {
        "weights": {name: it.detach().float().cpu().clone() for name, it in weights.items()},
        "stats": driver.stats,
        "masks": {name: it["mask"] for name, it in layers.items()},
        "hidden": {name: it["pruned"] for name, it in layers.items()},
    }


def alone(case, device="cpu", clip=None, model=None, steps=STEPS, **options):
    model = (model or network(case)).to(device)
    optimizer = sgd(model)
    with Sparse24Session(model, optimizer, total_steps=STEPS, **CASES[case] | options) as session:
        if clip:
            optimizer.step = clipping(model, optimizer.step, clip)
        for step in range(steps):
            take_step(model, optimizer, share_of(step, device))
    return outcome(model.state_dict(), session, session.state_dict())


def clipping(model, step, clip):
    return lambda: (nn.utils.clip_grad_norm_(model.parameters(), clip), step())


def assert_matches(outcomes, expected, case, device):
    """The ranks agree exactly, and with one process as far as rounding allows."""
    first = copy.copy(outcomes[0])
    for other in outcomes[1:]:
        oracle.assert_same([other["weights"], other["stats"]], [first["weights"], first["stats"]])
    if device == "cpu":
        wanted = {key: expected[key] for key in first if first[key]}
        tolerance = 1e-3 if case in CALIBRATED else 1e-5  # which inverts a matrix
        torch.testing.assert_close(
            {key: first[key] for key in wanted}, wanted, rtol=1e-4, atol=tolerance
        )
        return
    assert first["stats"]["sp24/sparsity"] == expected["stats"]["sp24/sparsity"]
    close = [
        torch.isclose(weight, expected["weights"][name], rtol=0.05, atol=0.02).float().mean()
        for name, weight in matrices(first["weights"]).items()
    ]
    # In bf16, calibration turns a rounding into another mask for any one of these tiny matrices.
    assert sum(close) / len(close) > 0.6 if case in CALIBRATED else min(close) > 0.9, close


def rank_and_count():
    return dist.get_rank(), dist.get_world_size()


@contextlib.contextmanager
def sent_by_us():
    """The size of each tensor that the package itself hands to a collective."""
    sizes = []

    def counting(collective):
        def call(tensor, *args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("lightning_sp24"):
                sizes.append(tensor.nbytes)
            return collective(tensor, *args, **kwargs)

        return call

    names = "all_reduce", "all_gather_into_tensor"
    with mock.patch.multiple(dist, **{name: counting(getattr(dist, name)) for name in names}):
        yield sizes
