"""Everything a converted layer holds beyond its parameters. None of it is in the state dict."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from lightning_sp24.backends import noise
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import DENSE, MVUE, Gemm, Gemms
from lightning_sp24.core.operands import Cast
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.internals import pytorch
from lightning_sp24.ops.usage import Usage

_PICKLE_VERSION = 1


class KeptCast:
    """A cast that one call leaves for another, with the terms on which that may use it.

    A write to `.data` leaves no trace. So a cast is kept only while no such write can matter.
    """

    is_open = False
    """Whether calls may use it now."""
    _entry: tuple[Tensor, object, Cast] | None = None

    def get(self, source: Tensor, how: object) -> Cast | None:
        entry = self._entry
        fits = entry is not None and entry[0] is source and entry[1] == _terms(source, how)
        return entry[2] if entry and fits else None

    def set(self, source: Tensor, how: object, cast: Cast) -> None:
        self._entry = source, _terms(source, how), cast

    def clear(self) -> None:
        self._entry = None


class LayerState:
    """A layer prunes whatever its weight holds at every call, and so is right after any write.

    In a run the weight is masked already, and pruning it changes nothing.
    """

    is_in_run = False
    mask: Tensor | None = None
    """The compact mask, while a run keeps the weight zero outside it."""
    repacks = False
    """Whether backward packs again. A sharded model's packed copies would be a quarter of it."""
    is_split = False
    """Whether tensor parallelism has left each rank a shard to multiply by."""
    observer: Callable[..., Tensor] | None = None
    """Is shown the input and the output while the layer runs dense, and gives the output back."""
    ready: tuple[Tensor, Tensor] | None = None
    """An input that the layer is about to get, and its output, computed with its siblings'."""
    packed: KeptCast | None = None
    """The packed weight, from a training call until activation checkpointing repeats that call."""
    is_recomputed = False
    """Whether activation checkpointing has repeated a call."""
    ended_recomputation = False
    """Whether the latest recomputation stopped at this layer, without using its output."""

    def __init__(self, config: LayerConfig, gemms: Gemms, transposed: bool, usage: Usage) -> None:
        self.config, self.gemms, self.usage = config, gemms, usage
        self.transposed = transposed
        """Whether the weight is stored as [in, out]."""

    @classmethod
    def start(cls, config: LayerConfig, transposed: bool, device: torch.device) -> Self:
        if config.weight_grad == MVUE:
            noise.restart(device)
        return cls(config, config.gemms(), transposed, Usage(device))

    def rests(self, is_training: bool) -> bool:
        """Whether this call evaluates a model that only training approximates."""
        return self.gemms.training_only and not (is_training or torch.is_grad_enabled())

    def take_ready(self, x: object) -> Tensor | None:
        if self.ready is None or self.ready[0] is not x:
            return None
        (_, output), self.ready = self.ready, None
        return output

    def switch(self, enabled: bool) -> None:
        self.gemms = self.config.gemms(enabled)

    def follow(self, device: torch.device) -> None:
        """The weight has moved, or has been cast."""
        self.usage.follow(device)
        if self.config.weight_grad == MVUE:
            noise.key(device)  # now, as it must not be created inside a CUDA graph

    def before_load(self) -> None:
        """`load_state_dict` is about to write the weight."""

    def after_load(self) -> None:
        """`load_state_dict` has written the weight."""

    def release(self, masked: bool = True) -> None:
        """The layer is about to get another state, or none. Unless the weight is to stay `masked`,
        it gets back the pruned values that are held.
        """

    def unpickled_in(self, layer: object) -> "LayerState":
        """The state to use in an unpickled `layer`. Those of older releases convert themselves."""
        return self

    def gemms_of_copy(self) -> Gemms:
        return DENSE if self.gemms.training_only else self.gemms

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_split:
            raise TypeError(
                "A layer that tensor parallelism splits cannot be copied or pickled during a run. "
                "Copy the model before the run starts, or use its state_dict()."
            )
        copied = self.gemms_of_copy()
        gemms = [gemm._asdict() for gemm in copied[:3]]
        fields = self.config._asdict(), gemms, copied.gradient, self.transposed, self.usage
        return _unpickle, (_PICKLE_VERSION, *fields)


def _unpickle(
    version: int,
    config: dict[str, Any],
    gemms: list[dict[str, Any]],
    gradient: GradientMode,
    transposed: bool,
    usage: Usage,
) -> LayerState:
    if version > _PICKLE_VERSION:
        raise ValueError("This model was pickled by a newer lightning_sp24. Upgrade it.")
    forward, dgrad, wgrad = (Gemm(**gemm) for gemm in gemms)
    current = Gemms(forward, dgrad, wgrad, gradient)
    return LayerState(LayerConfig(**config), current, transposed, usage)


def _terms(source: Tensor, how: object) -> tuple[object, ...]:
    stream = source.is_cuda and pytorch.current_stream(source.get_device())
    return how, stream, source.data_ptr(), source.is_inference() or source._version
