"""Saving and loading a converted weight through the state dict."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.errors import warn
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.stack import as_matrix


def zero_pruned_(state: LayerState, like_weight: Tensor) -> None:
    """Zero what the forward pass leaves out, in the weight or in a copy of it."""
    matrix, config = as_matrix(like_weight, state.transposed), state.config
    ops.apply_mask_(matrix, ops.select_mask(matrix, config.rule, config.backend), config.backend)


def finish_entry(state: LayerState, state_dict: dict[str, Any], key: str) -> None:
    """A state dict's entries are views, which loops resume from and other code writes through. So
    they are masked only for `save_pretrained`, whose files are loaded without this package.
    """
    entry = state_dict[key]
    if state.gemms.forward.sparse == "input" and state.usage.calls:
        warn(
            "This model prunes activations, which saved weights cannot express: loaded the plain "
            "way, it computes something else. After loading, call lightning_sp24.convert() with "
            "the same `layers`."
        )
    if not state.gemms.masks_weight or entry.is_meta:
        return
    is_whole = type(entry) is Tensor and entry.dim() > 1
    if is_whole and _is_in_save_pretrained():
        zero_pruned_(state, masked := entry.clone())
        state_dict[key] = entry if masked.equal(entry) else masked
    elif not state.is_in_run and not (is_whole and _looks_24(state, entry)):
        warn(
            "The state dict of a converted model holds unmasked weights, for your loop to resume "
            "from: loaded without convert(), it computes something else. To save the 2:4 model, "
            "use save_pretrained(), or call lightning_sp24.restore() on it, or on a copy, first."
        )


@contextlib.contextmanager
def loading(states: Sequence[LayerState]) -> Iterator[None]:
    for state in states:
        state.before_load()
    yield
    for state in states:
        state.after_load()


def _is_in_save_pretrained() -> bool:
    """transformers, diffusers and the hub's mixin all have this method, and none has a hook."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in frames)


def _looks_24(state: LayerState, entry: Tensor) -> bool:
    return masks.is_24(as_matrix(entry, state.transposed)[:64, :64].cpu())
