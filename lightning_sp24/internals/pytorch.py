"""torch's private functions and attributes. A function that has gone raises when it is called."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch


def _private(name: str, default: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def missing(*_: object) -> NoReturn:
        raise RuntimeError(
            f"lightning_sp24 needs {name}, which torch {torch.__version__} lacks. Upgrade "
            "lightning_sp24, or install a torch that its documentation lists."
        )

    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return default or missing


# The public forms of these three cost microseconds, so compiled code calls them too.
current_device = _private("torch._C._cuda_getDevice")
current_stream = _private("torch._C._cuda_getCurrentRawStream")
empty_strided = _private("torch._C._dynamo.guards._empty_strided_cuda")
reserved_sms = _private("torch._C._get_sm_carveout_experimental", lambda: None)

dispatch_modes = _private("torch._C._len_torch_dispatch_stack")
active_function_modes = _private("torch.overrides._get_current_function_mode_stack")
active_dispatch_modes = _private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
graph_task = _private("torch._C._current_graph_task_id")
keeps_graph = _private("torch._C._autograd._get_current_graph_task_keep_graph")
is_whole_backward = _private("torch.autograd._is_checkpoint_valid")
is_under_functorch = _private("torch._C._are_functorch_transforms_active")
is_jit_tracing = _private("torch._C._is_tracing")
get_jit_trace = _private("torch._C._get_tracing_state")
set_jit_trace = _private("torch._C._set_tracing_state")
is_fake = _private("torch._subclasses.fake_tensor.is_fake")
with_aliasing = _private("torch.utils._python_dispatch.return_and_correct_aliasing")
tree_leaves = _private("torch.utils._pytree.tree_leaves")
tree_map = _private("torch.utils._pytree.tree_map")
tree_map_only = _private("torch.utils._pytree.tree_map_only")

COMPILED_CALL = "_compiled_call_impl"
"""Where `Module.compile` puts the call that replaces the module's own."""
COMPILED_MODULE = "_orig_mod"
WRAPPED_MODULES = {COMPILED_MODULE, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""The children under which compilation, FSDP1 and activation checkpointing hold a module."""
_FSDP2 = "torch.distributed.fsdp._fully_shard."
FABRIC_MODULE = "_original_module"
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""A module's hooks. Those of all modules are in `torch.nn.modules.module`, behind "_global"."""


def grad_scale(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    """What a GradScaler leaves for a fused optimizer to divide by, inside its step."""
    return getattr(optimizer, "grad_scale", None)


def is_gradient_watched(tensor: torch.Tensor) -> bool:
    """Whether it is kept or has a hook, apart from the one by which FSDP2 hears of backward."""
    homes = [getattr(hook, "__module__", "") for hook in (tensor._backward_hooks or {}).values()]
    return tensor.retains_grad or any(not home.startswith(_FSDP2) for home in homes)


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """How often each has been written in place. A tensor of inference mode keeps no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def call_hooks(module: torch.nn.Module) -> list[object]:
    everywhere = vars(torch.nn.modules.module)
    kinds = [vars(module)[hooks] | everywhere[f"_global{hooks}"] for hooks in CALL_HOOKS]
    return [hook for kind in kinds for hook in kind.values()]


def constant_operand(node: Any) -> Any:
    """What the autograd node of a product or a quotient has saved of its one constant operand."""
    return node._saved_other if node.next_functions[0][0] else node._saved_self
