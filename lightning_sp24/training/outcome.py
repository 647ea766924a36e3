"""Making sure that what a run hands back, or saves, is what it says."""

from collections.abc import Iterable, Mapping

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
_CHOOSE_SPARSE = "To choose among 2:4 models only, set `eval_delay`."


def mask_optimizer_copies(weights: Iterable[WeightState], optimizers: Iterable[Optimizer]) -> None:
    states = [optimizer.state for optimizer in optimizers]
    for weight in weights:
        parameter = weight.store.parameter
        for state in (each.get(parameter, {}) for each in states):
            for copy in map(state.get, _COPIES_OF_WEIGHTS):
                if isinstance(copy, Tensor) and copy.shape == parameter.shape:
                    values = weight.store.local(copy)
                    mask = weight.parts()[0].mask.to(values.device)
                    ops.split_([ops.Part(values, mask, None)], weight.config.backend)


def is_sparse(weights: Mapping[str, WeightState]) -> bool:
    trained = [own for own in weights.values() if own.prunes_weight and own.is_trained]
    is_masked = any(own.mask is not None and own.is_used for own in trained)
    return is_masked and all(own.phase_gemms.masks_weight for own in trained)


def is_intact(weight: WeightState) -> bool:
    """Whether a masked weight is finite on this rank, and its mask is 2:4."""
    assert weight.mask is not None
    return masks.pattern_of(weight.mask) is not None and bool(weight.store.local().isfinite().all())


def missed_dense_phase(steps: int, start: int) -> str:
    return (
        f"The run ended after {steps} steps, before its masks would be dropped at step "
        f"{start}. So the model is 2:4, not dense. Train it further without the callback, or plan "
        "a shorter run."
    )


def missed_sparsity(steps: int, due: int) -> str:
    return (
        f"The run ended after {steps} steps, before sparsity started, so the model is not 2:4. "
        f"Train past step {due}, or give a `schedule` that starts sooner."
    )


def warn_of_best_on_dense_base(step: int) -> None:
    warn(
        f"The best checkpoint, from step {step}, holds adapters for the dense base, which has been "
        f"pruned since. Load them onto the original base. {_CHOOSE_SPARSE}"
    )


def warn_of_dense_best(step: int) -> None:
    warn(
        f"The best checkpoint, from step {step}, was written in a dense phase. The model that was "
        f"loaded from it is not 2:4. {_CHOOSE_SPARSE}"
    )


def warn_of_surprises(
    weights: Mapping[str, WeightState], masked: Mapping[str, WeightState], faulty: list[str]
) -> None:
    """`masked` are the weights that the run has ended by pruning."""
    if faulty:
        warn(
            f"These weights should be 2:4, and are not: {listing(faulty)}. They may hold NaN or "
            "infinity, so check whether the run diverged."
        )
    running = {name: own for name, own in weights.items() if own.phase_gemms.forward.sparse}
    if unused := [name for name, weight in running.items() if not weight.is_used]:
        warn(
            f"These layers were never trained, or never called, so they stay dense: "
            f"{listing(unused)}."
        )
    if any(weight.is_constant and not weight.is_fixed for weight in masked.values()):
        warn(
            "The run has pruned the base model under the adapters. Saved alone and loaded onto the "
            "original base, they compute something else: save the base model too, or the result "
            "of lightning_sp24.merge_lora()."
        )


@torch.no_grad()
def check_saved(weights: Mapping[str, WeightState], state_dict: dict[str, Tensor]) -> None:
    """A weight that is swapped in, such as an average, is saved as the layer computes with it.

    Other code may have had a hand in `state_dict` too. A shard is left to the run's last check.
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
