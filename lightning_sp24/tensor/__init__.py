"""The 2:4 tensor subclass, its operations, and the functions that make one."""

# These fill in the subclass's table of operations.
from lightning_sp24.tensor import gemm, pointwise, views  # noqa: F401
from lightning_sp24.tensor.functions import sparsify24, sparsify24_like, sparsify24_ste
from lightning_sp24.tensor.subclass import Sparse24Tensor

__all__ = ["Sparse24Tensor", "sparsify24", "sparsify24_like", "sparsify24_ste"]
