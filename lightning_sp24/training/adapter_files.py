"""Saving a frozen base that a run has pruned in the files of its PEFT adapters.

PEFT loads every tensor in such a file, so the original base and that file give the trained model.
"""

import functools
import inspect
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from lightning_sp24.conversion.structure import clean_name
from lightning_sp24.errors import listing
from lightning_sp24.weights.state import WeightState


def include_bases(model: nn.Module, weights: Iterable[WeightState]) -> None:
    """Has each `PeftModel` save the frozen ones among `weights` too, even after the run."""
    # One that the last phase unmasks has to resume from the original.
    masked = (weight for weight in weights if weight.schedule[-2].masks_weight)
    frozen = {id(weight.store.parameter): weight for weight in masked if weight.is_constant}
    for adapted in model.modules():
        if any(cls.__name__ == "PeftModel" for cls in type(adapted).__mro__):
            named = adapted.named_parameters()
            bases = {clean_name(key): frozen[id(base)] for key, base in named if id(base) in frozen}
            for weight in bases.values():
                weight.is_saved_with_adapters = True
            if bases:
                vars(adapted)["save_pretrained"] = functools.partial(_save, adapted, set(bases))


def _save(adapted: Any, keys: Collection[str], /, *args: Any, **kwargs: Any) -> None:
    save = type(adapted).save_pretrained
    save(adapted, *args, **kwargs)
    given = inspect.signature(save).bind(adapted, *args, **kwargs).arguments
    if not given.get("is_main_process", True):
        return
    # A trainer's state dict has gathered any shards, but may lack the frozen weights.
    named = *adapted.named_parameters(), *(kwargs.get("state_dict") or {}).items()
    bases = {clean_name(key): value.detach() for key, value in named if clean_name(key) in keys}
    if split := [key for key, base in bases.items() if type(base) is not Tensor or base.dim() < 2]:
        raise RuntimeError(
            f"The adapters are saved without the pruned weights of {listing(split, 3)}, which are "
            "sharded, so they are incomplete. Pass save_pretrained the whole model's `state_dict`."
        )
    # Until they are pruned, they are the original's.
    pruned = {key: base.cpu().contiguous() for key, base in bases.items() if _has_zeros(base)}
    for name in (given.get("selected_adapters") or adapted.peft_config) if pruned else ():
        stem = Path(given["save_directory"], "" if name == "default" else name, "adapter_model")
        if given.get("safe_serialization", True):
            path = stem.with_suffix(".safetensors")
            save_file(load(path.read_bytes()) | pruned, path, {"format": "pt"})
        else:
            torch.save(torch.load(path := stem.with_suffix(".bin")) | pruned, path)


def _has_zeros(weight: Tensor) -> bool:
    return bool(4 * weight.count_nonzero() <= 3 * weight.numel())
