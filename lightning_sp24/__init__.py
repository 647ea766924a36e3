"""Faster training with 2:4 sparsity. Importing this loads no trainer and starts no CUDA."""

from typing import TYPE_CHECKING

from lightning_sp24 import _released, callbacks  # noqa: F401
from lightning_sp24.conversion.convert import convert, restore, set_sparsity
from lightning_sp24.errors import Sparse24Warning
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn.linear import Sparse24ActivationLinear, Sparse24Linear
from lightning_sp24.pruning.lora import merge_lora
from lightning_sp24.recovery.prune import prune
from lightning_sp24.serving.inference import pack_for_inference
from lightning_sp24.serving.packed_file import load_packed, save_packed
from lightning_sp24.tensor import Sparse24Tensor, sparsify24, sparsify24_like, sparsify24_ste
from lightning_sp24.training.schedule import Phase
from lightning_sp24.training.session import Sparse24Session
from lightning_sp24.version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_sp24.callbacks import Sparse24Callback as Sparse24Callback
    from lightning_sp24.callbacks import Sparse24TrainerCallback as Sparse24TrainerCallback

# The callbacks are public too, but listing them would make `import *` need both trainers.
__all__ = [
    "GradientMode",
    "Phase",
    "Sparse24ActivationLinear",
    "Sparse24Linear",
    "Sparse24Session",
    "Sparse24Tensor",
    "Sparse24Warning",
    "convert",
    "load_packed",
    "merge_lora",
    "pack_for_inference",
    "prune",
    "restore",
    "save_packed",
    "set_sparsity",
    "sparsify24",
    "sparsify24_like",
    "sparsify24_ste",
]


def __getattr__(name: str) -> type:
    if name in callbacks.__all__:
        return getattr(callbacks, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
