"""Everything a converted layer holds beyond its parameters. None of it is in the state dict."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.backends.base import Packed
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn.observer import Observer
from lightning_sp24.nn.products import Products
from lightning_sp24.rules import Rule
from lightning_sp24.usage import Usage

Target = Literal["weight", "activation"]


@dataclass(frozen=True)
class _Cache:
    packed: Packed
    key: tuple[object, ...]


class LayerState:
    """On its own, a layer chooses its mask and packs its weight at every call, and so is right in
    any loop. A controller, which knows when weights change, sets `holds_mask` and `caches` to save
    that work.
    """

    def __init__(
        self, target: Target, rule: Rule, gradient: GradientMode, backend: str, device: torch.device
    ) -> None:
        self.target = target
        self.rule = rule
        self.gradient = gradient
        self.backend = backend
        self.products = Products()
        self.enabled = True
        self.usage = Usage(device)

        self.mask: Tensor | None = None
        """The weight's compact mask. If None, the next call chooses one."""
        self.holds_mask = False
        """Whether a mask that an eager call chooses is kept in `mask`."""
        self.caches = False
        """Whether the packed weight is kept until `drop_cache`."""
        self.drops_cache_in_backward = False
        """Set for a step's last micro-batch, so that memory is freed as the gradients grow."""
        self.repacks_in_backward = False
        """Set for a sharded weight, whose packed copies would add up to a quarter of the model."""
        self.ran_eagerly = False
        self.known_used = False
        """Whether the layer is known to have run on some rank, perhaps before a checkpoint."""
        self.observer: Observer | None = None
        """Is shown the inputs and output gradients while the layer runs dense."""
        self._cache: _Cache | None = None

    @property
    def is_used(self) -> bool:
        return self.known_used or self.usage.calls > 0

    def pack(self, weight: Tensor, dtype: torch.dtype, backend: str, columns: bool) -> Packed:
        """The packed weight. It may hold the `columns` orientation even if that is not needed."""
        if not (self.holds_mask and _is_reusable(weight)):
            return self._pack_now(weight, dtype, backend, columns)

        self.ran_eagerly = True
        # Fused optimizers and writes to `.data` move neither the version nor the pointer. The
        # controller covers those; the key catches the rest.
        key = weight.data_ptr(), weight._version, dtype, backend
        cache = self._cache
        if cache and cache.key == key and (cache.packed.columns is not None or not columns):
            self.usage.record(backend)
            return cache.packed

        self._cache = None
        if self.mask is not None:
            self.mask = self.mask.to(weight.device)
        with torch.inference_mode(False):  # training must be able to reuse what validation made
            packed = self._pack_now(weight, dtype, backend, columns)
        self.mask = packed.mask
        if self.caches:
            self._cache = _Cache(packed, key)
        return packed

    def drop_cache(self) -> None:
        self._cache = None

    def release(self) -> None:
        """Go back to running without a controller."""
        self.mask = self._cache = None
        self.holds_mask = self.caches = self.drops_cache_in_backward = False
        self.repacks_in_backward = False

    def follow(self, device: torch.device) -> None:
        self.usage.follow(device)
        self.drop_cache()
        if self.mask is not None:
            self.mask = self.mask.to(device)

    def _pack_now(self, weight: Tensor, dtype: torch.dtype, backend: str, columns: bool) -> Packed:
        keep = self.rule if self.mask is None else self.mask
        return ops.sparsify(weight, dtype, keep, backend, columns=columns, usage=self.usage)

    def __getstate__(self) -> dict[str, Any]:
        # A copy computes the same function, but no controller will tell it when its weight changes.
        alone = {"_cache": None, "caches": False, "holds_mask": False, "observer": None}
        return self.__dict__ | alone


def _is_reusable(weight: Tensor) -> bool:
    """Whether this call's results may outlive it. A graph has to repack at every replay."""
    return ops.is_eager(weight) and not (
        weight.is_inference() or (weight.is_cuda and torch.cuda.is_current_stream_capturing())
    )
