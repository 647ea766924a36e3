"""What a run does for all its weights at once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sp24 import Phase, Sparse24Callback
from lightning_sp24.backends import kernels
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


def step(run, model, optimizer, number):
    run.begin_batch(number, ends_step=True, measured=False)
    model(torch.randn(8, 16, device=run.device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    run.end_batch(ends_step=True)


@pytest.mark.parametrize(("mask_interval", "share"), [(1, 0.5), (None, 0)])
def test_moving_masks_hold_half_of_each_weight_and_frozen_ones_nothing(start, mask_interval, share):
    run, model = start(2, mask_interval=mask_interval)
    step(run, model, models.adamw(model.parameters()), 0)
    for state in run.weights.values():
        assert sum(held.nbytes for held in state.pruned) == share * state.store.parameter.nbytes


def test_momentum_from_a_dense_phase_does_not_fill_a_frozen_mask(device):
    model = models.mlp().to(device)
    optimizer = models.adamw(model.parameters())
    options = Sparse24Callback(schedule=[Phase(2, "dense", mask_interval=None)])._options
    run, zeros = Run(options, model, total_steps=6), []
    for number in range(6):
        step(run, model, optimizer, number)
        zeros.append(model[0].weight == 0)
    run.finish(prune=True)
    assert zeros[2].float().mean() == 0.5
    assert all(map(zeros[2].equal, zeros[3:]))


@pytest.mark.gpu
def test_a_step_takes_three_launches_however_many_layers(monkeypatch):
    model = nn.Sequential(*(models.mlp() for _ in range(20))).cuda()
    run = Run(Sparse24Callback(schedule=[Phase(0)])._options, model, total_steps=3)
    optimizer, launches, launch = models.adamw(model.parameters()), [], kernels.over_weights
    step(run, model, optimizer, 0)
    monkeypatch.setattr(
        kernels,
        "over_weights",
        lambda kind, *a, **k: launches.append(kind.name) or launch(kind, *a, **k),
    )
    step(run, model, optimizer, 1)
    assert launches == ["REFRESH", "MERGE", "SPLIT"]
    run.finish(prune=True)


def test_an_optimizer_that_uses_the_weights_before_its_closure_sees_them_whole(start):
    class Sharp(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            backup = [parameter.clone() for parameter in parameters]
            torch._foreach_add_(parameters, 0.01)
            with torch.enable_grad():
                closure()
            torch._foreach_copy_(parameters, backup)

    run, model = start(1)
    before = model[0][0].weight.detach().clone()
    run.begin_batch(0, ends_step=True, measured=False)
    Sharp(model.parameters()).step(lambda: model(before[:8]).sum().backward())
    assert oracle.is_24_both_ways(model[0][0].weight)
    run.finish(prune=False)
    assert model[0][0].weight.equal(before)


def test_a_weight_that_the_forward_pass_rewrites_is_packed_as_rewritten(start, device):
    session, model = start(1)
    layer = model[0][0]
    for step in range(3):
        session.begin_batch(step, True, False)
        layer.weight.data.mul_(-2)  # as a max-norm constraint does, unseen by the version counter
        x = torch.randn(8, 16, device=device)
        expected = F.linear(x, layer.weight * oracle.optimal_mask(layer.weight), layer.bias)
        torch.testing.assert_close(layer(x), expected)
