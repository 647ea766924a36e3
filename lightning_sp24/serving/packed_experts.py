"""Modules of stacked experts that hold only the packed form of their 2:4 weights."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import backends, ops
from lightning_sp24.activations import Activation
from lightning_sp24.backends.grouped import SIDE_MULTIPLE
from lightning_sp24.core import function, portable
from lightning_sp24.core.gemms import Gemm, Gemms
from lightning_sp24.core.operands import Cast
from lightning_sp24.core.plan import Facts, Request
from lightning_sp24.nn import block, routing
from lightning_sp24.nn.experts import GroupedExperts
from lightning_sp24.nn.packed_base import PackedModule
from lightning_sp24.nn.routing import Call
from lightning_sp24.rules import Rule
from lightning_sp24.serving import packed, packed_gemm, row_scaling
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, gets_sorted_tokens, has_bias

_GEMMS = Gemms(Gemm("weight", Rule.ROWWISE_ABS))
_Operands = tuple[Tensor, Tensor, Tensor | None, int]
"""Tokens, a stack's storage, its scales, and the outputs of one expert."""
_CHILD = "packed_{}"
"""The name of a stack's matrix. By the stack's own name, adapters would take it for a layer."""


class StackMatrix(nn.Module):
    """A stack as [experts * out, in]. Packed, it moves, casts and is copied as any layer is."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.out_features, self.in_features = stack.experts * stack.out_features, stack.in_features
        self.weight = nn.Parameter(stack.matrices.flatten(0, 1), requires_grad=False)
        self.attribute, self.experts, self.is_transposed = stack.attribute, stack.experts, False
        self.stack_shape, self.stack_is_transposed = stack.weight.shape, stack.is_transposed

    def state_dict(self, *_: Any, destination: Any = None, **__: Any) -> Any:
        """Save nothing, as the parent module saves the matrix as a stack."""
        return {} if destination is None else destination

    def facts(self: Any) -> Facts:
        shape = torch.Size((self.experts, self.out_features // self.experts, self.in_features))
        return shape, self.weight_dtype, self.packed.device, False

    def operands(self: Any, x: Tensor) -> _Operands:
        """Raises unless the tokens fit, as the kernels would not."""
        outputs = self.out_features // self.experts
        return self.checked(x, outputs, None), self.packed, self.packed_scales, outputs

    def as_stack(self, matrix: Tensor) -> Tensor:
        matrices = matrix.unflatten(0, (self.experts, -1))
        return matrices.mT.contiguous() if self.stack_is_transposed else matrices


class PackedExperts(GroupedExperts, PackedModule):
    """A module of experts that has a packed `StackMatrix` in place of each stack."""

    sp24_prefix = "Packed"
    num_experts: int
    sp24_parameters: list[str]
    """The names of the parameters that the module had, in their order."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if doubt := self._doubt():
            raise RuntimeError(f"Packed experts cannot run, as {doubt}. Call restore(model) first.")
        if not (gets_sorted_tokens(self) or getattr(self, "has_post_expert_norm", False)):
            x, chosen, scores, _ = routing.read_routed(self, *args, **kwargs)
            # Few tokens seldom share an expert, and sorting them would take longer than the GEMMs.
            are_few = 0 < chosen.numel() <= max(self.num_experts // 2, chosen.shape[1])
            is_inference = not (torch.is_grad_enabled() or portable.is_needed())
            if are_few and is_inference and not _obstacle(x.device):
                return self._forward_by_choice(x, chosen, scores)
            args, kwargs = (x, chosen, scores), {}  # so that the scores are cast only once
        return self._forward_grouped("auto", True, *args, **kwargs)

    def _forward_by_choice(self, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """Streams an expert's matrices for each choice. An index that none has stands for none."""
        experts = chosen.long().clamp(0, self.num_experts - 1)

        def project(name: str, rows: Tensor) -> Tensor:
            matrix: Any = self._modules[_CHILD.format(name)]
            operands: _Operands = matrix.operands(rows)
            y = packed_gemm.matmul_chosen(*operands, experts.flatten())
            if has_bias(self):
                y = y + getattr(self, f"{name}_bias")[experts.flatten()].to(y.dtype)
            return y

        inner = project(routing.first_projection(self), x.repeat_interleave(chosen.shape[1], 0))
        y = project(LAST_PROJECTION, routing.gate(self, inner))
        weighted = y.unflatten(0, chosen.shape) * (scores * (experts == chosen)).unsqueeze(2)
        return weighted.sum(1).to(x.dtype)

    def unpack(self: Any) -> None:
        parameters = dict(self._parameters)
        for name, matrix in self.matrices().items():
            if isinstance(matrix, packed.PackedLayer):
                matrix.unpack()
            weight = self._modules.pop(_CHILD.format(name)).weight
            with torch.inference_mode(False):
                stack = matrix.as_stack(weight.detach())
                parameters[name] = nn.Parameter(stack, weight.requires_grad)
        # In their first order, as an optimizer's saved state goes by position.
        self._parameters = dict.fromkeys(self.sp24_parameters) | parameters
        del self.sp24_known, self.sp24_parameters
        self.__class__ = self.dense_class

    def matrices(self) -> dict[str, Any]:
        return {part.attribute: part for part in self.children() if isinstance(part, StackMatrix)}

    def _multiply(
        self, names: Sequence[str], call: Call, activation: Activation | None
    ) -> Tensor | None:
        x, scores, sorting, _ = call
        matrices: list[Any] = [self._modules[_CHILD.format(name)] for name in names]
        for matrix in matrices:
            packed.check_dtype(x, matrix.weight_dtype)
        if (first := matrices[0]).is_fp8:
            if activation is not None:  # each projection rounds its own input
                return None
            needs_grad = x.requires_grad and torch.is_grad_enabled()
            if not needs_grad and packed_gemm.has_kernels(x.device, True):
                operands: tuple[Tensor, Tensor, Tensor, int] = first.operands(x)
                return packed_gemm.matmul_fp8(*operands, None, None, sorting.ends)
            x = row_scaling.rounded(x)
        backend, is_eager = _backend_for(x.device, first.is_fp8), ops.is_eager(x)
        requests = [
            Request(_GEMMS, backend, False, False, False, matrix.facts(), None)
            for matrix in matrices
        ]
        plan = block.plan_for(x, requests, is_eager, activation, sorting, scores)
        if plan is None:
            return None
        is_native = plan.layers[0].backend == "native"
        weights = [matrix.packed if is_native else matrix._matrix() for matrix in matrices]
        casts, absent = [Cast(weight, weight) for weight in weights], [None] * len(names)
        constants: function.Call = absent, [Cast(), *casts], sorting, []
        run = function.eager if is_eager else function.traced
        return run(plan, constants, x, scores, *absent, *absent)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if not all(isinstance(matrix, packed.PackedLayer) for matrix in self.matrices().values()):
            self.unpack()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        entries: dict[str, Any] = dict.fromkeys(self.sp24_parameters)
        super()._save_to_state_dict(entries, "", keep_vars)
        for name, matrix in self.matrices().items():  # on the CPU, where all of them have room
            stack = matrix.as_stack(matrix.dense_weight())
            entries[name] = stack if stack.is_meta else stack.cpu()
        for name, entry in entries.items():
            if entry is not None:
                destination[prefix + name] = entry

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, matrix in self.matrices().items():
            if (stack := state_dict.pop(prefix + name, None)) is None:
                continue
            if stack.shape == matrix.stack_shape:  # or else the matrix names the mismatch
                stack = (stack.mT if matrix.stack_is_transposed else stack).flatten(0, 1)
            state_dict[f"{prefix}{_CHILD.format(name)}.weight"] = stack
        super()._load_from_state_dict(state_dict, prefix, *args)


@torch.compiler.assume_constant_result
def _obstacle(device: torch.device) -> str | None:
    return backends.grouped_obstacle("auto", device, (SIDE_MULTIPLE, SIDE_MULTIPLE))


@torch.compiler.assume_constant_result
def _backend_for(device: torch.device, fp8: bool) -> str:
    if (obstacle := _obstacle(device)) or fp8:
        packed_gemm.warn_of_unpacking(obstacle or "gradients pass through FP8 experts")
    return "reference" if fp8 or backends.device_obstacle(device) else "auto"


def make_packed(stacks: Sequence[Stack], fp8: bool) -> None:
    """Pack both stacks of a module of experts, whose class changes in place."""
    parent = stacks[0].parent
    matrices = [packed.make_packed(StackMatrix(stack), fp8) for stack in stacks]
    parent.sp24_parameters = list(parent._parameters)
    for stack, matrix in zip(stacks, matrices, strict=True):
        matrix.weight_requires_grad = parent._parameters.pop(stack.attribute).requires_grad
        parent.add_module(_CHILD.format(stack.attribute), matrix)
    PackedExperts.mix_into(parent)
