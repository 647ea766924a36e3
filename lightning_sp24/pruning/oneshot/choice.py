"""Which layers one-shot pruning takes. Nothing here changes the model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.conversion import coverage, structure, unstacking
from lightning_sp24.conversion.convert import sparse_layers
from lightning_sp24.conversion.selection import Layers, Patterns, Selection
from lightning_sp24.conversion.unstacking import Unstacked
from lightning_sp24.errors import listing, warn
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import Scratch
from lightning_sp24.rules import Rule
from lightning_sp24.weights.store import features, oriented


class Choice(NamedTuple):
    layers: dict[nn.Module, str]
    """The layers to prune, with their names."""
    rule: Rule
    skipped: dict[str, str]
    """The names of the others, with the reasons."""
    experts: list[Unstacked]
    """What has to be installed for the model to hold all of `layers`."""

    def default_tokens(self, device: torch.device) -> int:
        return budget.oneshot_tokens(max(features(layer)[0] for layer in self.layers), device.type)


def select_layers(model: nn.Module, layers: Layers, exclude: Patterns, rule: Rule) -> Choice:
    _check_model(model)
    selection = Selection(layers, exclude)
    if "activation" in selection.targets.values():
        raise ValueError("Only weights can be pruned, but `layers` asks for 'activation'.")
    experts = unstacking.unstack(model)
    with Scratch(model):
        for mixture in experts:
            mixture.install()
        decisions = selection.decide(model, no_stacks="they cannot be run one by one")
        routers = structure.find_routers(model)
        stacks = [weight.name for weight in coverage.list_weights(model) if weight.is_stack]
    chosen, skipped = {}, {}
    for decision in decisions:
        if decision.target and decision.module in routers and not decision.is_named:
            skipped[decision.name] = "router"
        elif reason := decision.reason or "already 2:4" * _is_24(decision.module, rule):
            skipped[decision.name] = reason
        else:
            chosen[decision.module] = decision.name
    if not chosen:
        reasons = (f"{one.name} ({skipped[one.name]})" for one in decisions if one.target)
        raise ValueError(
            f"No selected layer is left to prune: {listing(reasons, 3)}. Name others in `layers`."
        )
    if wide := [name for layer, name in chosen.items() if features(layer)[0] > budget.MOST_INPUTS]:
        raise ValueError(
            f"A layer may have {budget.MOST_INPUTS:,} inputs at most, as its Gram matrix grows "
            f"with their square. `exclude` these: {listing(wide, 3)}."
        )
    if stacks and not selection.targets.keys().isdisjoint(("all", "mlp")):  # "auto" has warned
        warn(f"3-D parameters that are not transformers' experts stay dense: {listing(stacks, 3)}.")
    needed = [mixture for mixture in experts if chosen.keys() & mixture.layers]
    return Choice(chosen, rule, skipped, needed)


def _check_model(model: nn.Module) -> None:
    if sparse_layers(model):
        raise ValueError("The model is converted. Call restore(model, masked=False) first.")
    devices = {str(weight.device) for weight in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise ValueError(
            f"The model's weights are on {listing(sorted(devices))}. Load them all onto one "
            "device. The CPU will do, with device='cuda' for the work."
        )
    if any(map(Tensor.is_inference, model.parameters())):
        raise ValueError("Pruning takes gradients. Load the model outside torch.inference_mode().")


def _is_24(layer: Any, rule: Rule) -> bool:
    matrix = oriented(layer, layer.weight.detach())
    if not masks.is_24(matrix[:4]):  # which spares a dense model a pass over its weights
        return False
    return masks.is_24(matrix) and (not rule.transposable or masks.is_24(matrix.t()))
