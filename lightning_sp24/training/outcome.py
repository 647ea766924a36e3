"""Making sure that what a run hands back, or saves, is what it says."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sp24 import masks
from lightning_sp24.conversion.structure import clean_name
from lightning_sp24.errors import listing, warn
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
        for state in (it.get(parameter, {}) for it in states):
            for copy in map(state.get, _COPIES_OF_WEIGHTS):
                if isinstance(copy, Tensor) and copy.shape == parameter.shape:
                    weight.zero_part_(weight.store.local(copy))


def is_sparse(weights: Mapping[str, WeightState]) -> bool:
    trained = [it for it in weights.values() if it.prunes_weight and it.is_trained]
    return any(it.is_masked for it in trained) and all(it.masks_weight for it in trained)


def warn_of_missed_dense_phase(steps: int, start: int) -> None:
    warn(
        f"The run ended after {steps} steps, before its masks would be dropped at step "
        f"{start}. So the model is 2:4, not dense. Train it further without the callback, or plan "
        "a shorter run."
    )


def warn_of_missed_sparsity(steps: int, due: int) -> None:
    warn(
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
    running = {name: it for name, it in weights.items() if it.config.enabled}
    if unused := [name for name, it in running.items() if not it.is_used]:
        warn(
            f"These layers were never trained, or never called, so they stay dense: "
            f"{listing(unused)}."
        )
    if any(it.is_constant and not it.is_fixed for it in masked.values()):
        warn(
            "The run has pruned the base model under the adapters. Saved alone and loaded onto the "
            "original base, they compute something else: save the base model too, or the result "
            "of lightning_sp24.merge_lora()."
        )


@torch.no_grad()
def check_saved(weights: Mapping[str, WeightState], state_dict: Mapping[str, Tensor]) -> None:
    """Other code may have had a hand in `state_dict`. A shard is left to the run's last check."""
    entries = {clean_name(key): value for key, value in state_dict.items()}
    faulty = [
        name
        for name, it in weights.items()
        if it.is_masked
        and not it.store.is_sharded
        and (entry := entries.get(weight_key(name, it.store.layer))) is not None
        and not masks.is_24(oriented(it.store.layer, entry))
    ]
    if faulty:
        warn(
            f"These weights run 2:4, but are not in the checkpoint that is being written: "
            f"{listing(faulty)}. Check what edits the state dict, and the loss for NaN."
        )
