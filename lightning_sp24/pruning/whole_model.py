"""The passes of one-shot pruning that take a batch through the whole model."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.pruning import batches, budget, layer_solver
from lightning_sp24.pruning.batches import Batch
from lightning_sp24.pruning.progress import Progress
from lightning_sp24.pruning.pruner import real_rows
from lightning_sp24.pruning.runner import Runner


class Score(NamedTuple):
    loss: float | None
    outputs: list[Tensor]
    """In CPU memory, and only where there is no loss."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss or 0) and all(it.isfinite().all() for it in self.outputs)

    def distance(self, other: "Score") -> float:
        """Of the other's outputs from these, relative to these."""
        own, others = (
            torch.cat([it.flatten() for it in s.outputs]).double() for s in (self, other)
        )
        return float((others - own).norm() / own.norm())


def score(runner: Runner, held_out: Sequence[Batch]) -> Score:
    losses, outputs = [], []
    with runner.streaming():
        for batch in held_out:
            output = runner.call(batch)
            loss = batches.loss(runner.model, batch, output, runner.device)
            predicted = batches.prediction(output)
            # A batch in which every label is ignored has a loss of NaN.
            if loss is None:
                outputs.append(predicted.cpu())
            elif not (loss.isnan() and predicted.isfinite().all()):
                losses.append((float(loss), batch.tokens))
    if not losses:
        return Score(None, outputs)
    return Score(sum(loss * n for loss, n in losses) / sum(n for _, n in losses), [])


def output_grams(
    runner: Runner, layers: Mapping[nn.Module, str], calibration: Sequence[Batch]
) -> dict[str, Tensor]:
    """The Gram matrix of each layer's output gradients, in CPU memory, from the first batches."""
    chosen, tokens = [], 0
    for batch in calibration[: budget.GRADIENT_BATCHES]:
        if tokens < budget.GRADIENT_TOKENS:
            chosen.append(batch)
            tokens += batch.tokens
    grams: dict[str, Tensor] = {}
    in_experts = {layers.get(it) for it in structure.find_expert_layers(runner.model)}
    # Every weight is frozen, so this is what makes autograd visit the layers.
    anchor = torch.zeros((), requires_grad=True, device=runner.device)
    latest_padding: Tensor | None = None

    def collect(name: str, real_tokens: Tensor | None, gradient: Tensor) -> None:
        if gradient is not None and gradient.numel():
            widest = budget.EXPERT_OUTPUT_BLOCK if name in in_experts else budget.MOST_INPUTS
            shape = layer_solver.gram_shape(gradient.shape[-1], widest, of_outputs=True)
            gram = gradient.new_zeros(shape, dtype=torch.float32)
            layer_solver.add_to_gram_(gram, real_rows(gradient, real_tokens, budget.MOST_TOKENS))
            grams[name] = grams[name].add_(gram.cpu()) if name in grams else gram.cpu()

    def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
        nonlocal latest_padding
        output = output + anchor.to(output)
        if name not in in_experts:
            latest_padding = real_tokens
        if output.requires_grad:
            output.register_hook(functools.partial(collect, name, real_tokens))
        return output

    progress = Progress("weighing the layers' outputs", len(chosen))
    with runner.watching(layers, see), runner.streaming():
        for index, batch in enumerate(chosen):
            with torch.enable_grad():
                output = runner.call(batch)
            with batches.seeded(index, runner.home):
                predicted, gradient = batches.probing_gradient(output, latest_padding)
            if predicted.requires_grad:
                torch.autograd.grad(predicted, anchor, gradient, allow_unused=True)
            del output, predicted, gradient
            progress.advance()
    return grams
