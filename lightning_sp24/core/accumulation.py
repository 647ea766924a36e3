"""When wgrad may add straight to a parameter's `.grad`, which saves two passes over it."""

from typing import Any

import torch
from torch import Tensor


def accumulated_gradient(node: Any) -> Tensor | None:
    """The fp32 tensor to which `node`, next in the running backward pass, would add its input.

    None if there is no such tensor, or if anything else could want to see that input. Hooks that
    follow the node, as DDP's do, run all the same and find the sum in `.grad`.
    """
    parameter = getattr(node, "variable", None)
    if parameter is None or (total := parameter.grad) is None:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return None
    if type(total) is not Tensor or total.layout != torch.strided or total.requires_grad:
        return None
    if total.dtype != torch.float32 or not total.is_contiguous():
        return None
    try:
        return total if torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # torch.autograd.grad is to return this gradient
        return None
