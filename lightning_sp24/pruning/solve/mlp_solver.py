"""Fitting a pruned MLP as a whole to the dense one, on a sample of its inputs.

Pruned alone, each layer is fitted to its own dense output. Here the last layer also makes up for
the errors of those before it, and they learn which of their errors the activation lets through.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sp24.pruning.solve import descent, layer_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.pruning.solve.mlp_copy import Mlp, Weights

_BATCH = 2048
PARTS = 16  # one part of the sample is held out, and no batch is larger than a part
_LEARNING_RATE = 0.1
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
        return descent.cost(outputs_of(weights, held_out).float() - wanted, metric)

    part, width, last = max(len(sample) // PARTS, 1), mlp.width, layers[mlp.last]
    metric, is_regressed = last.outputs.matrix(width), sample.shape[1] > width
    dense = {name: layer.dense for name, layer in layers.items()}
    outputs = sample[:, width:] if is_regressed else outputs_of(dense, sample)
    rows, held_out = sample[:-part, :width], sample[-part:, :width]
    targets, wanted = outputs[:-part], outputs[-part:]

    pruned = {name: layer.sparse for name, layer in layers.items()}
    best: Weights = pruned
    if not is_regressed:
        weight = _regress_last(last, batches(pruned | {mlp.last: last.dense}, rows), targets)
        best = min(best, pruned | {mlp.last: weight}, key=cost)

    generator, size = torch.Generator(rows.device).manual_seed(0), (steps, min(part, _BATCH))
    draws = torch.randint(len(rows), size, generator=generator, device=rows.device)

    def errors_of(weights: Weights, step: int) -> Tensor:
        return mlp(rows[draws[step]], weights, biases)[1] - targets[draws[step]]

    norms, rounded = {name: layer.input_norms for name, layer in layers.items()}, metric.to(rows)
    fitted = descent.descend(best, norms, rounded, errors_of, _LEARNING_RATE, steps)
    best = min(best, fitted, key=cost)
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
