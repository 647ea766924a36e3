"""Fitting a pruned MLP as a whole to the dense one, on a sample of its inputs.

Pruned alone, each layer stands in for its own dense output. Here the last layer also makes up for
the errors of those before it, and they learn which of their errors the activation lets through.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from lightning_sp24.pruning import layer_solver
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.mlp_copy import Mlp, Weights

_BATCH = 2048
PARTS = 16  # one part of the sample is held out, and no batch is larger than a part
# Of a weight's root mean square. A wider MLP takes less, as more updates add up in each output.
_LEARNING_RATE, _UP_TO_WIDTH = 0.1, 128
_WARM_UP_STEPS = 10


class Problem(NamedTuple):
    mlp: Mlp
    dense: Weights
    biases: Weights
    input_norms: Weights
    metric: Tensor
    """[outputs, outputs]. An error `e` in a token's output costs `e @ metric @ e`."""
    prune_last: Callable[[Tensor, Curvature], Tensor]
    """Takes a weight for the last layer, and the curvature of its inputs."""


def refit(problem: Problem, pruned: Weights, sample: Tensor, steps: int) -> Weights:
    """2:4 weights that beat `pruned` on tokens they were not fitted to, or `pruned` itself.

    The sample holds inputs. Where the last layer has been regressed on other outputs than the dense
    MLP's, those follow in the same rows.
    """
    part, width = max(len(sample) // PARTS, 1), problem.mlp.width
    is_regressed = sample.shape[1] > width
    outputs = sample[:, width:] if is_regressed else _outputs(problem, problem.dense, sample)
    rows, held_out = sample[:-part, :width], sample[-part:, :width]
    targets, wanted = outputs[:-part], outputs[-part:]

    def cost(weights: Weights) -> float:
        errors = _outputs(problem, weights, held_out).float() - wanted
        total = ((errors @ problem.metric) * errors).sum()
        return total.nan_to_num(torch.inf).item()

    best = pruned
    if not is_regressed:
        best = min(best, _regress_last(problem, pruned, rows, targets), key=cost)
    return min(best, _descend(problem, best, rows, targets, steps, min(part, _BATCH)), key=cost)


def _batches(problem: Problem, weights: Weights, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    weights = {name: weight.to(rows.dtype) for name, weight in weights.items()}
    return (problem.mlp(batch, weights, problem.biases) for batch in rows.split(_BATCH))


def _outputs(problem: Problem, weights: Weights, rows: Tensor) -> Tensor:
    return torch.cat([output for _, output in _batches(problem, weights, rows)])


def _regress_last(problem: Problem, pruned: Weights, rows: Tensor, targets: Tensor) -> Weights:
    """Least squares for the dense last layer behind the pruned ones, and then its pruning."""
    last = problem.mlp.last
    dense = problem.dense[last]
    features = dense.shape[1]
    gram, cross = dense.new_zeros(features, features), dense.new_zeros(dense.T.shape)
    results = _batches(problem, {**pruned, last: dense}, rows)
    for (hidden, output), target in zip(results, targets.split(_BATCH), strict=True):
        layer_solver.add_product_(gram, hidden, hidden)
        layer_solver.add_product_(cross, hidden, target.float() - output)
    inputs = Curvature.of_whole(gram, layer_solver.INPUT_DAMPING)
    change = layer_solver.regress(gram, cross, layer_solver.INPUT_DAMPING)
    if inputs is None or change is None:
        return pruned
    return {**pruned, last: problem.prune_last(dense + change, inputs)}


def _descend(
    problem: Problem, start: Weights, rows: Tensor, targets: Tensor, steps: int, batch: int
) -> Weights:
    """Adam on the kept values. As a function, since an optimizer would call the run's hooks."""
    # In these units every layer and every input takes the same learning rate.
    units, values = {}, []
    for name, weight in start.items():
        norms = problem.input_norms[name]
        unit = (weight * norms).square().mean().sqrt().clamp(min=1e-30) / norms
        units[name] = unit * (weight != 0)
        values.append((weight / unit).contiguous().requires_grad_())
    means, squares = ([torch.zeros_like(it) for it in values] for _ in range(2))
    counts = [it.new_zeros(()) for it in values]

    def weights() -> Weights:
        return {name: it * unit for (name, unit), it in zip(units.items(), values, strict=True)}

    metric = problem.metric.to(rows.dtype)
    rate = _LEARNING_RATE * min(_UP_TO_WIDTH / problem.mlp.width, 1)
    generator = torch.Generator(rows.device).manual_seed(0)
    draws = torch.randint(len(rows), (steps, batch), generator=generator, device=rows.device)
    for step, drawn in enumerate(draws):
        with torch.enable_grad():
            _, output = problem.mlp(rows[drawn], weights(), problem.biases)
        gradients = torch.autograd.grad(output, values, (output - targets[drawn]) @ metric)
        adam(
            values,
            # The fused kernel ignores strides.
            [it.contiguous() for it in gradients],
            means,
            squares,
            [],
            counts,
            fused=True,
            lr=rate * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps),
            beta1=0.9,
            beta2=0.99,
            eps=1e-12,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
    return weights()
