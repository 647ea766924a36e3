"""The tensor subclass: its state and the ways out of it. Other modules register its operations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_sp24 import backends, masks, ops
from lightning_sp24.internals.pytorch import tree_leaves, tree_map_only
from lightning_sp24.rules import Rule
from lightning_sp24.tensor import batching

FP8 = torch.float8_e4m3fn
_SAVED_FORMAT = 1
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_HANDLERS: dict[str, Callable[..., Any]] = {}
# Autograd detaches or copies a gradient to store it in `.grad`, which is where it must turn dense.
_UNPACK_GRADIENTS = {"detach", "clone", "_to_copy"}


class Unsupported(NotImplementedError, ValueError):
    """Raised by a handler, with the reason why it cannot take these arguments.

    Code written for xformers or torchao catches a ValueError for operands that do not fit.
    """


class Layout(NamedTuple):
    dtype: torch.dtype
    requested: str
    """The backend that the user asked for."""
    backend: str = ""
    """The backend that holds the values, which `pack` chooses."""
    transposed: bool = False
    """Whether the tensor is the transpose of the stored matrix."""
    is_gradient: bool = False
    """A packed gradient turns dense, rather than raising, where the operation it flows into needs
    that. The user did not write that operation, and a parameter's `.grad` has to be ordinary.
    """


class Sparse24Tensor(Tensor):
    """A 2:4 sparse tensor, made by `sparsify24`. It holds both packed orientations and the mask.

    With more than two axes, the leading ones are folded into the rows of the matrix.
    """

    packed_rows: Tensor
    packed_columns: Tensor | None  # None under a mask that is 2:4 along rows only
    compact_mask: Tensor
    format: Layout

    def __new__(
        cls,
        shape: Sequence[int],
        packed_rows: Tensor,
        packed_columns: Tensor | None,
        compact_mask: Tensor,
        format: Layout,
    ) -> "Sparse24Tensor":
        strides = (1, torch.sym_max(shape[0], 1)) if format.transposed else None
        tensor = Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=format.dtype, device=packed_rows.device
        )
        tensor.packed_rows, tensor.packed_columns = packed_rows, packed_columns
        tensor.compact_mask, tensor.format = compact_mask, format
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    # ---- Public methods ----

    def to_dense(self) -> Tensor:  # type: ignore[override]
        """An ordinary tensor with zeros in the pruned places. Gradients pass through it."""
        return _ToDense.apply(self)

    def mask(self) -> Tensor:
        """A boolean tensor that is True at the kept entries."""
        kept = masks.expand(self.compact_mask, *stored_shape(self))
        return kept.t() if self.format.transposed else kept.reshape(self.shape)

    def indices(self) -> Tensor:
        """Where `values()` lie along the last axis: two ascending positions in each group of four.

        A group that keeps fewer than two entries names pruned positions for the rest.
        """
        if self.format.transposed and self.packed_columns is None:
            raise NotImplementedError(
                "This is the transpose of a row-wise mask, so its rows are not 2:4. "
                "Call values() and indices() on its t()."
            )
        return _slots(self.mask())

    def values(self) -> Tensor:
        """The stored values: `to_dense().gather(-1, indices())`."""
        return _gather(self.to_dense(), self.indices())

    def to_semi_structured(self) -> Tensor:
        """The same matrix as a `torch.sparse.SparseSemiStructuredTensor`, outside autograd."""
        if self.format.transposed and self.packed_columns is None:
            raise NotImplementedError("The transpose of a row-wise mask is not 2:4 along its rows.")
        return torch.sparse.to_sparse_semi_structured(unpacked(self).contiguous())

    @staticmethod
    def from_semi_structured(tensor: Tensor, backend: str = "auto") -> "Sparse24Tensor":
        """A `torch.sparse.SparseSemiStructuredTensor`, under the mask of its non-zeros."""
        if not isinstance(tensor, torch.sparse.SparseSemiStructuredTensor):
            raise TypeError(
                f"Expected a SparseSemiStructuredTensor, not a {type(tensor).__name__}. "
                "Use sparsify24 for a dense tensor."
            )
        if tensor.packed is None:  # torch can only multiply by the orientation that it packed
            flipped: Any = Sparse24Tensor.from_semi_structured(tensor.t(), backend).t()
            return flipped
        dense = _densify_semi_structured(tensor)
        mask = masks.compress(dense.float() != 0)
        if not ((pattern := masks.pattern_of(mask)) and dense.float().isfinite().all()):
            raise ValueError(
                "torch cannot unpack a SparseSemiStructuredTensor that holds NaN or infinity. "
                "Call sparsify24 on the dense tensor that it was made from."
            )
        layout = Layout(dense.dtype, backends.parse(backend))
        return pack(dense, mask, layout, pattern == "transposable")

    def __repr__(self) -> str:  # type: ignore[override]
        pattern = "rowwise" if self.packed_columns is None else "transposable"
        facts = (
            f"shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"pattern={pattern!r}{', transposed=True' * self.format.transposed}, "
            f"backend={self.format.backend!r}{', requires_grad=True' * self.requires_grad}"
        )
        if not ops.is_eager(self.packed_rows) or self.is_meta:
            return f"Sparse24Tensor({facts})"
        return f"Sparse24Tensor({facts}) of\n{unpacked(self)}"

    # ---- Protocols ----

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Values and mask, which are the same on every device and in every version."""
        stored = unpacked(self).t() if self.format.transposed else unpacked(self)
        kept = masks.expand(self.compact_mask, *stored_shape(self))
        saved = {
            "format": _SAVED_FORMAT,
            "shape": tuple(self.shape),
            "values": _gather(stored.reshape(kept.shape), _slots(kept)),
            "mask": self.compact_mask,
            "transposable": self.packed_columns is not None,
            "transposed": self.format.transposed,
            "requires_grad": self.requires_grad,
        }
        return _load, (saved,)

    def __tensor_flatten__(self) -> tuple[list[str], Layout]:
        columns = [] if self.packed_columns is None else ["packed_columns"]
        return ["packed_rows", *columns, "compact_mask"], self.format

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], format: Layout, size: Sequence[int], stride: Sequence[int]
    ) -> "Sparse24Tensor":
        parts = inner["packed_rows"], inner.get("packed_columns"), inner["compact_mask"]
        return Sparse24Tensor(size, *parts, format)

    def __coerce_same_metadata_as_tangent__(
        self, expected: Layout | None, expected_type: type | None = None
    ) -> Tensor | None:
        """A packed gradient enters a compiled backward pass that guessed another form for it."""
        if expected is None:
            return unpacked(self)
        if expected != self.format._replace(is_gradient=expected.is_gradient):
            return None
        parts = self.packed_rows, self.packed_columns, self.compact_mask
        return Sparse24Tensor(self.shape, *parts, expected)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func == _SET_DATA:
            raise NotImplementedError("A Sparse24Tensor's .data cannot be set. Make a new tensor.")
        with torch._C.DisableTorchFunctionSubclass():
            return (func if "out" in kwargs else batching.FOLDED.get(func, func))(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        sparse = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Sparse24Tensor)]
        has_gradient = any(tensor.format.is_gradient for tensor in sparse)
        name, reason = func.name().removeprefix("aten::"), "it has no 2:4 form"
        if name in _HANDLERS and not (has_gradient and name in _UNPACK_GRADIENTS):
            try:
                return _HANDLERS[name](func, *args, **kwargs)
            except Unsupported as refusal:
                reason = str(refusal)
        elif name not in _HANDLERS and func._can_decompose():  # inference mode skips autograd's
            return func.decompose(*args, **kwargs)

        writes_to_sparse = func._schema.is_mutable and isinstance(args[0], Sparse24Tensor)
        if has_gradient and not writes_to_sparse:
            args, kwargs = tree_map_only(Sparse24Tensor, _unpack_gradient, (args, kwargs))
            return func(*args, **kwargs)
        raise (Unsupported if name in _HANDLERS else NotImplementedError)(
            f"Sparse24Tensor does not support {func} here: {reason}. Call .to_dense() on it first."
        )


def implements(*overloads: str) -> Callable[[_Handler], _Handler]:
    """Register a handler for these overloads of aten. It gets the overload and its arguments."""

    def register(handler: _Handler) -> _Handler:
        for overload in overloads:
            assert overload not in _HANDLERS, f"{overload} is registered twice"
            _HANDLERS[overload] = handler
        return handler

    return register


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def stored_shape(tensor: Sparse24Tensor) -> tuple[int, int]:
    rows, cols = matrix_shape(tensor.shape)
    return (cols, rows) if tensor.format.transposed else (rows, cols)


def pack(dense: Tensor, keep: Rule | Tensor, layout: Layout, transposable: bool) -> Sparse24Tensor:
    """Prune by a rule or under a compact mask, which in a transposed layout is `dense.t()`'s."""
    dtype, is_fp8 = layout.dtype, layout.dtype == FP8
    source, compute = (torch.bfloat16,) * 2 if is_fp8 else (dense.dtype, dtype)
    backend = backends.for_gemms(layout.requested, dense.device, source, compute, is_fp8)
    if is_fp8 and backend == "cusparselt":
        raise ValueError("An FP8 Sparse24Tensor needs our own kernels. Use backend='auto'.")
    matrix = dense.t() if layout.transposed else dense.reshape(matrix_shape(dense.shape))
    if is_fp8 and isinstance(keep, Rule):
        keep = ops.select_mask(matrix.bfloat16(), keep, backend)
    matrix = matrix.to(FP8) if is_fp8 else matrix
    rows, columns, mask = ops.sparsify(matrix, dtype, keep, backend, columns=transposable)
    assert rows is not None
    return Sparse24Tensor(dense.shape, rows, columns, mask, layout._replace(backend=backend))


def pack_like(
    dense: Tensor, pattern: Sparse24Tensor, requested: str, is_gradient: bool = False
) -> Sparse24Tensor:
    """Pack `dense` in its own dtype, under the mask of `pattern` and in its orientations."""
    layout = Layout(dense.dtype, requested, "", pattern.format.transposed, is_gradient)
    mask = pattern.compact_mask.to(dense.device)
    return pack(dense, mask, layout, pattern.packed_columns is not None)


def unpacked(tensor: Sparse24Tensor) -> Tensor:
    """The dense form, with the tensor's own strides, outside autograd."""
    dtype, backend = tensor.format.dtype, tensor.format.backend
    stored = ops.unpack(tensor.packed_rows, *stored_shape(tensor), dtype, backend)
    if tensor.format.transposed:
        return stored.t()
    return stored if tensor.dim() == 2 else torch.ops.aten._unsafe_view(stored, tensor.shape)


def as_dense(tensor: Tensor) -> Tensor:
    return unpacked(tensor) if isinstance(tensor, Sparse24Tensor) else tensor


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Sparse24Tensor) -> Tensor:
        return unpacked(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # A gradient that is packed downstream has another mask, so it must not pass as ours.
        return as_dense(grad)


def _unpack_gradient(tensor: Sparse24Tensor) -> Tensor:
    return unpacked(tensor) if tensor.format.is_gradient else tensor


def _slots(kept: Tensor) -> Tensor:
    cols, groups = kept.shape[-1], masks.in_groups(kept)
    within = (~groups).to(torch.uint8).argsort(dim=-1, stable=True)[..., :2].sort().values
    positions = within + torch.arange(0, cols, 4, device=kept.device).unsqueeze(1)
    return positions.flatten(-2)[..., : cols // 4 * 2 + min(cols % 4, 2)]


def _gather(dense: Tensor, positions: Tensor) -> Tensor:
    if dense.dtype == FP8:  # torch has no FP8 gather
        return dense.float().gather(-1, positions).to(FP8)
    return dense.gather(-1, positions)


def _densify_semi_structured(tensor: Any) -> Tensor:
    if tensor.dtype == FP8:
        identity = torch.eye(tensor.shape[1], device=tensor.device).to(FP8).t()
        return torch._cslt_sparse_mm(tensor.packed, identity, out_dtype=torch.bfloat16).to(FP8)
    if not tensor.dtype.is_floating_point:
        raise TypeError(f"Sparse24Tensor holds floating-point values, not {tensor.dtype}.")
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        return tensor.to_dense()


def _load(saved: dict[str, Any]) -> Sparse24Tensor:
    """Saved files refer to this function by name, so it must not move."""
    if saved["format"] > _SAVED_FORMAT:
        raise ValueError("This Sparse24Tensor was saved by a newer lightning_sp24. Upgrade it.")
    values, shape, transposed = saved["values"], saved["shape"], saved["transposed"]
    rows, cols = matrix_shape(shape)[:: -1 if transposed else 1]
    kept = masks.expand(saved["mask"], rows, cols)
    wide = values.float() if values.dtype == FP8 else values
    stored = wide.new_zeros(rows, cols).scatter(1, _slots(kept), wide)
    dense = stored.t() if transposed else stored.view(shape)
    layout = Layout(values.dtype, "auto", transposed=transposed)
    tensor = pack(dense, saved["mask"], layout, saved["transposable"])
    tensor.requires_grad_(saved["requires_grad"])
    return tensor


torch.serialization.add_safe_globals([_load])
