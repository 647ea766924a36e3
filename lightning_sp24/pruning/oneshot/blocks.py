"""Dividing a model into blocks, and running one of them on another device than the rest."""

import contextlib
import copy
import functools
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sp24.conversion import structure
from lightning_sp24.internals.pytorch import tree_map, tree_map_only
from lightning_sp24.patches import Patch

Forward = Callable[..., Any]
Staged = Mapping[Any, Tensor]
"""What to use in place of each layer's weight, or of each other parameter."""
_GEMMS = (F.linear, torch.addmm, torch.matmul)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Modules that hold every linear layer between them: repeated blocks, MLPs, single layers."""
    layers = _layers(model)
    is_one_mlp = len(layers) <= 3 and structure.find_mlp_layers(model) == set(layers)
    if structure.is_linear(model) or is_one_mlp:
        return [model]
    return list(dict.fromkeys(_blocks_inside(model)))


def _blocks_inside(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(_layers, module.children()):
        is_callable = type(child).forward is not nn.Module.forward
        is_listed = isinstance(module, nn.ModuleList)
        if is_callable and (is_listed or not any(map(_is_stack, child.modules()))):
            yield child
        else:
            yield from _blocks_inside(child)


def _is_stack(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return bool(_layers(module))
    kinds = Counter(type(child) for child in module.children() if len(_layers(child)) > 1)
    return max(kinds.values(), default=0) > 1


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(filter(structure.is_linear, module.modules()))


@contextlib.contextmanager
def placed(block: nn.Module, device: torch.device, staged: Staged) -> Iterator[None]:
    """Gives the block frozen tensors on `device`. Its parameters and buffers stay as they are."""
    with contextlib.ExitStack() as undo:
        undo.callback(_move_attributes, block, next(block.parameters()).device)
        for module in block.modules():
            registries: list[dict[str, Any]] = [module._parameters, module._buffers]
            for registry in registries:
                for name, tensor in registry.items():
                    if tensor is not None:
                        undo.callback(registry.__setitem__, name, tensor)
                        source = staged.get(module if name == "weight" else tensor, tensor)
                        registry[name] = source.detach().to(device)
        _move_attributes(block, device)
        yield


def _move_attributes(block: nn.Module, device: torch.device) -> None:
    """Moves the plain tensors, such as caches, which a call may add or replace."""
    for members in map(vars, block.modules()):
        tensors = (name for name, member in members.items() if torch.is_tensor(member))
        members |= {name: members[name].to(device) for name in tensors}


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Forward) -> Iterator[None]:
    """A call of a module becomes `handler(module, its forward, *args, **kwargs)`."""
    with contextlib.ExitStack() as undo:
        for module in modules:
            undo.callback(Patch(module, "forward", functools.partial(handler, module)).remove)
        yield


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Maps over a block's arguments or outputs, which may hold a tokenizer's `BatchEncoding`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):
            (leaf := copy.copy(leaf)).update(map_tensors(function, leaf.data))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return tree_map(visit, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nest)
    return found


def call_on(
    device: torch.device, home: torch.device, forward: Forward, args: Any, kwargs: Any
) -> Any:
    """Runs a block that is placed on `device`, for a model that lives on `home`."""
    mode = _Fp32Gemms() if device.type == "cpu" else contextlib.nullcontext()
    if device == home:
        with mode:
            return forward(*args, **kwargs)
    sent_args, sent_kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    with mode:
        output = forward(*sent_args, **sent_kwargs)
    # Blocks may hand each other values through a container that they share.
    pairs = zip((*args, *kwargs.values()), (*sent_args, *sent_kwargs.values()), strict=True)
    for given, sent in pairs:
        if isinstance(given, dict | UserDict):
            given.update(map_tensors(lambda tensor: tensor.to(home), sent))
        elif isinstance(given, list):
            given[:] = map_tensors(lambda tensor: tensor.to(home), sent)
    return map_tensors(functools.partial(_sent_home, home=home), output)


def _sent_home(output: Tensor, home: torch.device) -> Tensor:
    """A block's output goes back to the GPU for every pass over the next, so it is pinned."""
    if output.is_cuda and home.type == "cpu" and not output.requires_grad:
        return torch.empty_like(output, device=home, pin_memory=True).copy_(output)
    return output.to(home)


class _Fp32Gemms(TorchFunctionMode):
    """On most CPUs a 16-bit GEMM is far slower than casting, and its backward pass more so."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _GEMMS and not kwargs and args[1].dtype in (torch.bfloat16, torch.float16):
            return func(*tree_map_only(Tensor, Tensor.float, args)).to(args[1].dtype)
        return func(*args, **kwargs or {})
