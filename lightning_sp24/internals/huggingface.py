"""What transformers and accelerate keep on a model, and a state dict does not tell."""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

HAS_OUTPUT_HOOKS = "_output_capturing_hooks_installed"
"""Set on a model once it has the hooks that collect hidden states and attention weights."""
HAS_OWN_ADAPTERS = "_hf_peft_config_loaded"
"""Set by `add_adapter`, after which a model saves its adapters alone."""
LOSS_FUNCTION = "_loss_function"
"""Where a model keeps a `loss_function` that has been set."""
_CAUSAL_LOSS = (
    "float nn functional pad contiguous view to device fixed_cross_entropy "
    "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs loss",
    "nn functional cross_entropy torch is_tensor to device "
    "source target num_items_in_batch ignore_index kwargs reduction loss",
)
"""The names in the code of the causal loss, and in that of the cross-entropy that it calls."""

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its tensors."""


@torch.inference_mode(False)
@torch.no_grad()
def computed_buffers(model: nn.Module) -> dict[Slot, Tensor]:
    """The non-persistent buffers on the meta device, as `from_pretrained` would compute them."""
    if not is_pretrained_model(model):
        return dict(ChainMap(*map(computed_buffers, model.children())))
    memo: dict[int, Tensor] = {}
    blanks = {
        (module, name): memo.setdefault(id(buffer), torch.empty_like(buffer, device="cpu"))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_meta and name in module._non_persistent_buffers_set
    }
    if blanks:
        # In this copy only the blanks have memory, so initialising the rest costs nothing.
        for tensor in (*model.parameters(), *model.buffers()):
            memo.setdefault(id(tensor), tensor.to("meta"))
        _initialize(twin := copy.deepcopy(model, memo), twin)
    return {slot: blank for slot, blank in blanks.items() if blank._version}  # those it wrote to


def _initialize(module: nn.Module, model: Any) -> None:
    """As `initialize_weights` does, but also in modules that are marked as initialised."""
    for child in module.children():
        _initialize(child, child if is_pretrained_model(child) else model)
    model._init_weights(module)


def is_pretrained_model(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def is_causal_loss(loss: Any) -> bool:
    """Whether it is transformers' causal loss, in the form that we know."""
    home = getattr(loss, "__globals__", {})
    if home.get("__name__") != "transformers.loss.loss_utils":
        return False
    codes = [getattr(part, "__code__", None) for part in (loss, home.get("fixed_cross_entropy"))]
    return (
        tuple(code and " ".join(code.co_names + code.co_varnames) for code in codes) == _CAUSAL_LOSS
    )


def unconverted_forward(model: nn.Module) -> Callable[..., Any] | None:
    """The `forward` whose outputs accelerate copies to fp32, unless that has been wrapped since."""
    converter: Any = getattr(forward := vars(model).get("forward"), "__wrapped__", None)
    if type(converter).__name__ != "ConvertOutputsToFp32":
        return None
    inner = converter.model_forward
    return MethodType(inner, model) if isinstance(forward, MethodType) else inner


def kept_in_fp32(model: nn.Module, dtypes: Iterable[torch.dtype]) -> set[str]:
    """The parts of names that mark what `from_pretrained` keeps in fp32 in a model of `dtypes`."""
    models: Iterable[Any] = filter(is_pretrained_model, model.modules())
    return {part for inner in models for dtype in dtypes for part in inner._get_dtype_plan(dtype)}


def ignore_on_load(model: Any, patterns: set[str]) -> None:
    """Keep `from_pretrained` from reporting a checkpoint's keys that match as unexpected."""
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*known, *patterns}


def follow_class(module: nn.Module) -> None:
    """Let the hook that a `device_map` has put on a module call the `forward` of its new class."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)


def divisors(model: nn.Module) -> dict[Slot, int]:
    """The weights that RWKV divides in place when it evaluates, each with its present divisor."""
    modules: Iterable[Any] = model.modules()
    return {
        (layer, "weight"): 2 ** (index // rwkv.config.rescale_every * rwkv.layers_are_rescaled)
        for rwkv in modules
        if "layers_are_rescaled" in vars(rwkv) and rwkv.config.rescale_every > 0
        for index, block in enumerate(rwkv.blocks)
        for layer in (block.attention.output, block.feed_forward.value)
    }


def is_expert_parallel(experts: nn.Module) -> bool:
    return bool(vars(experts).get("_is_expert_parallel"))


def is_dispatched(module: nn.Module) -> bool:
    """Whether a `device_map` has spread the module over devices, or offloaded it."""
    attributes = vars(module)
    return "_hf_hook" in attributes or len(set(attributes.get("hf_device_map", {}).values())) > 1
