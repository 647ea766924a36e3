"""The two trainer callbacks. Each is imported on first use, so either trainer can be absent."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_sp24.callbacks.huggingface import Sparse24TrainerCallback
    from lightning_sp24.callbacks.lightning import Sparse24Callback

__all__ = ["Sparse24Callback", "Sparse24TrainerCallback"]

_MODULES = {"Sparse24Callback": "lightning", "Sparse24TrainerCallback": "huggingface"}


def __getattr__(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
