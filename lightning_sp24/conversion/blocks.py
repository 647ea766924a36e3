"""The classes of libraries whose blocks we know, by exact type and unpatched `forward`.

A block's description is a plain forward of ours, which the tracer reads in place of the class's.
"""

import dis
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.nn.guards import full_name, is_unpatched, unmixed_class


def _gated(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))


def _plain(mlp: Any, x: Tensor) -> Tensor:
    return mlp.fc2(mlp.activation_fn(mlp.fc1(x)))


def _chain(feed_forward: Any, x: Tensor) -> Tensor:
    """Its own code also warns of further arguments, and a call with any is left to that code."""
    for module in feed_forward.net:
        x = module(x)
    return x


def _swiglu(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def _geglu(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(F.gelu(mlp.gate_proj(x), approximate="tanh") * mlp.up_proj(x))


# Each description, with the names and the operators in the code that it was written for.
_GATED = _gated, "down_proj act_fn gate_proj up_proj *"
_GEGLU = _geglu, "down_proj LigerGELUMulFunction apply gate_proj up_proj"
_LIKE_LLAMA = ("Gemma", "Gemma2", "Gemma3", "Llama", "Mistral", "Olmo", "Olmo2", "Qwen2", "Qwen3")
_BLOCKS = {
    **{f"transformers.{family}MLP": _GATED for family in _LIKE_LLAMA},
    **{f"transformers.{family}MLP": (_plain, "fc1 activation_fn fc2") for family in ("Phi", "ViT")},
    "diffusers.FeedForward": (_chain, "len get deprecate net"),
    "liger_kernel.LigerSwiGLUMLP": (_swiglu, "down_proj _swiglu_dispatch gate_proj up_proj"),
    "liger_kernel.LigerGEGLUMLP": _GEGLU,
}


def description(method: Any) -> Any:
    """The code to read for a method: ours if it is a known class's `forward`, or else its own."""
    library, code = full_name(method).partition(".")[0], method.__code__
    name = f"{library}.{code.co_qualname.removesuffix('.forward')}"
    ours, outline = _BLOCKS.get(name, (method, ""))
    operators = [step.argrepr for step in dis.get_instructions(code) if step.opname == "BINARY_OP"]
    return ours if [*code.co_names, *operators] == outline.split() else method


def is_known_attention(module: nn.Module) -> bool:
    """Whether it is an attention class of transformers, and runs its own `forward`."""
    cls = unmixed_class(module)
    is_attention = cls.__module__.startswith("transformers.models.") and "Attention" in cls.__name__
    return is_attention and is_unpatched(cls) and "forward" not in vars(module)
