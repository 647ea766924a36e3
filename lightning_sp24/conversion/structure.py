"""Recognising linear layers, MLP blocks and heads from a model's structure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features

_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_HEAD_NAMES = {"classifier", "cls", "head", "heads", "lm_head", "pooler", "qa_outputs", "score"}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_NOT_MLP = ("Attention", "Attn", "Mamba")  # their projections can have an MLP's proportions
_MLP_CLASS = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)
_ATTENTION_NAME = re.compile(r"att(n|ention)|qkv|query|(^|[._])w?[qkv](_?proj)?$", re.IGNORECASE)
_HEAD_COUNTS = {"heads", "n_head", "n_heads", "nhead", "num_heads", "num_attention_heads"}


def clean_name(name: str) -> str:
    """A module's name without the levels that compilation, sharding and checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_conv1d(cls: type) -> bool:
    """Whether this is transformers' Conv1D, a linear layer that stores its weight transposed."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or any(map(is_conv1d, type(module).__mro__))


def dense_class(layer: nn.Module) -> type[nn.Module]:
    return layer.dense_class if isinstance(layer, SparseLayer) else type(layer)


def adapted_layer(module: nn.Module) -> nn.Module | None:
    """The original layer, if `module` is a PEFT wrapper."""
    base = dict(module._modules.items()).get("base_layer")  # TorchScript's mapping has no `get`
    return None if base is None else adapted_layer(base) or base


class _Unclaimed(NamedTuple):
    layer: nn.Module
    depth: int


def find_mlp_layers(model: nn.Module) -> set[nn.Module]:
    """The layers of plain, gated, fused-gate and parallel MLPs, told by their proportions."""
    found: set[nn.Module] = set()

    def visit(module: nn.Module, parent: nn.Module | None) -> list[_Unclaimed]:
        layer = adapted_layer(module) or module
        if is_linear(layer):
            return [_Unclaimed(layer, 0)]
        if isinstance(module, Expert):  # whose layers are often square
            found.update(module.children())
            return []
        # No MLP has another inside it: that would pair a model's input and output projections.
        runs: list[list[_Unclaimed]] = [[]]
        for child in module.children():
            known, items = len(found), visit(child, module)
            if len(found) > known:
                runs.append([])
            else:
                # Grandchildren count because BERT keeps its two layers under different parents.
                runs[-1] += [_Unclaimed(it.layer, it.depth + 1) for it in items if it.depth < 2]
        if _mixes_tokens(module):
            return []
        if isinstance(module, _CONTAINERS):
            layers = [item.layer for item in runs[0]]
            if len(runs) == 1 and _is_listed_mlp(module, parent, layers):
                found.update(layers)
            return []
        for run in runs:
            found.update(_pair_up([item.layer for item in run]))
        return [item for run in runs for item in run if item.layer not in found]

    visit(model, None)
    return found


def _mixes_tokens(module: nn.Module) -> bool:
    return any(name in type(module).__name__ for name in _NOT_MLP)


def _is_listed_mlp(container: nn.Module, parent: nn.Module | None, layers: list[nn.Module]) -> bool:
    """A container's entries may be unrelated, unless an activation or dropout is among them."""
    has_step = any(next(entry.parameters(), None) is None for entry in container.children())
    is_chain = has_step or bool(_MLP_CLASS.search(type(parent).__name__))
    return is_chain and len(layers) <= 3 and _pair_up(layers) == set(layers)


def _pair_up(layers: list[nn.Module]) -> set[nn.Module]:
    claimed: set[nn.Module] = set()
    opened: dict[int, list[nn.Module]] = defaultdict(list)  # by input width
    for index, layer in enumerate(layers):
        hidden, width = features(layer)
        if hidden == width or layer in claimed:
            continue
        openers = [opener for opener in opened[width][-2:] if opener not in claimed]
        # Some gated MLPs register their second input layer last: w1, w2, w3.
        following = layers[index + 1 : index + 3]
        if len(openers) == len(following) == 1 and features(following[0]) == (width, hidden):
            openers += following
        outputs = [features(opener)[1] for opener in openers]
        if outputs == [hidden, hidden]:
            claimed.update(openers, [layer])
        elif outputs and _closes(outputs[-1], hidden, width):
            claimed.update((openers[-1], layer))
        else:
            opened[hidden].append(layer)
    return claimed


def _closes(opened: int, hidden: int, width: int) -> bool:
    """Whether `width -> opened` and `hidden -> width` make an MLP.

    A parallel block, such as Flux's, gives its last layer the attention's output too.
    """
    return opened == 2 * hidden or (opened > width and hidden in (opened, opened + width))


def find_heads(model: nn.Module, mlp_layers: set[nn.Module]) -> set[nn.Module]:
    """The layers that produce a model's predictions."""
    heads: set[nn.Module] = set()
    layers, outlets = [], []
    for name, module in model.named_modules():
        if is_linear(module):
            layers.append(module)
            parts = name.split(".")
            if parts[-1] == "proj_out":  # diffusers' name for it, which need not come last
                outlets.append(module)
            if any(part in _HEAD_NAMES or part.endswith("_head") for part in parts):
                heads.add(module)
        elif hasattr(type(module), "get_output_embeddings"):
            owner: Any = module
            heads.add(owner.get_output_embeddings())
    for layer in {*outlets, layers[-1]} - mlp_layers if len(layers) > 1 else ():
        inputs, outputs = features(layer)
        if outputs < inputs:
            heads.add(layer)
    return heads


def find_routers(model: nn.Module) -> set[nn.Module]:
    """Any error in their scores would send tokens to other experts."""
    routers: set[nn.Module] = set()
    for name, module in model.named_modules():
        if "router" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower():
            routers.update(module.modules())
        elif "experts" in module._modules:
            routers.update(module.children())
    return routers


def find_expert_layers(model: nn.Module) -> dict[nn.Module, str]:
    """The linear layers that see only the tokens routed to them, each with its expert's name."""
    found: dict[nn.Module, str] = {}
    for prefix, module in model.named_modules():
        is_list = isinstance(module, _CONTAINERS) and prefix.rpartition(".")[2] == "experts"
        for name, child in module.named_children():
            if is_list or isinstance(child, Expert):
                expert = clean_name(f"{prefix}.{name}".lstrip("."))
                found |= dict.fromkeys(filter(is_linear, child.modules()), expert)
    return found


def find_expert_roles(model: nn.Module) -> dict[nn.Module, tuple[str, str]]:
    """Each listed expert's layer has a role, which it shares with its like in the other experts.

    If one of those is called or trained, the rest are merely waiting for a token.
    """
    experts = find_expert_layers(model)
    names = {it: clean_name(name) for name, it in model.named_modules() if it in experts}
    return {
        layer: (expert.rpartition(".")[0], names[layer].removeprefix(expert))
        for layer, expert in experts.items()
    }


def attention_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The linear layers that attention seems to own, by their names or by what holds them."""
    owned: set[nn.Module] = set()
    for name, module in model.named_modules():
        if _mixes_tokens(module):
            owned.update(module.modules())
        elif not _HEAD_COUNTS.isdisjoint(vars(module)):
            owned.update(module.children())
        if is_linear(module) and (module in owned or _ATTENTION_NAME.search(name)):
            yield clean_name(name), module


def find_attention_projections(model: nn.Module) -> set[nn.Module]:
    """Without Mamba's, whose kernels read the weights instead of calling the layers."""
    mixers = (it for it in model.modules() if re.search(r"Mamba\w*Mixer", type(it).__name__))
    bypassed = {layer for mixer in mixers for layer in mixer.modules()}
    return {layer for _, layer in attention_layers(model)} - bypassed


def find_first_blocks(module: nn.Module) -> set[nn.Module]:
    """The layers, stacked experts too, of the first block in each innermost list of like blocks."""
    children = [it for name, it in module.named_children() if name != "experts"]
    inner = set[nn.Module]().union(*map(find_first_blocks, children))
    if inner or not isinstance(module, (*_CONTAINERS, nn.Sequential)):
        return inner
    layers = {it: _layers_in(it) for it in children}
    blocks = [it for it in children if len(layers[it]) > 1 and adapted_layer(it) is None]
    is_stack = max(Counter(map(type, blocks)).values(), default=0) > 1
    return layers[blocks[0]] if is_stack else set()


def _layers_in(module: nn.Module) -> set[nn.Module]:
    return {it for _, it in named_layers(module) if is_linear(it) or isinstance(it, Stack)}
