"""Finding the bases in which 2:4 drops the least of a weight.

Weights come scaled by the norms of their inputs and output gradients, so that an entry's square is
what dropping it costs. Each result is orthogonal, [parts, width, width], with a new feature a row.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from lightning_sp24.pruning.solve.mlp_solver import ADAM

_ROTATING_STEPS, _SWAPPING_STEPS = 100, 50
_LEARNING_RATE = 0.25  # of the root mean square of a rotation's entries


@torch.enable_grad()
def rotations(writer: Tensor, reader: Tensor) -> Tensor:
    """For a writer of [parts, width, inputs] and a reader of [parts, width, outputs]."""
    parts, width, _ = writer.shape
    identity = torch.eye(width, dtype=writer.dtype, device=writer.device)
    angles = writer.new_zeros(parts, width, width, requires_grad=True)
    means, squares, counts = ([writer.new_zeros(size)] for size in (angles.shape, angles.shape, ()))

    def rotation() -> Tensor:  # Cayley's transform
        skew = (angles - angles.mT) / 2
        return torch.linalg.solve_ex(identity + skew, identity - skew).result

    for step in range(_ROTATING_STEPS):
        basis = rotation()
        # In logarithms, a tenth off either layer's cost counts the same.
        cost = _dropped(basis @ writer).log() + _dropped(reader.mT @ basis.mT).log()
        gradient = torch.autograd.grad(cost.sum(), angles)[0].contiguous()
        rate = _LEARNING_RATE * width**-0.5 * (1 - step / _ROTATING_STEPS)
        adam([angles.detach()], [gradient], means, squares, [], counts, lr=rate, **ADAM)
    return rotation().detach()


def _dropped(weights: Tensor) -> Tensor:
    """For each matrix, the sum of the two smallest squares of every four in a row."""
    a, b, c, d = weights.square().unflatten(2, (-1, 4)).unbind(3)
    least = (a + b).minimum(c + d).minimum(a.minimum(b) + c.minimum(d))
    return least.sum((1, 2)).clamp(min=1e-30)  # a head may be all zeros


def permutations(reader: Tensor) -> Tensor:
    """For a reader of [parts, width, outputs]. Its groups of four trade one feature at a time."""
    parts, width, _ = reader.shape
    costs, device = reader.square().flatten(0, 1), reader.device
    order = torch.arange(parts * width, device=device).view(parts, -1, 4)
    groups = torch.arange(width // 4, device=device)
    for _ in range(_SWAPPING_STEPS):
        order = order.gather(2, torch.rand(order.shape, device=device).argsort(2))
        offered, a, b, c = costs[order.movedim(2, 0)]
        # Beside three others, x adds min(x, their median) to what is dropped. Over a trade, those
        # minima sum to a constant less half of the distances between the two.
        distances = torch.cdist(a.minimum(b).maximum(a.maximum(b).minimum(c)), offered, p=1)
        gains = distances - distances.diagonal(dim1=1, dim2=2).unsqueeze(2)
        partners = (gains + gains.mT).argmax(2)
        partners = partners.where(partners.gather(1, partners) == groups, groups)
        order[..., 0] = order[..., 0].gather(1, partners)
    return F.one_hot(order.flatten(1) % width, width).to(reader.dtype)
