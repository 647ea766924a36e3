"""Finding the experts that transformers keeps in 3-D parameters, and whether we can run them."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.distributed import fsdp2, zero
from lightning_sp24.nn import routing
from lightning_sp24.nn.experts import SparseExperts, stack_of
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, gets_sorted_tokens, has_bias

_TRIAL_EXPERTS, _TRIAL_TOKENS, _TRIAL_WIDTH = 2, 4, 8
_TOLERANCE = 1e-3
_FOR_GPUS = ("auto", "deepgemm", "grouped_mm", "sonicmoe")
"""transformers' own implementations, which all compute the same. A user's need not."""


def stacks_of(module: nn.Module) -> tuple[Stack, ...]:
    """The first and the last projection, if this is a module of experts.

    Those in transformers' registry of expert implementations state their own layout.
    """
    if not ("is_transposed" in vars(module) or gets_sorted_tokens(module)):
        return ()
    names = routing.first_projection(module), LAST_PROJECTION
    are_stacks = all(_is_stack(module._parameters.get(it)) for it in names)
    return tuple(stack_of(module, it) for it in names if are_stacks)


def named_layers(
    model: nn.Module, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, and after each module of experts its stacks."""
    for prefix, module in model.named_modules(remove_duplicate=remove_duplicate):
        yield prefix, module
        for stack in stacks_of(module):
            yield f"{prefix}.{stack.attribute}".lstrip("."), stack


def find_stacks(model: nn.Module) -> Iterator[tuple[Stack, ...]]:
    """Those of each module of experts whose parameters are neither sharded nor tied."""
    owners = Counter(id(it) for module in model.modules() for it in module._parameters.values())
    for stacks in filter(None, map(stacks_of, model.modules())):
        if not any(is_sharded(it) or owners[id(it.weight)] > 1 for it in stacks):
            yield stacks


def is_sharded(stack: Stack) -> bool:
    return fsdp2.is_dtensor(stack.weight) or _is_flattened(stack.weight)


def sparse_stacks(model: nn.Module) -> dict[str, Stack]:
    """Those in which every expert is 2:4, by the names of their parameters."""
    sparse = {it for stacks in find_stacks(model) for it in stacks if _is_24(it.matrices)}
    return {name: it for name, it in named_layers(model) if isinstance(it, Stack) and it in sparse}


def obstacle(stack: Stack) -> str:
    """Why converting the stack would be wrong, as far as a look at its own module tells."""
    parent = stack.parent
    if "forward" in vars(parent):
        return "another tool has replaced their forward"
    if fsdp2.is_fsdp_class(type(parent)) and not fsdp2.is_fsdp_class(_class_before(parent)):
        return "they were converted before they were sharded"
    if stack.in_features % 4 or stack.out_features % 4:
        return "an expert's sides are not multiples of four"
    if not stack.weight.is_contiguous():
        return "their parameter is not contiguous"
    return ""


def trial_obstacle(parent: nn.Module) -> str:
    if is_understood(parent):
        return ""
    return f"{_dense_class(parent).__name__} may compute more than its layout says"


def is_understood(parent: nn.Module) -> bool:
    """By a trial run. A later transformers may give its experts steps that ours lack."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        try:
            return _passes_trial(_miniature(parent))
        except Exception:  # the model's own code, which may want other arguments
            return False


def _passes_trial(parent: Any) -> bool:
    first, last = stacks_of(parent)

    def project(stack: Stack, rows: Tensor, experts: Tensor) -> Tensor:
        y = (stack.matrices[experts] @ rows.unsqueeze(2)).squeeze(2)
        return y if stack.bias is None else y + stack.bias[experts]

    def mlp(rows: Tensor, groups: routing.Groups) -> Tensor:
        inner = routing.gate(parent, project(first, rows, groups.experts))
        return project(last, inner, groups.experts)

    call = [torch.randn(_TRIAL_EXPERTS * _TRIAL_TOKENS, first.in_features)]
    if not gets_sorted_tokens(parent):
        call += reversed(torch.rand(len(call[0]), _TRIAL_EXPERTS).sort())
    wanted, found = parent.forward(*call), routing.forward(parent, mlp, *call)
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())


def _miniature(parent: nn.Module) -> nn.Module:
    """Two narrow, random experts. So the trial costs nothing, and reads no sharded weight."""
    first, last = stacks_of(parent)
    inner = _TRIAL_WIDTH * first.out_features // last.in_features
    small: Any = _with_random_tensors(parent, skipped={first.attribute, last.attribute})
    for stack, outputs, inputs in (
        (first, inner, first.in_features),
        (last, last.out_features, _TRIAL_WIDTH),
    ):
        sides = (inputs, outputs) if stack.is_transposed else (outputs, inputs)
        weight = torch.randn(_TRIAL_EXPERTS, *sides) / inputs**0.5
        setattr(small, stack.attribute, nn.Parameter(weight))
        if has_bias(parent):
            setattr(small, stack.bias_attribute, nn.Parameter(torch.randn(_TRIAL_EXPERTS, outputs)))
    small.num_experts = _TRIAL_EXPERTS
    if getattr(vars(parent).get("config"), "_experts_implementation", None) in _FOR_GPUS:
        small.config = copy.deepcopy(small.config)
        small.config._experts_implementation = "batched_mm"  # which any device runs
    return small


def _with_random_tensors(module: nn.Module, skipped: set[str]) -> nn.Module:
    """A copy in training mode, with no hooks."""
    bare = object.__new__(_dense_class(module))
    vars(bare).update(vars(module))
    vars(bare).pop("sp24_stacks", None)
    nn.Module.__init__(bare)
    for name, tensor in (module._parameters | module._buffers).items():
        if name not in skipped:
            bare._buffers[name] = None if tensor is None else torch.rand(tensor.shape)
    for name, child in module._modules.items():
        bare._modules[name] = None if child is None else _with_random_tensors(child, set())
    return bare


def _dense_class(module: nn.Module) -> type[nn.Module]:
    return fsdp2.unsharded_class(_class_before(module))


def _class_before(module: nn.Module) -> type[nn.Module]:
    return module.dense_class if isinstance(module, SparseExperts) else type(module)


def _is_stack(weight: Any) -> bool:
    if not (type(weight) is nn.Parameter or fsdp2.is_dtensor(weight)):
        return False
    if not (weight.dim() == 3 or _is_flattened(weight)):
        return False
    return weight.is_floating_point() and weight.itemsize > 1  # a byte goes with a scale


def _is_flattened(weight: Tensor) -> bool:
    """By FSDP1 or ZeRO 3."""
    return hasattr(weight, "_fsdp_flattened") or zero.is_partitioned(weight)


def _is_24(matrices: Tensor) -> bool:
    return not matrices.is_meta and matrices.shape[2] > 2 and all(map(masks.is_24, matrices))
