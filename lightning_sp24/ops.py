"""The operations on packed matrices, for eager code and for tracers.

Each is a registered operator, so that torch.compile, fake tensors and dispatch modes see it. Plain
eager calls skip the dispatcher, which costs more than the launch. None is differentiable: the
autograd functions above them own the gradients.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from lightning_sp24 import backends, masks
from lightning_sp24.backends import BACKENDS, native, reference
from lightning_sp24.backends.base import Packed
from lightning_sp24.rules import Rule
from lightning_sp24.usage import Usage

_PLAIN = (Tensor, torch.nn.Parameter)


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor holds real data and nothing is tracing or watching the operations."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in _PLAIN
        and not torch._C._len_torch_dispatch_stack()
    )


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply this tensor here."""
    device, dtype = tensor.device.type, tensor.dtype
    eligible = dtype.is_floating_point and dtype != torch.float64 and device != "meta"
    return (
        torch.get_autocast_dtype(device)
        if eligible and torch.is_autocast_enabled(device)
        else dtype
    )


def sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    keep: Rule | Tensor,
    backend: str,
    *,
    rows: bool = True,
    columns: bool = False,
    usage: Usage | None = None,
) -> Packed:
    """Prune by a rule or under a compact mask, cast to `dtype`, and pack the orientations named."""
    matrix = matrix.detach()
    if is_eager(matrix):
        return _sparsify(matrix, dtype, keep, backend, rows, columns, usage)
    rule, mask = (0, keep) if isinstance(keep, Tensor) else (keep.value, None)
    token = None if usage is None else usage.token
    results = torch.ops.lightning_sp24.sparsify(
        matrix, dtype, rule, mask, backend, rows, columns, token
    )
    return Packed(
        results[0] if rows else None,
        results[int(rows)] if columns else None,
        results[-1] if mask is None else mask,
    )


def select_mask(matrix: Tensor, rule: Rule, requested_backend: str) -> Tensor:
    backend = backends.for_masks(requested_backend, matrix.device, matrix.dtype)
    return sparsify(matrix, matrix.dtype, rule, backend, rows=False).mask


def unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype, backend: str) -> Tensor:
    run = _unpack if is_eager(storage) else torch.ops.lightning_sp24.unpack
    return run(storage, rows, cols, dtype, backend)


def matmul(
    storage: Tensor, rows: int, dense: Tensor, bias: Tensor | None, sparse_first: bool, backend: str
) -> Tensor:
    """With S the packed matrix: `S @ dense.T` if `sparse_first`, else `dense @ S.T`, plus bias."""
    run = _matmul if is_eager(dense) else torch.ops.lightning_sp24.matmul
    return run(storage, rows, dense, bias, sparse_first, backend)


def apply_mask(
    source: Tensor, mask: Tensor, backend: str, kept: float = 1.0, pruned: float = 0.0
) -> Tensor:
    """`source * (kept * M + pruned * (1 - M))`. A pruned infinity or NaN gives NaN."""
    run = _apply_mask if is_eager(source) else torch.ops.lightning_sp24.apply_mask
    return run(source, mask, backend, kept, pruned)


@torch.no_grad()
def apply_mask_(target: Tensor, mask: Tensor, backend: str) -> None:
    """Zero the pruned entries in place. Eager only."""
    _write_masked(target, target, mask, backend)


@torch.no_grad()
def add_masked_decay_(
    grad: Tensor, weight: Tensor, mask: Tensor, decay: float, backend: str
) -> None:
    """`grad += decay * (1 - M) * weight`. Eager only."""
    _write_masked(grad, grad, mask, backend, pruned=1.0, weight=weight.to(grad.dtype), decay=decay)


@torch.no_grad()
def energy(matrix: Tensor, mask: Tensor, backend: str) -> Tensor:
    """The squared norms of the kept entries and of all entries, as a tensor of two."""
    parts = apply_mask(matrix, mask, backend), matrix
    exact = torch.promote_types(matrix.dtype, torch.float32)
    # Row by row, because one long fp32 sum loses digits on the CPU.
    by_row = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=exact) for part in parts])
    return by_row.square().sum(1)


def _write_masked(
    out: Tensor,
    source: Tensor,
    mask: Tensor,
    backend: str,
    kept: float = 1.0,
    pruned: float = 0.0,
    weight: Tensor | None = None,
    decay: float = 0.0,
) -> None:
    _check_mask(mask, source)
    on_gpu = backends.for_masks(backend, source.device, source.dtype) == "native"
    (native if on_gpu else reference).apply_mask(source, mask, kept, pruned, weight, decay, out)


def _sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    keep: Rule | Tensor,
    backend: str,
    rows: bool,
    columns: bool,
    usage: Usage | None,
) -> Packed:
    if isinstance(keep, Tensor):
        _check_mask(keep, matrix)
    packed = BACKENDS[backend].sparsify(matrix, dtype, keep, rows, columns)
    if usage is not None:
        usage.record(backend)
        if usage.measure_energy:
            usage.energy = energy(matrix, packed.mask, backend)
    return packed


def _check_mask(mask: Tensor, matrix: Tensor) -> None:
    if mask.device != matrix.device or mask.shape != masks.compact_shape(*matrix.shape):
        raise ValueError(
            f"A mask of {tuple(mask.shape)} 4x4 tiles on {mask.device} does not fit a "
            f"{tuple(matrix.shape)} matrix on {matrix.device}."
        )


# ---- Registration ----

_LIBRARY = torch.library.Library("lightning_sp24", "FRAGMENT")
_Body = TypeVar("_Body", bound=Callable[..., object])


def operator(schema: str, fake: Callable[..., object]) -> Callable[[_Body], _Body]:
    """Register the decorated function as an operator's body on every device."""

    def register(body: _Body) -> _Body:
        name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, torch.no_grad()(body), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"lightning_sp24::{name}", fake, lib=_LIBRARY)
        return body

    return register


def _fake_sparsify(
    matrix: Tensor,
    dtype: torch.dtype,
    rule: int,
    mask: Tensor | None,
    backend: str,
    rows: bool,
    columns: bool,
    token: Tensor | None,
) -> list[Tensor]:
    height, width = matrix.shape
    shapes = [(height, width)] * rows + [(width, height)] * columns
    results = [BACKENDS[backend].empty_storage(matrix, *shape, dtype) for shape in shapes]
    if mask is None:
        results.append(matrix.new_empty(masks.compact_shape(height, width), dtype=torch.int16))
    return results


@operator(
    "sparsify(Tensor matrix, ScalarType dtype, int rule, Tensor? mask, str backend, bool rows, "
    "bool columns, Tensor? token) -> Tensor[]",
    _fake_sparsify,
)
def _sparsify_operator(
    matrix: Tensor,
    dtype: torch.dtype,
    rule: int,
    mask: Tensor | None,
    backend: str,
    rows: bool,
    columns: bool,
    token: Tensor | None,
) -> list[Tensor]:
    keep = Rule(rule) if mask is None else mask
    packed = _sparsify(matrix, dtype, keep, backend, rows, columns, Usage.of(token))
    results = [part for part in (packed if mask is None else packed[:2]) if part is not None]
    # The dense back ends' second orientation is a view, and an operator's results may not alias.
    if rows and columns and results[0].data_ptr() == results[1].data_ptr():
        results[1] = results[1].clone(memory_format=torch.contiguous_format)
    return [part.contiguous() for part in results]


@operator(
    "unpack(Tensor storage, SymInt rows, SymInt cols, ScalarType dtype, str backend) -> Tensor",
    lambda storage, rows, cols, dtype, backend: storage.new_empty((rows, cols), dtype=dtype),
)
def _unpack(storage: Tensor, rows: int, cols: int, dtype: torch.dtype, backend: str) -> Tensor:
    return BACKENDS[backend].unpack(storage, rows, cols, dtype)


@operator(
    "matmul(Tensor storage, SymInt rows, Tensor dense, Tensor? bias, bool sparse_first, "
    "str backend) -> Tensor",
    lambda storage, rows, dense, bias, sparse_first, backend: dense.new_empty(
        (rows, dense.shape[0]) if sparse_first else (dense.shape[0], rows)
    ),
)
def _matmul(
    storage: Tensor, rows: int, dense: Tensor, bias: Tensor | None, sparse_first: bool, backend: str
) -> Tensor:
    return BACKENDS[backend].matmul(storage, rows, dense, bias, sparse_first)


@operator(
    "apply_mask(Tensor source, Tensor mask, str backend, float kept, float pruned) -> Tensor",
    lambda source, mask, backend, kept, pruned: torch.empty_like(source),
)
def _apply_mask(source: Tensor, mask: Tensor, backend: str, kept: float, pruned: float) -> Tensor:
    out = torch.empty_like(source)
    _write_masked(out, source, mask, backend, kept, pruned)
    return out
