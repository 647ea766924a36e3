"""Dividing a model into blocks, and running one of them on another device than the rest."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lightning_sp24.conversion import structure

Forward = Callable[..., Any]
Staged = Mapping[nn.Module, Tensor]
"""Weights that stand in for these layers' own."""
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
    kinds = Counter(type(it) for it in module.children() if len(_layers(it)) > 1)
    return max(kinds.values(), default=0) > 1


def _layers(module: nn.Module) -> list[nn.Module]:
    return list(filter(structure.is_linear, module.modules()))


@contextlib.contextmanager
def placed(block: nn.Module, device: torch.device, staged: Staged) -> Iterator[None]:
    """Lends the block frozen tensors on `device`. Its parameters and buffers stay as they are."""
    owned: list[tuple[dict[str, Any], str, Tensor]] = []
    try:
        for module in block.modules():
            parents: list[dict[str, Any]] = [module._parameters, module._buffers]
            for parent in parents:
                for name, own in parent.items():
                    if own is not None:
                        owned.append((parent, name, own))
                        source = staged.get(module, own) if name == "weight" else own
                        parent[name] = source.detach().to(device)
        _move_attributes(block, device)
        yield
    finally:
        for parent, name, own in owned:
            parent[name] = own
        if owned:
            _move_attributes(block, owned[0][2].device)


def _move_attributes(block: nn.Module, device: torch.device) -> None:
    """Plain tensors, such as caches, which a call may add or replace."""
    for members in map(vars, block.modules()):
        members |= {name: it.to(device) for name, it in members.items() if isinstance(it, Tensor)}


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Forward) -> Iterator[None]:
    """A call of a module becomes `handler(module, its forward, *args, **kwargs)`."""
    earlier = {module: vars(module).get("forward") for module in modules}
    try:
        for module in earlier:
            vars(module)["forward"] = functools.partial(handler, module, module.forward)
        yield
    finally:
        for module, forward in earlier.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


def moved(nest: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda it: it.to(device), nest)


def call_on(
    device: torch.device, home: torch.device, forward: Forward, args: Any, kwargs: Any
) -> Any:
    """Runs a block that is placed on `device`, for a model that lives on `home`."""
    if device.type == "cpu":
        forward = functools.partial(_with_fp32_gemms, forward)
    if device == home:
        return forward(*args, **kwargs)
    lent_args, lent_kwargs = moved((args, kwargs), device)
    output = forward(*lent_args, **lent_kwargs)
    # Blocks may hand each other values through a container that they share.
    for own, lent in zip(
        (*args, *kwargs.values()), (*lent_args, *lent_kwargs.values()), strict=True
    ):
        if isinstance(own, dict):
            own.update(moved(lent, home))
        elif isinstance(own, list):
            own[:] = moved(lent, home)
    return tree_map_only(Tensor, lambda it: _sent_home(it, home), output)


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


def _with_fp32_gemms(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with _Fp32Gemms():
        return forward(*args, **kwargs)
