"""Running a user's modules without leaving a trace on them, or on torch's global state."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_sp24.conversion.structure import uncompiled
from lightning_sp24.internals import pytorch
from lightning_sp24.internals.huggingface import HAS_OUTPUT_HOOKS

_REGISTRIES = [name for name, member in vars(nn.Module()).items() if isinstance(member, dict)]
_Nest = TypeVar("_Nest")


@contextlib.contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Turns off gradients, autocast and compilation, whichever modes the caller is in."""
    autocast, stance = torch.autocast(device.type, enabled=False), torch.compiler.set_stance
    with torch.inference_mode(False), torch.no_grad(), autocast, stance("force_eager"):
        yield


@contextlib.contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seeds torch's generators, and afterwards puts them back as they were."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


class Scratch:
    """Inside this context a model is in evaluation mode, and changes to its modules do not last.

    Each module works on a copy of its attributes, hooks and parameter lists. So `restore` needs no
    record of what was changed, and can be called again if Ctrl-C has cut it short.
    """

    def __init__(self, model: nn.Module) -> None:
        self._originals = [(module, vars(module), module.training) for module in model.modules()]
        configs: list[Any] = [members.get("config") for _, members, _ in self._originals]
        self._caching = [config for config in configs if getattr(config, "use_cache", 0) is True]
        self._was_fused = torch.backends.mha.get_fastpath_enabled()
        self._modes = _active_modes()

    def __enter__(self) -> None:
        for module, members, _ in self._originals:
            registries = {name: copy.copy(members[name]) for name in members.keys() & _REGISTRIES}
            object.__setattr__(module, "__dict__", members | registries)
            module.training = False
        # A block that runs twice may fill no cache, and torch's fused encoder skips its layers.
        for config in self._caching:
            config.use_cache = False
        torch.backends.mha.set_fastpath_enabled(False)

    def restore(self, *error: object) -> None:
        for module, members, is_training in self._originals:
            object.__setattr__(module, "__dict__", members)
            module.training = is_training  # which a scripted module keeps elsewhere
        for config in self._caching:
            config.use_cache = True
        torch.backends.mha.set_fastpath_enabled(self._was_fused)
        for mode in reversed(_active_modes()):  # Ctrl-C can come just before a `with` exits one
            if mode not in self._modes:
                mode.__exit__(None, None, None)

    __exit__ = restore


def _active_modes() -> list[Any]:
    return [*pytorch.active_function_modes(), *pytorch.active_dispatch_modes()]


class _CopyingTensors(TorchFunctionMode):
    def __init__(self, function: Callable[[Tensor], object]) -> None:
        self._function, self.memo = function, dict[int, Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_copy = func is Tensor.__deepcopy__ and args[1] is self.memo
        return self._function(args[0]) if is_copy else func(*args, **kwargs or {})


def deep_map(function: Callable[[Tensor], object], nest: _Nest) -> _Nest:
    """A deep copy of any object, with `function(tensor)` in place of each tensor in it."""
    with _CopyingTensors(function) as mode:
        return copy.deepcopy(nest, mode.memo)


def bare_copy(module: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """A copy in evaluation mode, with no parameters, buffers or hooks. FSDP refuses `deepcopy`."""
    if module in replacements:
        return replacements[module]
    module = uncompiled(module)
    bare = object.__new__(type(module))
    for key, value in vars(module).items():  # some modules collect results in a container
        vars(bare)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
        if is_plain_method(value, module):
            vars(bare)[key] = MethodType(value.__func__, bare)
    vars(bare)[pytorch.COMPILED_CALL] = None
    vars(bare).pop(HAS_OUTPUT_HOOKS, None)  # so transformers adds its own again
    nn.Module.__init__(bare)
    bare.training = False
    for name, child in module._modules.items():
        bare._modules[name] = None if child is None else bare_copy(child, replacements)
    return bare


def is_plain_method(value: Any, module: nn.Module) -> bool:
    """Whether a value is bound to the module, as Liger's patches are, with no closure over it."""
    is_bound = isinstance(value, MethodType) and value.__self__ is module
    return is_bound and getattr(value.__func__, "__closure__", ()) is None
