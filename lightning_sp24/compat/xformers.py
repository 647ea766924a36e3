"""The names and defaults of `xformers.ops.sp24`. The default rule ranks by signed value."""

from torch import Tensor

from lightning_sp24 import tensor
from lightning_sp24.compat._shared import our_backend, sparsify
from lightning_sp24.tensor import Sparse24Tensor

__all__ = [
    "BACKEND_CUSPARSELT",
    "BACKEND_CUTLASS",
    "BACKEND_DENSE",
    "GRADIENT_DENSE",
    "GRADIENT_SP24",
    "GRADIENT_STE",
    "Sparse24Tensor",
    "Sparse24TensorCuSparseLt",
    "Sparse24TensorCutlass",
    "sparsify24",
    "sparsify24_like",
    "sparsify24_ste",
]

GRADIENT_SP24 = "24sparse"
GRADIENT_DENSE = "24dense"
GRADIENT_STE = "ste"

BACKEND_CUTLASS = "cutlass"
BACKEND_CUSPARSELT = "cusparselt"
BACKEND_DENSE = "dense"

# One class serves every backend.
Sparse24TensorCutlass = Sparse24TensorCuSparseLt = Sparse24Tensor


def sparsify24(
    x: Tensor, algo: str = "", gradient: str = GRADIENT_SP24, backend: str = BACKEND_CUTLASS
) -> Sparse24Tensor:
    """`lightning_sp24.sparsify24`, greedy by signed value unless `algo` says otherwise."""
    return sparsify(x, algo, gradient, backend, 1.0, 1.0)


def sparsify24_ste(
    x: Tensor,
    algo: str = "",
    backend: str = BACKEND_CUTLASS,
    bw_mul0: float = 1.0,
    bw_mul1: float = 1.0,
) -> Sparse24Tensor:
    """Passes the gradient back times `bw_mul0` at pruned entries and `bw_mul1` at kept ones."""
    return sparsify(x, algo, GRADIENT_STE, backend, bw_mul1, bw_mul0)


def sparsify24_like(
    x: Tensor,
    pattern: Sparse24Tensor,
    gradient: str = GRADIENT_SP24,
    backend: str = "",
    out_dense: bool | None = None,
) -> Tensor:
    """`x` under the mask of `pattern`. `out_dense` or `BACKEND_DENSE` gives an ordinary tensor."""
    backend = backend if backend == BACKEND_DENSE else our_backend(backend)
    return tensor.sparsify24_like(x, pattern, gradient, backend, bool(out_dense))


def _has_cusparseLt() -> bool:
    """Callers ask this before they pass `BACKEND_CUSPARSELT`, which always works here."""
    return True


def _storage_attribute(name: str) -> property:
    def refuse(self: Sparse24Tensor) -> Tensor:
        raise AttributeError(
            f"`{name}` is in the layout of xformers' kernels, which lightning_sp24 does not use. "
            "Read the pattern with mask() or indices(), and apply it with sparsify24_like."
        )

    return property(refuse)


# Added on import, so that the class has these names only for those who ask for them.
for _name, _member in {
    "_sp24_to_dense": Sparse24Tensor.to_dense,
    "packed": property(lambda self: self.values()),
    "packed_t": property(lambda self: self.t().values()),
    **{name: _storage_attribute(name) for name in ("meta", "meta_t", "threads_masks")},
}.items():
    setattr(Sparse24Tensor, _name, _member)
