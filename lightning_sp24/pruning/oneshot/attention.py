"""Refitting a block's attention as a whole, through the model's own code.

Pruned alone, queries and keys are fitted to their dense values. Here they learn which of their
errors move the softmax. That pays in the first block, which reads bare embeddings, and seldom
after it. So the first attention that gains too little is the last to be tried.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from lightning_sp24.pruning.solve import descent
from lightning_sp24.pruning.solve.mlp_copy import Weights
from lightning_sp24.pruning.solve.mlp_solver import PARTS

FEWEST_BATCHES = 8
_LEARNING_RATE = 0.03
_PASSES = 12
_LEAST_GAIN = 0.03


def refit(
    pruned: Weights,
    input_norms: Mapping[str, Tensor],
    metric: Tensor,
    errors_of: Callable[[Weights, int], Tensor],
    batches: int,
    most_steps: int,
) -> Weights | None:
    """Weights that beat the `pruned` ones on the last batches, which they never see, or None.

    `errors_of` gives the errors in attention's output for the batch of an index.
    """
    fitted = batches - max(batches // PARTS, 1)

    def cost(weights: Weights) -> float:
        held_out = (errors_of(weights, batch) for batch in range(fitted, batches))
        return sum(descent.cost(errors, metric) for errors in held_out)

    def in_turn(weights: Weights, step: int) -> Tensor:
        return errors_of(weights, step % fitted)

    # The gradients have the model's dtype, and fp16 holds them only if they are near 1.
    scaled = metric / (errors_of(pruned, 0) @ metric).norm(dim=0).mean()
    steps = min(_PASSES * fitted, most_steps)
    refitted = descent.descend(pruned, input_norms, scaled, in_turn, _LEARNING_RATE, steps)
    return refitted if cost(refitted) < (1 - _LEAST_GAIN) * cost(pruned) else None
