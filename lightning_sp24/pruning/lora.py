"""Merging LoRA adapters into a 2:4 base without making it dense."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.conversion import structure, unstacking
from lightning_sp24.conversion.convert import sparse_layers
from lightning_sp24.conversion.experts import stacks_of
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals.sharding import is_dtensor
from lightning_sp24.nn.linear import make_dense
from lightning_sp24.nn.packed_base import PackedModule
from lightning_sp24.pruning.isolation import Scratch
from lightning_sp24.pruning.oneshot import prune as oneshot
from lightning_sp24.pruning.report import describe_scores
from lightning_sp24.weights.stack import Stack, parent_of
from lightning_sp24.weights.store import oriented


class MergedLora(NamedTuple):
    model: nn.Module
    """The base model, without adapters."""
    dropped: float
    """The fraction of the 2:4 layers' update, by squared norm, that fell on pruned weights."""
    dropped_by_layer: dict[str, float]


@torch.no_grad()
def merge_lora(model: nn.Module, batches: Iterable[Any] | None = None) -> MergedLora:
    """PEFT's `merge_and_unload`, except that weights which are 2:4 keep their zeros.

    Adapters on other layers are merged exactly. Packed layers become ordinary ones again.

    Args:
        model: A `PeftModel`. It is changed in place. After an error it still has its adapters.
        batches: As for `prune`. The kept weights are fitted to the adapted model's outputs on
            them. Without any, the part of each update that falls on pruned weights is dropped, and
            a warning says how much that is.
    """
    peft_model: Any = model
    wrappers = _mergeable_wrappers(model)
    for packed in [module for module in model.modules() if isinstance(module, PackedModule)][::-1]:
        packed.unpack()  # a stack before its module of experts
    bases = {name: _adapted_weight(wrapper) for name, wrapper in wrappers.items()}
    layers = sparse_layers(model).values()
    converted = [layer for layer in layers if layer.sp24.config.target == "weight"]
    masked = {layer for layer in converted if layer.sp24.gemms.masks_weight}
    sparse = {name for name, base in bases.items() if base in masked or _is_24(base)}
    if not sparse:
        raise ValueError(
            "No layer under an adapter is 2:4, so there are no zeros to keep. Use PEFT's own "
            "merge_and_unload()."
        )

    for layer in converted:  # one left converted would choose a new mask from the merged weight
        layer.prune_()
        make_dense(layer)
    parents = {parent_of(bases[name]) for name in sparse}
    fitted = {} if batches is None else _fit(model, wrappers.values(), parents, batches)
    energies = {}
    for name, wrapper in wrappers.items():
        if name in sparse:
            energies[name] = _merge_under_mask(wrapper, bases[name])
        else:
            wrapper.merge()
    if fitted:
        named = _matrices(model, parents)[0]
        oneshot.write({named[name]: weight for name, weight in fitted.items()})

    dropped = _fraction(*map(sum, zip(*energies.values(), strict=True)))
    by_layer = {name: _fraction(*energy) for name, energy in energies.items()}
    if dropped and not fitted:
        worst = max(by_layer, key=by_layer.__getitem__)
        warn(
            f"Keeping {len(sparse)} layers 2:4 dropped {dropped:.1%} of their adapters' update, by "
            f"squared norm ({by_layer[worst]:.1%} in {worst}), so the outputs have changed. "
            "Pass `batches`, and the kept weights make up for most of that."
        )
    return MergedLora(peft_model.unload(), dropped, by_layer)


def _fit(
    model: nn.Module, wrappers: Iterable[Any], bases: Collection[nn.Module], batches: Iterable[Any]
) -> dict[str, Tensor]:
    """Prunes an exact merge, which does not last, under the masks that the `bases` have."""
    layers = _matrices(model, bases)[0].items()
    kept = {
        name: oriented(layer, layer.weight != 0).cpu() for name, layer in layers if _is_24(layer)
    }
    with Scratch(model):
        for wrapper in wrappers:
            base, wrapper.merged_adapters = wrapper.get_base_layer(), []
            for name, weight in list(base.named_parameters(recurse=False)):
                setattr(base, name, nn.Parameter(weight.clone(), requires_grad=False))
            wrapper.merge()
        merged, experts = _matrices(model, bases)
        names = {merged[name]: name for name in kept}
        choice, device = oneshot.Choice(names, kept, {}, experts), next(model.parameters()).device
        unreached = "the part of their update that falls on pruned weights is dropped"
        report, weights = oneshot.solve(model, batches, choice, device, unreached)
    print(f"lightning_sp24: merged the adapters; {describe_scores(report)}", flush=True)
    return {names[layer]: weight for layer, weight in weights.items()}


def _matrices(
    model: nn.Module, bases: Collection[nn.Module]
) -> tuple[dict[str, Any], list[unstacking.Unstacked]]:
    """The linear layers in the `bases` by name, with one for each matrix of their stacks."""
    experts = [mixture for base in bases for mixture in unstacking.unstack(base)]
    with Scratch(model):
        for mixture in experts:
            mixture.install()
        inside = {part for base in bases for part in filter(structure.is_linear, base.modules())}
        return {name: part for name, part in model.named_modules() if part in inside}, experts


def _mergeable_wrappers(model: Any) -> dict[str, Any]:
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_lora takes a PeftModel with LoRA, not a {type(model).__name__}.")
    wrappers = {
        structure.clean_name(name): module
        for name, module in model.get_base_model().named_modules()
        if structure.adapted_layer(module) is not None
    }
    if merged := [name for name, wrapper in wrappers.items() if wrapper.merged]:
        raise ValueError(
            f"These adapters are merged already, so the zeros are gone: {listing(merged)}. "
            "Load the base model and the adapters again."
        )
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("merge_lora needs whole weights. Load the model in one process first.")
    return wrappers


def _adapted_weight(wrapper: Any) -> nn.Module:
    """The layer, or the stack of experts, that a wrapper adapts."""
    base, attribute = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", None)
    return next((stack for stack in stacks_of(base) if stack.attribute == attribute), base)


def _is_24(layer: Any) -> bool:
    if not (isinstance(layer, Stack) or structure.is_linear(layer)):
        return False
    weight = layer.matrices if isinstance(layer, Stack) else oriented(layer, layer.weight)
    return masks.is_24(weight) and bool(weight.any())


def _merge_under_mask(wrapper: Any, base: Any) -> tuple[float, float]:
    """The squared norms of the dropped part of the update, and of all of it."""
    before = base.weight.clone()
    wrapper.merge()
    update, pruned = base.weight.float() - before.float(), before == 0
    base.weight.masked_fill_(pruned, 0)
    return _energy(update * pruned), _energy(update)


def _energy(matrix: Tensor) -> float:
    return math.fsum(matrix.square().sum(-1).flatten().tolist())


def _fraction(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
