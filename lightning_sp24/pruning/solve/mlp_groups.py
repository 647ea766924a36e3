"""Which layers form each of a model's MLPs."""

from typing import NamedTuple

from torch import nn

from lightning_sp24.conversion import structure


class MlpLayers(NamedTuple):
    parent: nn.Module
    """The innermost module that holds all of the layers."""
    layers: list[nn.Module]


def find_mlps(model: nn.Module) -> list[MlpLayers]:
    unclaimed, mlps = structure.find_mlp_layers(model), []
    for parent in reversed(list(model.modules())):  # inner modules first
        near = (part for child in parent.children() for part in (child, *child.children()))
        if len(layers := [part for part in dict.fromkeys(near) if part in unclaimed]) > 1:
            unclaimed.difference_update(layers)
            mlps.append(MlpLayers(parent, layers))
    return mlps[::-1]
