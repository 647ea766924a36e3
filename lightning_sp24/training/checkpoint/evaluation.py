"""Evaluating a checkpoint without a run."""

from torch import nn

from lightning_sp24.conversion import structure
from lightning_sp24.conversion.convert import Converter, set_sparsity
from lightning_sp24.conversion.selection import Decision
from lightning_sp24.errors import listing
from lightning_sp24.training.checkpoint.format import CheckpointError, SavedRun


def restore_sparse_activations(model: nn.Module, saved: SavedRun, converter: Converter) -> None:
    """Converts the layers whose inputs the saved run pruned. Masked weights need nothing."""
    wanted = {name: layer for name, layer in saved.layers.items() if layer.target == "activation"}
    modules = {structure.clean_name(name): module for name, module in model.named_modules()}
    if missing := [name for name in wanted if name not in modules]:
        raise CheckpointError(
            f"This checkpoint prunes the inputs of layers that the model lacks: {listing(missing)}."
        )
    if wanted:
        converter.apply(model, [Decision(name, modules[name], "activation") for name in wanted])
    for name, layer in wanted.items():
        set_sparsity(modules[name], layer.enabled)
