"""The differentiable functions that make a Sparse24Tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sp24 import backends, ops
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.rules import Rule, rule_for_algo
from lightning_sp24.tensor.subclass import FP8, Layout, Sparse24Tensor, as_dense, matrix_shape, pack

_KEEP_PACKED = tuple(f"{op}Backward" for op in ("View", "UnsafeView", "T", "Relu", "Gelu", "Silu"))


def sparsify24(
    x: Tensor, algo: str = "optimal", gradient: str = "sparse", backend: str = "auto"
) -> Sparse24Tensor:
    """Prune `x` to 2:4 and pack it in both orientations. Under autocast it takes that dtype.

    Args:
        x: A matrix, or a batch of rows whose leading axes are folded into one.
        algo: The rule that picks the kept entries.
        gradient: With M the mask and G the arriving gradient, "ste" passes back G, "dense" M * G,
            and "sparse" M * G packed, so that the GEMMs before `x` run on sparse tensor cores.
        backend: "auto", or one to force.
    """
    return select_and_pack(x, algo, _as_text(gradient), backend, 1.0, 1.0)


def sparsify24_ste(
    x: Tensor,
    algo: str = "optimal",
    backend: str = "auto",
    bw_mul0: float = 1.0,
    bw_mul1: float = 1.0,
) -> Sparse24Tensor:
    """`sparsify24` with the gradient `bw_mul1 * M * G + bw_mul0 * (1 - M) * G`."""
    return select_and_pack(x, algo, "ste", backend, bw_mul1, bw_mul0)


def sparsify24_like(
    x: Tensor,
    pattern: Sparse24Tensor,
    gradient: str = "sparse",
    backend: str = "auto",
    out_dense: bool = False,
) -> Tensor:
    """`x` under the mask of `pattern`, which may be a transposed one.

    The result is a Sparse24Tensor, or an ordinary tensor with `out_dense` or `backend="dense"`.
    With "auto", it takes the backend that was asked of `pattern`.
    """
    out_dense = out_dense or backend == "dense"
    backend = "auto" if backend == "dense" else backend
    return follow_mask(x, pattern, _as_text(gradient), backend, out_dense, 1.0, 1.0)


def _as_text(gradient: str) -> str:
    """The gradient mode as a plain string, since a graph takes no enums as arguments."""
    return gradient.value if isinstance(gradient, GradientMode) else gradient


# Dynamo takes these two whole, and the next stage traces through them and the subclass.
@torch.compiler.allow_in_graph
def select_and_pack(
    x: Tensor, algo: str, gradient: str, backend: str, kept: float, pruned: float
) -> Sparse24Tensor:
    rule, requested = rule_for_algo(algo), backends.parse(backend)
    plan = _Plan(rule.transposable, False, requested, GradientMode.parse(gradient), kept, pruned)
    return _Sparsify.apply(_checked(x), rule, plan, False)


@torch.compiler.allow_in_graph
def follow_mask(
    x: Tensor,
    pattern: Tensor,
    gradient: str,
    backend: str,
    out_dense: bool,
    kept: float,
    pruned: float,
) -> Any:
    if not isinstance(pattern, Sparse24Tensor):
        raise TypeError(f"`pattern` must be a Sparse24Tensor, not a {type(pattern).__name__}.")
    x = _checked(x)
    if (x.shape, x.device) != (pattern.shape, pattern.device):
        raise ValueError(
            f"`x` is {tuple(x.shape)} on {x.device}, but `pattern` is {tuple(pattern.shape)} on "
            f"{pattern.device}."
        )
    requested = pattern.format.requested if backend == "auto" else backends.parse(backend)
    backends.check_device(requested, x.device)
    transposable, mode = pattern.packed_columns is not None, GradientMode.parse(gradient)
    plan = _Plan(transposable, pattern.format.transposed, requested, mode, kept, pruned)
    return _Sparsify.apply(x, pattern.compact_mask, plan, out_dense)


def _checked(x: Tensor) -> Tensor:
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    if not is_float or (x.itemsize == 1 and x.dtype != FP8):
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"Only floating-point tensors (of FP8, e4m3) can be sparsified, not {kind}."
        )
    if x.dim() < 2:
        raise ValueError(f"A 2:4 tensor has two axes or more, not shape {tuple(x.shape)}.")
    return x.to_dense() if isinstance(x, Sparse24Tensor) else x


class _Plan(NamedTuple):
    transposable: bool
    transposed: bool
    requested: str
    gradient: GradientMode
    kept: float
    pruned: float

    def pack(
        self, dense: Tensor, dtype: torch.dtype, keep: Rule | Tensor, is_gradient: bool = False
    ) -> Sparse24Tensor:
        layout = Layout(dtype, self.requested, transposed=self.transposed, is_gradient=is_gradient)
        return pack(dense, keep, layout, self.transposable)

    def multiply(self, dense: Tensor, mask: Tensor, kept: float, pruned: float) -> Tensor:
        if dense.dtype == FP8:
            return self.multiply(dense.float(), mask, kept, pruned).to(FP8)
        if self.transposed:
            return ops.apply_mask(dense.t(), mask, self.requested, kept, pruned).t()
        matrix = dense.reshape(matrix_shape(dense.shape))
        return ops.apply_mask(matrix, mask, self.requested, kept, pruned).reshape(dense.shape)


class _Sparsify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Rule | Tensor, plan: _Plan, out_dense: bool) -> Tensor:
        ctx.plan, ctx.dtype, ctx.takes_packed = plan, x.dtype, _takes_packed_gradient(x)
        if out_dense and isinstance(keep, Tensor):
            ctx.save_for_backward(keep)
            return plan.multiply(x, keep, 1.0, 0.0).detach()
        result = plan.pack(x, ops.autocast_dtype(x), keep)
        ctx.save_for_backward(result.compact_mask)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("sparsify24 has no second derivative, so create_graph=True fails.")
        return _pass_back(ctx, grad), None, None, None


def _takes_packed_gradient(x: Tensor) -> bool:
    """Whether `x` may get a packed gradient. A leaf may not. A compiled graph cannot return one,
    so there a GEMM has to take it first.
    """
    if ops.is_eager(x):
        return not (x if x._base is None else x._base).is_leaf
    node = x.grad_fn
    while node is not None and node.name().startswith(_KEEP_PACKED):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("MmBackward", "AddmmBackward"))


def _pass_back(ctx: Any, grad: Tensor) -> Tensor:
    plan, (mask,) = ctx.plan, ctx.saved_tensors
    may_be_packed = ctx.takes_packed and grad.dtype == ctx.dtype  # a cast would unpack it
    if (plan.kept, plan.pruned) != (1, 1):
        return plan.multiply(as_dense(grad), mask, plan.kept, plan.pruned)
    is_masked_already = (
        isinstance(grad, Sparse24Tensor)
        and grad.compact_mask is mask
        and grad.format.transposed == plan.transposed
    )
    if is_masked_already or plan.gradient is GradientMode.STE:
        return grad if may_be_packed else as_dense(grad)
    # A gradient that arrives packed stays so in every mode.
    if may_be_packed and (plan.gradient is GradientMode.SPARSE or isinstance(grad, Sparse24Tensor)):
        return plan.pack(as_dense(grad), grad.dtype, mask, is_gradient=True)
    return plan.multiply(as_dense(grad), mask, 1.0, 0.0)
