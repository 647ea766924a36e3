"""Fitting a pruned MLP as a whole to the dense one, on a sample of its inputs.

Pruned alone, each layer is fitted to its own dense output. Here the last layer also makes up for
the errors of those before it, and they learn which of their errors the activation lets through.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.pruning.solve.mlp_copy import Mlp, Weights

_BATCH = 2048
PARTS = 16  # one part of the sample is held out, and no batch is larger than a part
# Of a weight's root mean square. A wider MLP takes less, as more updates add up in each output.
_LEARNING_RATE, _UP_TO_WIDTH = 0.1, 128
_WARM_UP_STEPS = 10
ADAM: Any = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-12, "weight_decay": 0.0, "fused": True}
ADAM |= {"amsgrad": False, "maximize": False}
_TOKENS_PER_INPUT = 4  # with fewer, the last layer's regression would mostly fit noise
FEW_TOKENS = "calibration saw too few tokens"


class PrunedLayer(NamedTuple):
    """A layer that has been pruned by itself. Its matrices are in fp32."""

    dense: Tensor
    sparse: Tensor
    input_norms: Tensor
    outputs: Curvature
    solve: Callable[[Tensor, Curvature, Curvature], Tensor]


def suffice(tokens: int, inputs: Iterable[int]) -> bool:
    """Whether a sample is large enough to refit layers with these numbers of inputs."""
    return tokens >= _TOKENS_PER_INPUT * max(inputs)


def refit(
    mlp: Mlp, layers: Mapping[str, PrunedLayer], biases: Weights, sample: Tensor, steps: int
) -> Weights | None:
    """2:4 weights that beat the layers' own on tokens that they were not fitted to, or None.

    The sample holds inputs. Where the last layer has been regressed on other outputs than the dense
    MLP's, those follow in the same rows.
    """

    def batches(weights: Weights, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        weights = {name: weight.to(rows.dtype) for name, weight in weights.items()}
        return (mlp(batch, weights, biases) for batch in rows.split(_BATCH))

    def outputs_of(weights: Weights, rows: Tensor) -> Tensor:
        return torch.cat([output for _, output in batches(weights, rows)])

    def cost(weights: Weights) -> float:
        errors = outputs_of(weights, held_out).float() - wanted
        return ((errors @ metric) * errors).sum().nan_to_num(torch.inf).item()

    part, width, last = max(len(sample) // PARTS, 1), mlp.width, layers[mlp.last]
    metric, is_regressed = last.outputs.matrix(width), sample.shape[1] > width
    dense = {name: layer.dense for name, layer in layers.items()}
    outputs = sample[:, width:] if is_regressed else outputs_of(dense, sample)
    rows, held_out = sample[:-part, :width], sample[-part:, :width]
    targets, wanted = outputs[:-part], outputs[-part:]

    best = pruned = {name: layer.sparse for name, layer in layers.items()}
    if not is_regressed:
        weight = _regress_last(last, batches(pruned | {mlp.last: last.dense}, rows), targets)
        best = min(best, pruned | {mlp.last: weight}, key=cost)

    descent, rate = _Descent(best, layers), _LEARNING_RATE * min(_UP_TO_WIDTH / width, 1)
    generator, size = torch.Generator(rows.device).manual_seed(0), (steps, min(part, _BATCH))
    draws = torch.randint(len(rows), size, generator=generator, device=rows.device)
    rounded_metric = metric.to(rows.dtype)
    for step, drawn in enumerate(draws):
        with torch.enable_grad():
            _, output = mlp(rows[drawn], descent.weights(), biases)
        factor = min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
        descent.step(output, (output - targets[drawn]) @ rounded_metric, rate * factor)
    best = min(best, descent.weights(), key=cost)
    return None if best is pruned else best


def _regress_last(
    last: PrunedLayer, results: Iterable[tuple[Tensor, Tensor]], targets: Tensor
) -> Tensor:
    """Least squares for the dense last layer, from its inputs and outputs, and then its pruning."""
    features = last.dense.shape[1]
    gram, cross = last.dense.new_zeros(features, features), last.dense.new_zeros(last.dense.T.shape)
    for (hidden, output), target in zip(results, targets.split(_BATCH), strict=True):
        layer_solver.add_product_(gram, hidden, hidden)
        layer_solver.add_product_(cross, hidden, target.float() - output)
    padded = F.pad(gram, (0, -features % 4) * 2).unsqueeze(0)
    inputs = Curvature.of(padded, features, layer_solver.INPUT_DAMPING)
    change = layer_solver.regress(gram, cross, layer_solver.INPUT_DAMPING)
    if inputs is None or change is None:
        return last.sparse
    return last.solve(last.dense + change, inputs, last.outputs)


class _Descent:
    """Adam on the kept values. It is no `Optimizer`, as that would call the run's hooks."""

    def __init__(self, start: Weights, layers: Mapping[str, PrunedLayer]) -> None:
        # In these units every layer and every input takes the same learning rate.
        self._units, self._values = {}, []
        for name, weight in start.items():
            norms = layers[name].input_norms
            unit = (weight * norms).square().mean().sqrt().clamp(min=1e-30) / norms
            self._units[name] = unit * (weight != 0)
            self._values.append((weight / unit).contiguous().requires_grad_())
        self._means, self._squares = ([*map(torch.zeros_like, self._values)] for _ in range(2))
        self._counts = [value.new_zeros(()) for value in self._values]

    def weights(self) -> dict[str, Tensor]:
        pairs = zip(self._units.items(), self._values, strict=True)
        return {name: value * unit for (name, unit), value in pairs}

    def step(self, output: Tensor, output_gradient: Tensor, rate: float) -> None:
        gradients = torch.autograd.grad(output, self._values, output_gradient)
        dense = [*map(Tensor.contiguous, gradients)]  # the fused kernel ignores strides
        adam(self._values, dense, self._means, self._squares, [], self._counts, lr=rate, **ADAM)
