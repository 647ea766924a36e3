"""What a checkpoint holds of a calibration. It is part of the format that is promised for good."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_sp24.pruning.layer_solver import gram_shape
from lightning_sp24.weights.saved import SavedLayer

OUTPUTS = ":outputs"
"""Added to a layer's name, it names the Gram matrix of its output gradients."""
SAMPLE_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class SavedCalibration:
    """What has been collected by a run that has yet to prune."""

    steps: int
    widest: int | None
    sources: dict[str, str]
    grams: dict[str, Tensor]
    samples: dict[str, Tensor]
    """Inputs of each MLP that is to be refitted, by the name of its first layer."""
    stack_grams: dict[str, Tensor]
    stack_tokens: dict[str, Tensor]
    """For each stack, the Gram matrices of its experts' inputs, and their numbers of tokens."""

    def fits(self, layers: Mapping[str, SavedLayer]) -> bool:
        features = {name: it.in_features for name, it in layers.items()}
        features |= {name + OUTPUTS: it.out_features for name, it in layers.items()}
        if not set(self.sources.values()) == self.grams.keys() <= features.keys():
            return False
        if not self.stack_grams.keys() == self.stack_tokens.keys() <= layers.keys():
            return False
        if not all(self._stack_fits(name, layers[name]) for name in self.stack_grams):
            return False
        samples_fit = all(
            isinstance(rows, Tensor)
            and rows.dtype == SAMPLE_DTYPE
            and rows.shape[1:] == (features.get(name),)
            for name, rows in self.samples.items()
        )
        return samples_fit and all(
            isinstance(gram, Tensor)
            and gram.dtype == torch.float32
            and self.widest
            and gram.shape == gram_shape(features[name], self.widest, name.endswith(OUTPUTS))
            for name, gram in self.grams.items()
        )

    def _stack_fits(self, name: str, layer: SavedLayer) -> bool:
        gram, tokens = self.stack_grams[name], self.stack_tokens[name]
        if not (isinstance(gram, Tensor) and isinstance(tokens, Tensor) and self.widest):
            return False
        experts = max(tokens.numel(), 1)
        either_way = (layer.in_features, max(layer.in_features // experts, 1))
        return (gram.dtype, tokens.dtype, tokens.dim()) == (torch.float32, torch.int64, 1) and any(
            gram.shape == (experts, *gram_shape(inputs, self.widest)) for inputs in either_way
        )
