"""Saving and loading a converted weight through the state dict."""

import traceback
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from lightning_sp24 import masks, ops
from lightning_sp24.errors import warn
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.stack import as_matrix


class ConvertedModule(nn.Module):
    """A layer or a module of experts, whose states follow its weights through moves and loads."""

    def sp24_states(self) -> dict[str, LayerState]:
        """The state of each converted parameter, by its name."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for name, state in self.sp24_states().items():
            state.follow(getattr(self, name).device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, state in self.sp24_states().items():
            if not keep_vars and prefix + name in destination:
                _finish_entry(state, destination, prefix + name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        loaded = [state for key, state in self.sp24_states().items() if prefix + key in state_dict]
        for state in loaded:
            state.before_load()
        super()._load_from_state_dict(state_dict, prefix, *args)
        for state in loaded:
            state.after_load()


def zero_pruned_(state: LayerState, like_weight: Tensor) -> None:
    """Zero what the forward pass leaves out, in the weight or in a copy of it."""
    matrix, config = as_matrix(like_weight, state.transposed), state.config
    ops.apply_mask_(matrix, ops.select_mask(matrix, config.rule, config.backend), config.backend)


def _finish_entry(state: LayerState, state_dict: dict[str, Any], key: str) -> None:
    """Mask a weight's entry for `save_pretrained`, whose files are loaded without this package.
    Otherwise it stays a view, which loops resume from and other code writes through.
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


def _is_in_save_pretrained() -> bool:
    """Whether a `save_pretrained` is running. transformers and diffusers offer no hook for it."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in frames)


def _looks_24(state: LayerState, entry: Tensor) -> bool:
    return masks.is_24(as_matrix(entry, state.transposed)[:64, :64].cpu())
