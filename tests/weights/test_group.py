"""What a run does for all its weights at once."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import Phase, Sparse24Callback
from lightning_sp24.training.metrics.pace import Pace
from lightning_sp24.training.run import Run
from tests import models, oracle


@pytest.fixture
def start(device):
    sessions = []

    def start(blocks, **phase):
        model = nn.Sequential(*(models.mlp() for _ in range(blocks))).to(device)
        options = Sparse24Callback(schedule=[Phase(0, **phase)])._options
        sessions.append(Run(options, model, total_steps=10))
        return sessions[-1], model

    yield start
    for session in sessions:
        session.finish(prune=False)


def python_calls(function, *args):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("mask_interval", [1, 2])
def test_a_step_runs_no_python_for_each_layer(start, device, mask_interval, monkeypatch):
    monkeypatch.setattr(Pace, "end", lambda self: None)  # its calls depend on the GPU's progress

    def calls_in_steps(blocks):
        # The reference backend adds the decay layer by layer.
        decay = 0.1 if device == "cuda" else 0.0
        session, model = start(blocks, masked_decay=decay, mask_interval=mask_interval)
        optimizer, counts = models.adamw(model.parameters()), []
        owned = set(map(id, model.parameters()))
        for step in range(6):
            count = python_calls(session.begin_batch, step, True, False)
            with torch.autocast(device, torch.bfloat16):
                model(torch.randn(8, 16, device=device)).sum().backward()
            count += python_calls(session.expose)
            count += python_calls(session.before_update, optimizer, owned)
            count += python_calls(session.cover, True)
            count += python_calls(session.after_update) + python_calls(session.end_batch, True)
            counts.append(count)
        return counts[4:]

    assert calls_in_steps(2) == calls_in_steps(20)


def test_a_weight_that_the_forward_pass_rewrites_is_packed_as_rewritten(start, device):
    session, model = start(1)
    layer = model[0][0]
    for step in range(3):
        session.begin_batch(step, True, False)
        layer.weight.data.mul_(-2)  # as a max-norm constraint does, unseen by the version counter
        x = torch.randn(8, 16, device=device)
        expected = F.linear(x, layer.weight * oracle.optimal_mask(layer.weight), layer.bias)
        torch.testing.assert_close(layer(x), expected)
        session.after_update()
