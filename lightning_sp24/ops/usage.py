"""A record of what a layer really ran, which works from inside compiled graphs too."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.ops.batched import tally

FUSED = "fused"

_BY_TOKEN: weakref.WeakValueDictionary[int, "Usage"] = weakref.WeakValueDictionary()


class Usage:
    """What one layer has run. A compiled graph cannot update Python state, so it hands `token` to
    an operator, whose body runs outside the graph and finds this record by it.
    """

    measures_energy = False
    ran_dense_fp8 = False
    fusion = ""
    """`FUSED`, or why the layer's MLP runs layer by layer."""

    def __init__(self, device: torch.device) -> None:
        self.calls = 0
        self.backend: str | None = None
        self.energy: Tensor | None = None
        """Squared norms of the kept entries and of all entries, at the last measured call."""
        self._issue_token(device)

    @staticmethod
    def of(token: Tensor | None) -> "Usage | None":
        usage = _BY_TOKEN.get(id(token))
        return usage if usage is not None and usage.token is token else None

    def record_energy(self, input: Tensor, mask: Tensor) -> None:
        rows = torch.atleast_2d(input).flatten(0, -2)
        self.energy = tally([rows], [mask], [mask], self.backend or "reference")[0, 2:]

    def follow(self, device: torch.device) -> None:
        """Keep the token beside the weight: CUDA graphs accept no input from another device."""
        if self.token.device != device:
            self._issue_token(device)

    def _issue_token(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.token = torch.zeros(1, dtype=torch.uint8, device=device)
        _BY_TOKEN[id(self.token)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, measures_energy=False)
        self._issue_token(self.token.device)
