"""The classes of libraries whose blocks we know, by exact type and unpatched `forward`.

A block's description is a plain forward of ours, which the tracer reads in place of the class's.
"""

import dis
from typing import Any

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


# Each description, with the names and the operators in the code that it was written for.
_GATED = _gated, "down_proj act_fn gate_proj up_proj *"
_PLAIN = _plain, "fc1 activation_fn fc2"
_LIKE_LLAMA = ("Gemma", "Gemma2", "Gemma3", "Llama", "Mistral", "Olmo", "Olmo2", "Qwen2", "Qwen3")
_BLOCKS = {
    **{f"transformers.{family}MLP": _GATED for family in _LIKE_LLAMA},
    **{f"transformers.{family}MLP": _PLAIN for family in ("Phi", "ViT")},
    "diffusers.FeedForward": (_chain, "len get deprecate net"),
}


def description(module: nn.Module, method: Any) -> Any:
    """The code to read for one of the module's methods: ours if it is known, or else its own."""
    cls, code = unmixed_class(module), method.__code__
    ours, outline = _BLOCKS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}", (method, ""))
    operators = [step.argrepr for step in dis.get_instructions(code) if step.opname == "BINARY_OP"]
    is_own = full_name(method) == f"{full_name(cls)}.forward"
    return ours if is_own and [*code.co_names, *operators] == outline.split() else method


def is_known_attention(module: nn.Module) -> bool:
    """Whether it is an attention class of transformers, and runs its own `forward`."""
    cls = unmixed_class(module)
    is_attention = cls.__module__.startswith("transformers.models.") and "Attention" in cls.__name__
    return is_attention and is_unpatched(cls) and "forward" not in vars(module)
