"""Making `state_dict()` give the masked model.

Every way of saving goes through it, including those that a trainer announces to no callback.
"""

import warnings
from typing import Any

from torch import nn

from lightning_sp24.errors import Sparse24Warning


def is_masking_state_dict(layer: nn.Module) -> bool:
    return _mask_entry in layer._state_dict_hooks.values()


def mask_state_dict(layer: nn.Module) -> None:
    if not is_masking_state_dict(layer):
        layer.register_state_dict_post_hook(_mask_entry)


def unmask_state_dict(layer: nn.Module) -> None:
    for key, hook in list(layer._state_dict_hooks.items()):
        if hook is _mask_entry:
            del layer._state_dict_hooks[key]


def _mask_entry(layer: nn.Module, state_dict: dict[str, Any], prefix: str, _: object) -> None:
    # A plain function that reads the layer, so that it is right on a copy of the model too.
    owners = vars(layer).get("sp24_stacks") or {"weight": vars(layer).get("sp24")}
    for name, owner in owners.items():
        if not (owner and owner.config.enabled and owner.is_used):
            continue
        if owner.config.target == "activation":
            warnings.warn(
                "This model prunes activations, which saved weights cannot express: loaded the "
                "plain way, it computes something else. After loading, call "
                "lightning_sp24.convert() with the same `layers`.",
                Sparse24Warning,
                stacklevel=1,
            )
            continue
        entry = state_dict[prefix + name]
        # keep_vars=True asks for the live parameters, and bypassing FSDP1's wrapper for its slices.
        if not isinstance(entry, nn.Parameter) and entry.dim() > 1:
            state_dict[prefix + name] = owner.state_dict_entry(entry)
