"""What xformers and torchao have in common, and this package does otherwise."""

from torch import Tensor

from lightning_sp24.errors import check_choice
from lightning_sp24.rules import rule_for_algo
from lightning_sp24.tensor import Sparse24Tensor
from lightning_sp24.tensor.functions import follow_mask, select_and_pack

# Their code names a library because each lacks something, such as a bias or a kernel for Hopper.
# Ours lack neither, and "auto" also runs where there is no GPU.
_THEIR_BACKENDS = ("", "cutlass", "cusparselt")


def our_backend(backend: str) -> str:
    check_choice("backend", backend, (*_THEIR_BACKENDS, "auto", "native", "reference"))
    return "auto" if backend in _THEIR_BACKENDS else backend


def sparsify(
    x: Tensor, algo: str, gradient: str, backend: str, kept: float, pruned: float
) -> Sparse24Tensor:
    """A tensor that is 2:4 already keeps its mask. Ranked again by signed value, its zeros would
    displace its negative entries.
    """
    if isinstance(x, Sparse24Tensor):
        rule_for_algo(algo)
        return follow_mask(x, x, gradient, our_backend(backend), False, kept, pruned)
    return select_and_pack(x, algo, gradient, our_backend(backend), kept, pruned)
