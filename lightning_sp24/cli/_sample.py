"""A model with one block of each kind, and calls of those parts of it that a run can change."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.experts import stacks_of
from lightning_sp24.conversion.head import language_models
from lightning_sp24.conversion.selection import Selection
from lightning_sp24.conversion.structure import find_mlp_sides
from lightning_sp24.errors import warn
from lightning_sp24.weights.stack import Stack, gets_sorted_tokens, parent_of
from lightning_sp24.weights.store import features

Kind = Literal["layers", "norms", "head"]
Call = Callable[..., None]
"""Runs forward, once or a given number of times, and then one backward pass."""


class Part(NamedTuple):
    """A linear layer, an MLP, a module of experts, a norm, or the head with its loss."""

    name: str
    kind: Kind
    inputs: int
    """The number of features that it reads."""
    copies: int = 1
    """How many like it the whole model has."""


def find_parts(model: nn.Module, no_stacks: str = "") -> list[Part]:
    """The first part of each place and shape. `no_stacks` is a reason to leave experts out."""
    found: dict[object, list[Part]] = {}
    for part in _every_part(model, no_stacks):
        place = re.sub(r"\.\d+\b", ".*", part.name)
        found.setdefault((place, _shapes(model.get_submodule(part.name))), []).append(part)
    return [alike[0]._replace(copies=len(alike)) for alike in found.values()]


def materialise(skeleton: nn.Module, device: torch.device, lora_rank: int | None) -> Any:
    """A random copy without the repeated blocks. Under LoRA its base is frozen, in bf16."""
    model: Any = copy.deepcopy(skeleton)
    for blocks in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        seen = Counter[object]()
        for index, shapes in enumerate(map(_shapes, blocks)):
            seen[shapes] += 1
            if seen[shapes] > 1:
                blocks[index] = nn.Identity()  # which keeps the others' names
    model.to(torch.bfloat16 if lora_rank else torch.float32)
    for experts in filter(stacks_of, model.modules()):
        experts.bfloat16()  # transformers' grouped GEMM takes nothing else
    for parameter in model.to_empty(device=device).parameters():
        nn.init.normal_(parameter, std=0.02)
    if lora_rank:
        import peft

        layers = Selection("all", None).decide(model, False, "adapters leave them alone")
        names = [layer.name for layer in layers if layer.target]
        peft.inject_adapter_in_model(peft.LoraConfig(r=lora_rank, target_modules=names), model)
        for parameter in model.parameters():
            if parameter.requires_grad:  # as `get_peft_model` does
                parameter.data = parameter.data.float()
    return model.train()


def forward_and_backward(model: Any, part: Part, tokens: int) -> Call:
    """A part's work on random tokens, under bf16 autocast, with whatever a run has installed."""
    module = model.get_submodule(part.name)
    weight, inputs = next(module.parameters()), _arguments(model, part, tokens)
    leaves = [*inputs, *module.parameters()]
    classes = features(module)[1] if part.kind == "head" else 1
    labels = torch.randint(classes, (1, tokens), device=weight.device)

    def forward() -> Tensor:
        with torch.autocast(weight.device.type, torch.bfloat16, cache_enabled=False):
            output = module(*inputs)
            if part.kind == "head":
                return model.loss_function(output, labels, classes)
        return output if isinstance(output, Tensor) else output[0]

    upstream = torch.randn_like(forward())

    def call(times: int = 1) -> None:
        torch.autograd.backward([forward() for _ in range(times)], [upstream] * times)
        for leaf in leaves:
            leaf.grad = None

    return call


def active_experts(model: Any) -> int:
    """How many experts each token goes to, or 0 if the configuration does not say."""
    return getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0


def _arguments(model: nn.Module, part: Part, tokens: int) -> list[Tensor]:
    module: Any = model.get_submodule(part.name)
    weight = next(module.parameters())
    # A norm reads the residual stream, which autocast leaves in the weights' dtype.
    dtype = weight.dtype if part.kind == "norms" else torch.bfloat16

    def noise(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=weight.device, dtype=dtype, requires_grad=True)

    if not stacks_of(module):
        return [noise(1, tokens, part.inputs)]
    if gets_sorted_tokens(module):
        return [noise(module.num_experts * tokens, part.inputs)]
    active = active_experts(model)
    _, chosen = torch.rand(tokens, module.num_experts, device=weight.device).topk(active)
    return [noise(tokens, part.inputs), chosen, noise(tokens, active)]


def _every_part(model: Any, no_stacks: str) -> Iterator[Part]:
    auto, every = (Selection(key, None).decide(model, False, no_stacks) for key in ("auto", "all"))
    stacks = [decision for decision in auto if isinstance(decision.module, Stack)]
    if left := [decision.reason for decision in stacks if not decision.target]:
        warn(f"The estimate leaves stacked experts dense ({left[0]}), as exclude='*.experts' does.")
    layers = {parent_of(decision.module) for decision in (*auto, *every) if decision.target}
    mlps = {frozenset((*firsts, last)): firsts for firsts, last in find_mlp_sides(model) if firsts}
    heads = {language_model.get_output_embeddings() for language_model in language_models(model)}
    width = getattr(model.config.get_text_config(), "hidden_size", 0)
    for name, module in model.named_modules():
        weighted = frozenset(child for child in module.children() if _shapes(child))
        if weighted in mlps and weighted <= layers and _takes_one_tensor(module):
            layers -= weighted
            yield Part(name, "layers", features(mlps[weighted][0])[0])
        elif module in layers:
            experts = stacks_of(module)
            yield Part(name, "layers", experts[0].in_features if experts else features(module)[0])
        elif module in heads:
            yield Part(name, "head", features(module)[0])
        elif _is_norm(module, width):
            yield Part(name, "norms", width)


def _is_norm(module: nn.Module, width: int) -> bool:
    """Whether it is an RMSNorm or a LayerNorm over the model's whole `width`."""
    is_named = type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
    return is_named and ("weight", (width,)) in _shapes(module) and _takes_one_tensor(module)


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _shapes(module: nn.Module) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, parameter.shape) for name, parameter in module.named_parameters())
