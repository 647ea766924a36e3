"""Recognising what each linear layer of a model is for, from the model's structure alone."""

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from torch import nn

from lightning_sp24.conversion.experts import named_layers, stacks_of
from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.internals import pytorch
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_HEAD_COUNTS = {"heads", "n_head", "n_heads", "nhead", "num_heads", "num_attention_heads"}
_MIXER_CLASS = re.compile(r"(Attention|Attn|Mamba|DeltaNet|Retention)(?!MLP$|DecoderLayer$)")
_MLP_CLASS = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)
_MLP_NAME = re.compile(r"mlp|^ff|fc|feed_?forward|intermediate|up_proj|h_to_4h|(linear|^w)_?\d")
_QKV_NAME = re.compile(r"qkv|query|^(w_?|to_)?[qkv](_?proj)?$", re.IGNORECASE)
# Heads of attention, and its last projection, which may also be the model's last layer.
_ATTENTION_PART = re.compile(r"\d\..*(\bheads\.\d|\b[qkv]_head$|\b(o|out)_proj$)")
_ROUTER = re.compile(r"router|indexer|(Router|Indexer|VectorQuantizer)$")
_GATE = re.compile(r"((\b|_)g|G)at(e|ing)(_?([nN]et|[lL]ayer)\w*)?\b|routing")
_HEAD_NAME = re.compile(
    r"(\b|_)head\b|\b(heads|lm_heads|classifier|cls|pooler|qa_outputs|score|answer_class)\b"
    r"|\b((class|bbox)_(embed|predictor)|(start|end)_logits|predict_(action|return|state))\b"
    r"|(_classifier(\.layers\.\d)?|(text|visual)_projection|decoder_pred|centroids)$"
)
# Each of these classes uses the weights of these layers without calling them.
_UNCALLED = re.compile(
    r"\w*MambaMixer\.dt_proj|WavLMAttention\.\w+_proj|\w*MHAttentionMap\.k_\w+|TDNNLayer\.kernel"
    r"|LayoutLMv\dEncoder\.rel_pos\w+|NeoMMEForMaskedLM\.unembedding_projection"
)


class MlpLayers(NamedTuple):
    parent: nn.Module
    """The innermost module that holds all of the layers."""
    layers: list[nn.Module]


def clean_name(name: str) -> str:
    """A module's name without the levels that compilation, sharding and checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in pytorch.WRAPPED_MODULES)


def uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get(pytorch.COMPILED_MODULE)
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


def find_mlps(model: nn.Module) -> list[MlpLayers]:
    """The plain, gated, fused-gate and parallel MLPs, told by their proportions, in model order."""
    found: list[MlpLayers] = []

    def visit(name: str, module: nn.Module, parent: nn.Module | None) -> list[nn.Module]:
        """Gives the module's own layers, if they may be one side of an MLP, as in BERT."""
        if isinstance(module, Expert):  # whose layers are often square
            found.append(MlpLayers(module, list(module.children())))
            return []
        # No MLP has another inside it: that would pair a model's input and output projections.
        runs: list[list[nn.Module]] = [[]]
        direct, known = [], len(found)
        for child_name, child in module.named_children():
            if is_linear(layer := adapted_layer(child) or child):
                direct.append(layer)
                runs[-1].append(layer)
            else:
                runs[-1] += visit(child_name, child, module)
            if len(found) > known:
                known, runs = len(found), [*runs, []]
        if _mixes_tokens(name, module) or (len(runs) > 1 and _is_whole_model(module)):
            return []
        mlps = [layers for run in runs for layers in _pair_up(run)]
        if is_list := isinstance(module, _CONTAINERS):
            # Its entries may be unrelated, unless an activation or dropout is among them.
            has_step = any(next(entry.parameters(), None) is None for entry in module.children())
            mlps *= mlps == runs and bool(has_step or _MLP_CLASS.search(type(parent).__name__))
        found.extend(MlpLayers(module, layers) for layers in mlps)
        is_one_side = len({features(layer)[0] for layer in direct}) == 1
        return direct if is_one_side and not (mlps or is_list) else []

    visit("", model, None)
    unique = {mlp.layers[0]: mlp for mlp in found}  # a module may be used at several places
    return [unique[module] for module in model.modules() if module in unique]


def find_mlp_layers(model: nn.Module) -> set[nn.Module]:
    return {layer for mlp in find_mlps(model) for layer in mlp.layers}


def find_mlp_sides(model: nn.Module) -> list[tuple[list[nn.Module], nn.Module]]:
    """The layers before the activation and the one after it, of each MLP and stack of experts."""
    stacks = filter(None, map(stacks_of, model.modules()))
    sides: list[Any] = [([first], last) for first, last in stacks]
    for _, layers in find_mlps(model):
        others = (layer for layer in layers if features(layer) != features(layers[0]))
        last = next(others, layers[-1])
        sides.append(([layer for layer in layers if layer is not last], last))
    return sides


def _is_whole_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_output_embeddings")


def _mixes_tokens(name: str, module: nn.Module) -> bool:
    """Whether this is attention or its like, whose projections can have an MLP's proportions."""
    cls, children = type(module).__name__, dict(module.named_children())
    if _MIXER_CLASS.search(cls):
        return True
    if _MLP_CLASS.search(cls) or any(map(_MLP_NAME.search, children)):
        return False
    inputs = {key: features(child)[0] for key, child in children.items() if is_linear(child)}
    convolutions = [child for child in children.values() if isinstance(child, nn.Conv1d)]
    return (
        name.endswith(("attn", "attention", "token_mixer"))
        or any(_QKV_NAME.search(key) for key in inputs if key.lower() != "v")  # SwiGLU has a V
        # A short convolution between the layers. ConvNeXt's stands before them, and is no wider.
        or any(conv.groups > width for conv in convolutions for width in [*inputs.values()][:1])
    )


def _pair_up(layers: list[nn.Module]) -> list[list[nn.Module]]:
    mlps: list[list[nn.Module]] = []
    opened: dict[int, list[nn.Module]] = defaultdict(list)  # by input width
    for index, layer in enumerate(layers):
        hidden, width = features(layer)
        if hidden == width or (mlps and layer in mlps[-1]):
            continue
        openers, following = opened[width][-2:], layers[index + 1 : index + 3]
        outputs = [features(opener)[1] for opener in openers]
        if outputs == [hidden, hidden]:
            mlps.append([*openers, layer])
        elif outputs == [hidden] and list(map(features, following)) == [(width, hidden)]:
            mlps.append([*openers, layer, *following])  # w1, w2, w3: the second input comes last
        elif outputs and _closes(outputs[-1], hidden, width):
            mlps.append([openers[-1], layer])
        else:
            opened[hidden].append(layer)
            continue
        opened[width].clear()
    return mlps


def _closes(opened: int, hidden: int, width: int) -> bool:
    """Whether `width -> opened` and `hidden -> width` make an MLP.

    A parallel block, such as Flux's, gives its last layer the attention's output too.
    """
    return opened == 2 * hidden or (opened > width and hidden in (opened, opened + width))


def find_heads(model: nn.Module, mlp_layers: set[nn.Module]) -> set[nn.Module]:
    """The layers that produce a model's predictions."""
    parts: list[Any] = list(model.modules())
    heads = {part.get_output_embeddings() for part in parts if _is_whole_model(part)}
    rows = max((part.num_embeddings for part in parts if isinstance(part, nn.Embedding)), default=0)
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    has_body = len(layers) > 1 or any(hasattr(part, "kernel_size") for part in parts)
    attention, last = find_attention_layers(model), next(reversed(layers), None)
    for name, layer in layers.items():
        path, (inputs, outputs) = name.split("."), features(layer)
        is_in_block = any(map(str.isdigit, path[:-1]))
        if layer in attention and _ATTENTION_PART.search(name):
            continue
        # diffusers calls its head `proj_out`, and need not register it last.
        narrows_last = has_body and outputs < inputs and (name == last or path[-1] == "proj_out")
        gives_tokens = inputs < outputs == rows and not is_in_block
        has_heads_shape = (narrows_last or gives_tokens) and layer not in mlp_layers
        if has_heads_shape or _HEAD_NAME.search(name):
            heads.add(layer)
    return heads


def find_routers(model: nn.Module) -> set[nn.Module]:
    """The layers whose scores choose experts, tokens or codes. Any error changes the choice.

    Unless its name says so, a router shows two of three signs: it is called a gate, it sits beside
    experts, and it has an output for each entry of a list beside it or for each expert.
    """
    routers, in_mlps = set[nn.Module](), find_mlp_layers(model)
    for module in model.modules():
        members = vars(module) | dict(module.named_children())
        experts = [member for name, member in members.items() if name.endswith("experts")]
        has_experts = any(isinstance(member, nn.Module) or _count(member) for member in experts)
        counts = {_count(member) for member in (*experts, *module.children())} - {0}
        for name, child in module.named_children():
            label = f"{name} {type(child).__name__}"
            is_named, signs = _ROUTER.search(label), bool(_GATE.search(label)) + has_experts
            layers = list(filter(is_linear, child.modules())) if is_named or signs else []
            if not layers or (layers[-1] in in_mlps and not is_named):
                continue
            inputs, outputs = features(layers[0])[0], features(layers[-1])[1]
            signs += outputs in counts - {inputs} if counts else has_experts and outputs < inputs
            if (is_named or signs >= 2) and not _holds_blocks(name, child):
                routers.update(child.modules())
    return routers


def _count(experts: object) -> int:
    """How many experts a number, a list or a module stands for, or 0."""
    count = getattr(experts, "num_experts", experts)
    return len(count) if isinstance(count, _CONTAINERS) else count if type(count) is int else 0


def _holds_blocks(name: str, module: nn.Module) -> bool:
    has_experts = any(path.endswith("experts") for path, _ in module.named_modules(prefix=name))
    return has_experts or bool(find_first_blocks(module))


def find_uncalled(model: nn.Module) -> set[nn.Module]:
    """The layers of transformers whose weights are read directly, which no conversion reaches."""
    return {
        layer
        for module in model.modules()
        for name, layer in module.named_children()
        if _UNCALLED.fullmatch(f"{type(module).__name__}.{name}")
    }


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
    """A key for each listed expert's layer, which the same layer of the other experts shares."""
    experts = find_expert_layers(model)
    names = {module: clean_name(name) for name, module in model.named_modules()}
    return {
        layer: (expert.rpartition(".")[0], names[layer].removeprefix(expert))
        for layer, expert in experts.items()
    }


def find_attention_layers(model: nn.Module) -> set[nn.Module]:
    """The linear layers of attention and its like, by their names or by their parents."""
    found: set[nn.Module] = set()
    for name, module in model.named_modules():
        if _MIXER_CLASS.search(type(module).__name__) or re.search("(?i)att(n|ention)", name):
            found.update(module.modules())
        elif not _HEAD_COUNTS.isdisjoint(vars(module)):
            found.update(module.children())
        elif _QKV_NAME.search(name.rpartition(".")[2]):
            found.add(module)
    return set(filter(is_linear, found))


def find_attention_projections(model: nn.Module) -> set[nn.Module]:
    """Attention's layers without those of Mamba's mixers, whose GPU kernels read the weights."""
    mixers = (part for part in model.modules() if hasattr(part, "A_log") and hasattr(part, "D"))
    return find_attention_layers(model).difference(*(mixer.modules() for mixer in mixers))


def find_first_blocks(module: nn.Module) -> set[nn.Module]:
    """The layers, stacked experts too, of the first block in each innermost list of like blocks."""
    children = [child for name, child in module.named_children() if name != "experts"]
    inner = set[nn.Module]().union(*map(find_first_blocks, children))
    if inner or not isinstance(module, (*_CONTAINERS, nn.Sequential)):
        return inner
    blocks = [
        child for child in children if len(_layers_in(child)) > 1 and not adapted_layer(child)
    ]
    is_stack = max(Counter(map(type, blocks)).values(), default=0) > 1
    return _layers_in(blocks[0]) if is_stack else set()


def _layers_in(module: nn.Module) -> set[nn.Module]:
    return {part for _, part in named_layers(module) if is_linear(part) or isinstance(part, Stack)}
