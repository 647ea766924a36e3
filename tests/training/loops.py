"""A hand-written loop, and the same run in plain torch with masks from the oracle."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import oracle


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16))


def inputs(step, rows=8):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(step))


def loss_of(model, x):
    return F.mse_loss(model(x), x.flip(1))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def train(model, optimizers, steps, micro_batches=1, call=loss_of):
    device = next(model.parameters()).device
    for step in steps:
        for x in inputs(step).to(device).chunk(micro_batches):
            (call(model, x) / micro_batches).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def by_hand(steps, start, decay, skipped=()):
    """Dense until `start`, then a new mask at every step, straight-through, with masked decay."""
    model = network()
    optimizer, weights = sgd(model.parameters()), [model[0].weight, model[2].weight]
    for step in range(steps):
        hidden = [it.detach() * ~oracle.optimal_mask(it) * (step >= start) for it in weights]
        masked = {"0.weight": weights[0] - hidden[0], "2.weight": weights[1] - hidden[1]}
        x = inputs(step)
        F.mse_loss(torch.func.functional_call(model, masked, x), x.flip(1)).backward()
        for weight, values in zip(weights, hidden, strict=True):
            weight.grad += decay * values
        kept = [oracle.optimal_mask(it) for it in weights]
        if step not in skipped:
            optimizer.step()
        optimizer.zero_grad()
    for weight, mask in zip(weights, kept, strict=True):
        weight.data *= mask
    return model.state_dict()
