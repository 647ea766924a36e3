"""Modules of stacked experts that hold only the packed form of their 2:4 weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends.grouped import SIDE_MULTIPLE, Routing
from lightning_sp24.core import function
from lightning_sp24.core.gemms import Gemm, Gemms
from lightning_sp24.core.operands import Cast
from lightning_sp24.core.plan import Facts, Request
from lightning_sp24.nn import block
from lightning_sp24.nn.experts import GroupedExperts, mixed_class
from lightning_sp24.nn.known_experts import recognise
from lightning_sp24.nn.packed_base import PackedModule
from lightning_sp24.rules import Rule
from lightning_sp24.serving import packed
from lightning_sp24.weights.stack import Stack

_GEMMS = Gemms(Gemm("weight", Rule.ROWWISE_ABS))
_CHILD = "packed_{}"
"""Not the stack's own name, by which adapters would take it for a layer."""


class StackMatrix(nn.Module):
    """A stack as [experts * out, in]. Packed, it moves, casts and is copied as any layer is."""

    def __init__(self, stack: Stack, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = stack.experts * stack.out_features, stack.in_features
        weight = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        self.weight = nn.Parameter(weight, stack.weight.requires_grad)
        self.attribute, self.experts, self.is_transposed = stack.attribute, stack.experts, False
        self.stack_shape, self.stack_is_transposed = stack.weight.shape, stack.is_transposed

    def state_dict(self, *_: Any, destination: Any = None, **__: Any) -> Any:
        """Nothing: its parent saves it as a stack."""
        return {} if destination is None else destination

    def facts(self: Any) -> Facts:
        shape = torch.Size((self.experts, self.out_features // self.experts, self.in_features))
        return shape, self.weight_dtype, self.packed.device, False

    def as_stack(self, matrix: Tensor) -> Tensor:
        matrices = matrix.unflatten(0, (self.experts, -1))
        return matrices.mT.contiguous() if self.stack_is_transposed else matrices


class PackedExperts(GroupedExperts, PackedModule):
    """In place of each stack it has a packed `StackMatrix`."""

    sp24_prefix = "Packed"
    sp24_parameters: list[str]
    """The names that it had, in their order."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if doubt := self._doubt():
            raise RuntimeError(f"Packed experts cannot run, as {doubt}. Call restore(model) first.")
        return self._forward_grouped("auto", True, *args, **kwargs)

    def unpack(self) -> None:
        make_unpacked(self)

    def matrices(self) -> dict[str, Any]:
        return {it.attribute: it for it in self._modules.values() if isinstance(it, StackMatrix)}

    def _multiply(
        self,
        names: Sequence[str],
        x: Tensor,
        scores: Tensor | None,
        sorting: Routing,
        activation: Activation | None = None,
    ) -> Tensor | None:
        matrices: list[Any] = [self._modules[_CHILD.format(name)] for name in names]
        for it in matrices:
            packed.check_dtype(x, it.weight_dtype)
        backend, is_eager = _backend_for(x.device), ops.is_eager(x)
        requests = [
            Request(_GEMMS, backend, False, False, False, matrix.facts(), None)
            for matrix in matrices
        ]
        plan = block.plan_for(x, requests, is_eager, activation, sorting, scores)
        if plan is None:
            return None
        is_native = plan.layers[0].backend == "native"
        rows = [matrix.packed if is_native else matrix._matrix() for matrix in matrices]
        casts, absent = [Cast(own, own) for own in rows], [None] * len(names)
        call: function.Call = absent, [Cast(), *casts], sorting, []
        run = function.eager if is_eager else function.traced
        return run(plan, call, x, scores, *absent, *absent)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if not all(isinstance(it, packed.PackedLayer) for it in self.matrices().values()):
            make_unpacked(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = dict.fromkeys(self.sp24_parameters)
        super()._save_to_state_dict(own, "", keep_vars)
        for name, it in self.matrices().items():  # on the CPU, where all of them have room
            own[name] = it.as_stack(it.dense_weight()).to("meta" if it.packed.is_meta else "cpu")
        destination.update({prefix + name: it for name, it in own.items() if it is not None})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, matrix in self.matrices().items():
            if (stack := state_dict.pop(prefix + name, None)) is None:
                continue
            if stack.shape == matrix.stack_shape:  # or else the matrix names the mismatch
                stack = (stack.mT if matrix.stack_is_transposed else stack).flatten(0, 1)
            state_dict[f"{prefix}{_CHILD.format(name)}.weight"] = stack
        super()._load_from_state_dict(state_dict, prefix, *args)


@torch.compiler.assume_constant_result
def _backend_for(device: torch.device) -> str:
    if obstacle := backends.grouped_obstacle("auto", device, (SIDE_MULTIPLE, SIDE_MULTIPLE)):
        packed.warn_of_unpacking(obstacle)
    return "reference" if backends.device_obstacle(device) else "auto"


def pack_stack(stack: Stack, values: Tensor) -> Tensor:
    """`values` are laid out as the stack's parameter is."""
    return packed.pack((values.mT if stack.is_transposed else values).detach().flatten(0, 1))


def adopt_packed(stacks: Mapping[Stack, Tensor], dtype: torch.dtype) -> None:
    """Both stacks of a module, each with what `pack_stack` made. Its class changes in place."""
    parent = next(iter(stacks)).parent
    parent.sp24_parameters = list(parent._parameters)
    for stack, storage in stacks.items():
        matrix = packed.adopt_packed(StackMatrix(stack, dtype), storage, dtype)
        del parent._parameters[stack.attribute]
        parent.add_module(_CHILD.format(stack.attribute), matrix)
    parent.sp24_known = recognise(parent)
    parent.__class__ = mixed_class(parent.__class__, PackedExperts)


def make_unpacked(parent: Any) -> None:
    parameters = dict(parent._parameters)
    for name, matrix in parent.matrices().items():
        if isinstance(matrix, packed.PackedLayer):
            matrix.unpack()
        weight = parent._modules.pop(_CHILD.format(name)).weight
        with torch.inference_mode(False):
            parameters[name] = nn.Parameter(matrix.as_stack(weight.detach()), weight.requires_grad)
    # In their first order, as an optimizer's saved state goes by position.
    parent._parameters = dict.fromkeys(parent.sp24_parameters) | parameters
    del parent.sp24_known, parent.sp24_parameters
    parent.__class__ = parent.dense_class
