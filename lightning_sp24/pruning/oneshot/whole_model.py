"""The passes of one-shot pruning that take a batch through the whole model."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import plain_torch, seeded
from lightning_sp24.pruning.oneshot.batches import Batch, Output, take, writes_text
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.statistics import OUTPUTS, Statistics, real_rows


def score(
    model: nn.Module,
    call: Callable[[Batch], Output],
    held_out: Sequence[Batch],
    device: torch.device,
) -> Tensor:
    """The mean loss as a scalar or, if there is none, all predictions in a row, in CPU memory."""
    losses, outputs = [], []
    for batch in held_out:
        with plain_torch(device):
            prediction, _, loss = call(batch)
            if loss is None and writes_text(model, has_encoder=False):
                loss = _next_token_loss(batch, prediction.to(device))
        if loss is None:
            outputs.append(prediction.to("cpu", copy=True).flatten())  # it may be a buffer
        elif not (loss.isnan() and prediction.isfinite().all()):  # every label is ignored
            losses.append((float(loss), batch.tokens))
    if not losses:
        return torch.cat(outputs or [torch.tensor([math.nan])])
    mean = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    return torch.tensor(mean, dtype=torch.float64, device="cpu")


def change(dense: Tensor, pruned: Tensor) -> float:
    """The norm of the change in the predictions, over that of the dense ones."""
    return float(pruned.double().dist(dense.double()) / dense.double().norm())


def _next_token_loss(batch: Batch, logits: Tensor) -> Tensor | None:
    labels = batch.input.to(logits.device)
    if logits.shape[:-1] != labels.shape or labels.shape[-1] < 2:
        return None
    labels = labels[:, 1:].long()
    if (mask := batch.kwargs.get("attention_mask")) is not None and mask.dim() == 2:
        real = mask.to(logits.device) != 0
        labels = labels.where(real[:, 1:] & real[:, :-1], -100)
    # By sequence, as the logits of a whole batch can be too large for fp32.
    pairs = zip(logits, labels, strict=True)
    sums = [F.cross_entropy(rows[:-1].float(), ids, reduction="sum") for rows, ids in pairs]
    return torch.stack(sums).sum() / (labels != -100).sum()


def add_output_grams(
    runner: Runner, batches: Sequence[Batch], statistics: Statistics
) -> dict[str, Tensor]:
    """Sums the Gram matrices of the output gradients, in CPU memory, over the first batches.

    It returns each input's sum of squares in those batches, for all layers but experts.
    """
    chosen = take(iter(batches), budget.GRADIENT_TOKENS, budget.GRADIENT_BATCHES)
    grams, widest = statistics.grams, statistics.widest
    # Every weight is frozen, so this is what makes autograd visit the layers.
    anchor = torch.zeros((), requires_grad=True, device=runner.device)
    latest_padding: Tensor | None = None
    energies: dict[str, Tensor] = {}

    def collect(name: str, real_tokens: Tensor | None, gradient: Tensor) -> None:
        if gradient is not None and gradient.numel():
            gram = gradient.new_zeros(statistics.shape(name, widest), dtype=torch.float32)
            layer_solver.add_to_gram_(gram, real_rows(gradient, real_tokens))
            grams[name] = grams[name].add_(gram.cpu()) if name in grams else gram.cpu()

    def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
        nonlocal latest_padding
        output = output + anchor.to(output)
        if name not in statistics.experts:
            latest_padding = real_tokens
            energy = real_rows(input.detach(), real_tokens).square().sum(0)
            energies[name] = energy + energies.get(name, 0)
        if output.requires_grad:
            output.register_hook(functools.partial(collect, name + OUTPUTS, real_tokens))
        return output

    with runner.watching(statistics.layers, see):
        for index, batch in enumerate(tqdm(chosen, "weighing the layers' outputs", unit="batch")):
            with torch.enable_grad():
                output = runner.call(batch)
            with seeded(index, runner.home):
                predicted, gradient = _probing_gradient(output, latest_padding)
            if predicted.requires_grad:
                torch.autograd.grad(predicted, anchor, gradient, allow_unused=True)
            del output, predicted, gradient
    return {name: energy.cpu() for name, energy in energies.items()}


def _probing_gradient(output: Output, real_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives an output and a gradient for it, whose square says how much an error there costs.

    For logits, labels are drawn from the model's own prediction, so the batches need none.
    """
    predicted, is_logits, loss = output
    if is_logits:
        gradient = predicted.detach().softmax(-1)
        for rows in gradient.view(-1, gradient.shape[-1]).split(256):
            sums = rows.cumsum(1, dtype=torch.float32)
            drawn = torch.searchsorted(sums, sums[:, -1:] * torch.rand_like(sums[:, -1:]))
            drawn.clamp_(max=rows.shape[1] - 1)
            rows.scatter_(1, drawn, rows.gather(1, drawn) - 1)
    elif loss is not None:
        return loss, torch.ones_like(loss)
    else:
        gradient = torch.randn_like(predicted)
    if real_tokens is not None and real_tokens.shape == predicted.shape[:-1]:
        gradient *= real_tokens.to(gradient.device).unsqueeze(-1)
    return predicted, gradient
