"""The device table: which GEMMs each GPU architecture has, and whether their speed was measured.

Every entry has dense and 2:4 GEMMs in bf16 and fp16. Callers write `devices.architecture(...)`, so
that a test can force an entry by replacing that one function.
"""

import functools
from typing import NamedTuple

import torch


class Architecture(NamedTuple):
    name: str
    dense_fp8: bool = False
    """cuBLASLt's: e4m3 by e4m3 or e5m2, both along their rows, with a bias on 16-bit results."""
    sparse_fp8: bool = False
    sparse_fp32_result: bool = False
    """Whether a 2:4 GEMM can write fp32, as the gradient of an fp32 weight needs."""
    grouped: bool = False
    """Whether one GEMM, dense or 2:4, can multiply by a stack of experts."""
    is_measured: bool = False
    """Whether its 2:4 GEMMs were timed on such a card, and beat the dense ones."""


AMPERE = Architecture("Ampere")
ADA = Architecture("Ada", dense_fp8=True)
HOPPER = Architecture(
    "Hopper",
    dense_fp8=True,
    sparse_fp8=True,
    sparse_fp32_result=True,
    grouped=True,
    is_measured=True,
)
BLACKWELL = Architecture("Blackwell", dense_fp8=True)
_FROM_CAPABILITY = {(8, 0): AMPERE, (8, 9): ADA, (9, 0): HOPPER, (10, 0): BLACKWELL}


@functools.cache
def architecture(device: torch.device) -> Architecture:
    """The entry of an NVIDIA GPU of compute capability 8.0 or more. A newer one gets the last."""
    capability = torch.cuda.get_device_capability(device)
    return _FROM_CAPABILITY[max(first for first in _FROM_CAPABILITY if first <= capability)]
