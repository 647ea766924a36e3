"""Finding the bases in which 2:4 drops the least of a weight.

Weights come scaled by the norms of their inputs and output gradients, so that an entry's square is
what dropping it costs. The result is orthogonal, [heads, width, width], with a new feature a row.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_sp24.pruning.solve.descent import ADAM

_STEPS = 100
_LEARNING_RATE = 0.25  # of the root mean square of a rotation's entries


@torch.enable_grad()
def rotations(writer: Tensor, reader: Tensor) -> Tensor:
    """For a writer of [heads, width, inputs] and a reader of [heads, width, outputs]."""
    heads, width, _ = writer.shape
    identity = torch.eye(width, dtype=writer.dtype, device=writer.device)
    angles = writer.new_zeros(heads, width, width, requires_grad=True)
    means, squares, counts = ([writer.new_zeros(size)] for size in (angles.shape, angles.shape, ()))

    def rotation() -> Tensor:  # Cayley's transform
        skew = (angles - angles.mT) / 2
        return torch.linalg.solve_ex(identity + skew, identity - skew).result

    for step in range(_STEPS):
        basis = rotation()
        # In logarithms, a tenth off either layer's cost counts the same.
        cost = _dropped(basis @ writer).log() + _dropped(reader.mT @ basis.mT).log()
        gradient = torch.autograd.grad(cost.sum(), angles)[0].contiguous()
        rate = _LEARNING_RATE * width**-0.5 * (1 - step / _STEPS)
        adam([angles.detach()], [gradient], means, squares, [], counts, lr=rate, **ADAM)
    return rotation().detach()


def _dropped(weights: Tensor) -> Tensor:
    """For each matrix, the sum of the two smallest squares of every four in a row."""
    a, b, c, d = weights.square().unflatten(2, (-1, 4)).unbind(3)
    least = (a + b).minimum(c + d).minimum(a.minimum(b) + c.minimum(d))
    return least.sum((1, 2)).clamp(min=1e-30)  # a head may be all zeros
