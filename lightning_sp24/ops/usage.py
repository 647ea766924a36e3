"""A record of what a layer really ran, which works from inside compiled graphs too."""

import weakref
from typing import Any, Literal

import torch
from torch import Tensor

FUSED = "fused"

_BY_TOKEN: weakref.WeakValueDictionary[int, "Usage"] = weakref.WeakValueDictionary()


class Usage:
    """What one layer has run. A compiled graph cannot update Python state, so it hands `token` to
    an operator, whose body runs outside the graph and finds this record by it.
    """

    watched: Literal["input", "gradient"] | None = None
    """The operand whose `energy` the calls are to measure."""
    last_call: tuple[Any, int] | None = None
    """The plan of the layer's latest training call, and its number of rows."""
    ran_dense_fp8 = False
    fusion = ""
    """`FUSED`, or why the layer's MLP runs layer by layer."""

    def __init__(self, device: torch.device) -> None:
        self.calls = 0
        self.backend: str | None = None
        self.energy: Tensor | None = None
        """For each sampled token, the squared norms of the kept entries and of all entries."""
        self._issue_token(device)

    @staticmethod
    def of(token: Tensor | None) -> "Usage | None":
        # By its storage, since a tensor that was saved for backward comes back as another object.
        storage = None if token is None else token.untyped_storage()
        usage = _BY_TOKEN.get(id(storage))
        return usage if usage is not None and usage.token.untyped_storage() is storage else None

    def follow(self, device: torch.device) -> None:
        """Keep the token beside the weight: CUDA graphs accept no input from another device."""
        if self.token.device != device:
            self._issue_token(device)

    def _issue_token(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.token = torch.zeros(1, dtype=torch.uint8, device=device)
        _BY_TOKEN[id(self.token.untyped_storage())] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"watched": None, "last_call": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._issue_token(self.token.device)
