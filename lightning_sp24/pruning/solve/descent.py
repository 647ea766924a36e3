"""Adam on the kept values of pruned weights, which is how several layers are fitted as one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_sp24.pruning.solve.mlp_copy import Weights

ADAM: Any = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-12, "weight_decay": 0.0, "fused": True}
ADAM |= {"amsgrad": False, "maximize": False}
_UP_TO_WIDTH = 128  # wider layers take a lower rate, as more updates add up in each output
_WARM_UP_STEPS = 10


def descend(
    start: Weights,
    input_norms: Mapping[str, Tensor],
    metric: Tensor,
    errors_of: Callable[[Weights, int], Tensor],
    rate: float,
    steps: int,
) -> Weights:
    """Lowers the errors, [tokens, width], that the weights make in each step, under the metric.

    The rate is a fraction of a weight's root mean square. This is no `Optimizer`, as that would
    call a run's hooks.
    """
    # In these units every layer and every input takes the same learning rate.
    units, values = {}, []
    for name, weight in start.items():
        norms = input_norms[name]
        unit = (weight * norms).square().mean().sqrt().clamp(min=1e-30) / norms
        units[name] = unit * (weight != 0)
        values.append((weight / unit).contiguous().requires_grad_())
    means, squares = ([*map(torch.zeros_like, values)] for _ in range(2))
    counts = [value.new_zeros(()) for value in values]
    rate *= min(_UP_TO_WIDTH / len(metric), 1)

    def weights() -> Weights:
        return {
            name: value * unit for (name, unit), value in zip(units.items(), values, strict=True)
        }

    for step in range(steps):
        with torch.enable_grad():
            errors = errors_of(weights(), step)
        gradients = torch.autograd.grad(errors, values, errors @ metric, materialize_grads=True)
        dense = [*map(Tensor.contiguous, gradients)]  # the fused kernel ignores strides
        factor = min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
        adam(values, dense, means, squares, [], counts, lr=rate * factor, **ADAM)
    return weights()


def cost(errors: Tensor, metric: Tensor) -> float:
    return ((errors @ metric) * errors).sum().nan_to_num(torch.inf).item()
