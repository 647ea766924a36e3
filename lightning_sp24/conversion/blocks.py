"""The classes of libraries whose blocks we know, by exact type and unpatched `forward`.

A block's description is a plain forward of ours, which the tracer reads in place of the class's.
"""

import dis
import inspect
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.nn.guards import full_name, is_unpatched, unmixed_class

_PREPARING = "PRECALL", "PUSH_NULL"  # instructions that only some versions of Python have
_LIBRARIES = "torch.nn.modules.", "transformers.models."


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


# Each description, with the `_outline` of the code that it was written for.
_GATED = _gated, "down_proj act_fn gate_proj up_proj *"
_GEGLU = _geglu, "down_proj LigerGELUMulFunction apply gate_proj up_proj"
_LIKE_LLAMA = ("Gemma", "Gemma2", "Gemma3", "Llama", "Mistral", "Olmo", "Olmo2", "Qwen2", "Qwen3")
_BLOCKS = {
    **{f"transformers.{family}MLP": _GATED for family in _LIKE_LLAMA},
    **{f"transformers.{family}MLP": (_plain, "fc1 activation_fn fc2") for family in ("Phi", "ViT")},
    "diffusers.FeedForward": (_chain, "len get deprecate net 0"),
    "liger_kernel.LigerSwiGLUMLP": (_swiglu, "down_proj _swiglu_dispatch gate_proj up_proj"),
    "liger_kernel.LigerGEGLUMLP": _GEGLU,
}


class NormCode(NamedTuple):
    """What a norm computes, and where it keeps its parts. `Norm` explains the fields."""

    eps: str | float
    parameters: tuple[str | None, str | None] = ("weight", None)
    centers: bool = False
    adds_one: bool = False
    is_one_kernel: bool = False


# Each by the outline of its `forward` and its `_norm`, which transformers copies to most families.
_NORMS = {
    "dtype to torch float32 pow mean rsqrt variance_epsilon weight 2 -1 True + * *": NormCode(
        "variance_epsilon"
    ),
    "_norm float weight type_as 1.0 + * torch rsqrt pow mean eps 2 -1 True + *": NormCode(
        "eps", adds_one=True
    ),
    "dtype F layer_norm to torch float32 normalized_shape 1e-05": NormCode(
        1e-5, (None, None), centers=True, is_one_kernel=True
    ),
    "F layer_norm normalized_shape weight bias eps": NormCode(
        "eps", ("weight", "bias"), centers=True, is_one_kernel=True
    ),
    "F rms_norm normalized_shape weight eps": NormCode("eps", is_one_kernel=True),
}

# For each block, its norms whose results go nowhere but to the linear layers of these children.
_PRE_NORM = {"input_layernorm": ["self_attn"], "post_attention_layernorm": ["mlp"]}
_SANDWICHED = {"input_layernorm": ["self_attn"], "pre_feedforward_layernorm": ["mlp"]}
_READERS = {
    **{f"{family}DecoderLayer": _PRE_NORM for family in ("Gemma", "Llama", "Mistral", "Mixtral")},
    **{f"{family}DecoderLayer": _PRE_NORM for family in ("Olmo", "Phi3", "Qwen2", "Qwen3")},
    "Qwen3MoeDecoderLayer": _PRE_NORM,
    **{f"{family}DecoderLayer": _SANDWICHED for family in ("Gemma2", "Gemma3")},
    "PhiDecoderLayer": {"input_layernorm": ["self_attn", "mlp"]},
    "ViTLayer": {"layernorm_before": ["attention"], "layernorm_after": ["mlp"]},
}


def description(method: Any) -> Any:
    """The code to read for a method: ours if it is a known class's `forward`, or else its own."""
    library, code = full_name(method).partition(".")[0], method.__code__
    name = f"{library}.{code.co_qualname.removesuffix('.forward')}"
    ours, outline = _BLOCKS.get(name, (method, ""))
    return ours if _outline(method) == outline else method


def norm_code(module: nn.Module) -> NormCode | None:
    """What the module computes, if it is a known norm of torch's or of transformers'."""
    cls = unmixed_class(module)
    methods = [name for name in ("forward", "_norm") if hasattr(cls, name)]
    if not (cls.__name__.endswith("Norm") and cls.__module__.startswith(_LIBRARIES)):
        return None
    if "_norm" in vars(module) or not all(is_unpatched(cls, name) for name in methods):
        return None
    return _NORMS.get(" ".join(_outline(getattr(cls, name)) for name in methods))


def readers_of(norm: nn.Module, block: nn.Module) -> list[nn.Module]:
    """The children of a known block whose layers alone read a norm's result, or else none."""
    cls, children = unmixed_class(block), dict(block.named_children())
    by_norm = _READERS.get(cls.__name__, {}) if "forward" not in vars(block) else {}
    names = [names for name, names in by_norm.items() if children.get(name) is norm]
    readers = [children[name] for name in names[0]] if len(names) == 1 else []
    classes = [cls, *map(unmixed_class, readers)]
    are_its_own = all(each.__module__ == cls.__module__ and is_unpatched(each) for each in classes)
    return readers if cls.__module__.startswith(_LIBRARIES) and are_its_own else []


def is_known_attention(module: nn.Module) -> bool:
    """Whether it is an attention class of transformers, and runs its own `forward`."""
    cls = unmixed_class(module)
    is_attention = cls.__module__.startswith("transformers.models.") and "Attention" in cls.__name__
    return is_attention and is_unpatched(cls) and "forward" not in vars(module)


def readers_of_argument(module: nn.Module) -> tuple[str, list[str]]:
    """The first argument of a `forward`, and the children that every call gives it to, untouched.

    It reads the code up to the first branch, or the first other use of that argument.
    """
    code = inspect.unwrap(type(module).forward).__code__
    own, argument = (*code.co_varnames, "")[:2]
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PREPARING]
    values, readers = [None, None, *[step.argval for step in steps]], list[str]()
    for index, step in enumerate(steps):
        if step.opcode in dis.hasjrel or "WITH" in step.opname:
            break
        is_variable = "_FAST" in step.opname or "_DEREF" in step.opname
        variables = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if not (is_variable and argument in variables):
            continue
        source, name, _, following = values[index : index + 4]
        is_call = steps[index + 1].opname == "CALL" and following == 1 and source == own
        if is_call and name in module._modules and name not in readers:
            readers.append(name)
        elif step.opname.startswith("STORE") or following not in ("shape", "size"):
            break
    return argument, readers


def _outline(function: Any) -> str:
    """The names in a function's code, and then its numbers and its operators in their order."""
    steps = list(dis.get_instructions(function))
    constants = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    numbers = [str(constant) for constant in constants if isinstance(constant, int | float)]
    operators = [step.argrepr for step in steps if step.opname == "BINARY_OP"]
    return " ".join([*function.__code__.co_names, *numbers, *operators])
