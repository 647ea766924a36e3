"""Making sure that what a run hands back, or saves, is what it says."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sp24 import masks, ops
from lightning_sp24.conversion.structure import clean_name
from lightning_sp24.errors import listing, warn
from lightning_sp24.nn.saving import zero_pruned_
from lightning_sp24.weights.stack import weight_key
from lightning_sp24.weights.state import WeightState
from lightning_sp24.weights.store import oriented

# What schedule-free optimizers, Lookahead and ASGD turn into the weights once training is over.
_COPIES_OF_WEIGHTS = ("z", "lookahead_slow_buff", "ax")


def _mask_optimizer_copies(weight: WeightState, optimizers: Sequence[Optimizer]) -> None:
    parameter = weight.store.parameter
    for optimizer in optimizers:
        for copy in map(optimizer.state.get(parameter, {}).get, _COPIES_OF_WEIGHTS):
            if isinstance(copy, Tensor) and copy.shape == parameter.shape:
                values = weight.store.local(copy)
                mask = weight.parts()[0].mask.to(values.device)
                ops.split_([ops.Part(values, mask, None)], weight.config.backend)


def is_sparse(weights: Mapping[str, WeightState]) -> bool:
    """Whether the weights that the run trains are masked, and at least one has run so."""
    trained = [weight for weight in weights.values() if weight.prunes_weight and weight.is_trained]
    is_masked = any(weight.mask is not None and weight.is_used for weight in trained)
    return is_masked and all(weight.phase_gemms.masks_weight for weight in trained)


def has_pruned_base(weights: Mapping[str, WeightState]) -> bool:
    """Whether the run has changed frozen weights that their adapters are saved without."""
    bases = (weight for weight in weights.values() if weight.is_constant)
    unsaved = (weight for weight in bases if not weight.is_saved_with_adapters)
    return any(weight.mask is not None and not weight.is_fixed for weight in unsaved)


def conclude(weights: Mapping[str, WeightState], optimizers: Sequence[Optimizer]) -> bool:
    """Gives whether a run that ends with these weights is 2:4, and warns of any surprise."""
    faulty = []
    for name, weight in weights.items():
        if weight.mask is not None:
            _mask_optimizer_copies(weight, optimizers)
            if not (masks.pattern_of(weight.mask) and weight.store.local().isfinite().all()):
                faulty.append(name)
    if faulty:
        warn(
            f"These weights should be 2:4, and are not: {listing(faulty)}. They may hold NaN or "
            "infinity, so check whether the run diverged."
        )
    running = (name for name, weight in weights.items() if weight.phase_gemms.forward.sparse)
    if unused := [name for name in running if not weights[name].is_used]:
        warn(
            f"These layers were never trained, or never called, so they stay dense: "
            f"{listing(unused)}."
        )
    if has_pruned_base(weights):
        warn(
            "The run has pruned the base model under the adapters. Saved alone and loaded onto the "
            "original base, they compute something else: save the base model too, or the result "
            "of lightning_sp24.merge_lora()."
        )
    return not faulty and is_sparse(weights)


@torch.no_grad()
def check_saved(weights: Mapping[str, WeightState], state_dict: dict[str, Tensor]) -> None:
    """Masks any weight in `state_dict` that was swapped in, as an average is.

    It warns if other code has written one there. A shard is left to the run's last check.
    """
    keys, faulty = {clean_name(key): key for key in state_dict}, []
    for name, weight in weights.items():
        store, key = weight.store, keys.get(weight_key(name, weight.store.layer))
        if weight.mask is None or store.is_sharded or key is None:
            continue
        if masks.is_24(oriented(store.layer, entry := state_dict[key])):
            continue
        if entry.data_ptr() == store.parameter.data_ptr():
            state_dict[key] = entry.clone()
            zero_pruned_(weight, state_dict[key])
        else:
            faulty.append(name)
    if faulty:
        warn(
            f"These weights run 2:4, but are not in the checkpoint that is being written: "
            f"{listing(faulty)}. Check what edits the state dict, and the loss for NaN."
        )
