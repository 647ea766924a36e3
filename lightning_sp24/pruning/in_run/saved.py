"""What a checkpoint holds of a calibration. It is part of the format that is promised for good."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_sp24.pruning.solve.layer_solver import gram_shape
from lightning_sp24.pruning.solve.mlp_samples import SAMPLE_DTYPE
from lightning_sp24.pruning.solve.statistics import OUTPUTS
from lightning_sp24.weights.saved import SavedLayer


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
    """The Gram matrices of stacks, and the number of tokens that each expert has seen."""
    calls: dict[str, int]
    """How many calls of an interrupted step the Gram matrices hold. The samples hold none."""

    def fits(self, layers: Mapping[str, SavedLayer]) -> bool:
        """Whether every tensor has a dtype and a shape that these layers could have given it."""
        features = {name: layer.in_features for name, layer in layers.items()}
        features |= {name + OUTPUTS: layer.out_features for name, layer in layers.items()}

        def all_fit(tensors: Mapping[str, Tensor], dtype: torch.dtype, dims: int) -> bool:
            return tensors.keys() <= features.keys() and all(
                isinstance(tensor, Tensor) and (tensor.dtype, tensor.dim()) == (dtype, dims)
                for tensor in tensors.values()
            )

        def gram_fits(name: str, gram: Tensor) -> bool:
            counts = self.stack_tokens.get(name.removesuffix(OUTPUTS), ())
            stacked = (len(counts),) * (gram.dim() - 3)
            # A stack is saved as one matrix, with its experts along either side.
            sizes = features[name], features[name] // max(len(counts), 1)
            width = max(gram.shape[-1], 1)
            return any(gram.shape == (*stacked, *gram_shape(size, width)) for size in sizes if size)

        grams = self.grams | self.stack_grams
        return (
            set(self.sources.values()) == self.grams.keys()
            and bool(self.widest or not grams)
            and all(isinstance(count, int) for count in self.calls.values())
            and all_fit(self.grams, torch.float32, 3)
            and all_fit(self.stack_grams, torch.float32, 4)
            and all_fit(self.stack_tokens, torch.int64, 1)
            and all_fit(self.samples, SAMPLE_DTYPE, 2)
            and all(rows.shape[1] == features[name] for name, rows in self.samples.items())
            and all(gram_fits(name, gram) for name, gram in grams.items())
        )
