"""Everything a converted layer holds beyond its parameters. None of it is in the state dict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.autograd.config import LayerConfig
from lightning_sp24.autograd.function import Parts, eager_linear, traced_linear
from lightning_sp24.autograd.plan import Plan, plan_for
from lightning_sp24.ops.usage import Usage
from lightning_sp24.tensor import Sparse24Tensor


class SparseWeight:
    """On its own, a layer chooses its mask and packs its weight at every call, and so is right in
    any loop. A run, which hears of every update, uses `ManagedWeight` to save that work.
    """

    observer: Callable[[Tensor, Tensor], Tensor] | None = None
    """Is shown the input and the output while the layer runs dense, and gives the output back."""

    def __init__(
        self,
        config: LayerConfig,
        usage: Usage,
        mask: Tensor | None = None,
        known_used: bool = False,
    ) -> None:
        """A copy of a layer that is in a run keeps that run's `mask`."""
        self.config, self.usage, self._mask = config, usage, mask
        self.known_used = known_used
        """Whether the layer is known to have run on some rank, perhaps before a checkpoint."""

    @property
    def is_used(self) -> bool:
        return self.known_used or self.usage.calls > 0

    @property
    def masks_weight(self) -> bool:
        return self.config.enabled and self.config.target == "weight"

    def configure(self, **changes: Any) -> None:
        self.config = self.config._replace(**changes)

    def mask(self) -> Tensor | None:
        """The compact mask that lasts between calls, if there is one."""
        return self._mask

    def zero_pruned_(self, matrix: Tensor) -> None:
        """Zero what the forward pass leaves out, in the weight or in a copy of it."""
        backend = self.config.backend
        if (mask := self.mask()) is None:
            mask = ops.select_mask(matrix, self.config.rule, backend)
        ops.apply_mask_(matrix, mask.to(matrix.device), backend)

    def masked_copy(self, like_weight: Tensor) -> Tensor:
        copy = like_weight.clone()
        self.zero_pruned_(copy.t() if self.config.transposed else copy)
        return copy

    def follow(self, device: torch.device) -> None:
        """The weight has moved, or has been cast."""
        self.usage.follow(device)
        if self._mask is not None:
            with torch.inference_mode(False):
                self._mask = self._mask.to(device)

    def release(self) -> None:
        """The layer is about to get another owner, or none."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy computes the same function, but no run will tell it when its weight changes.
        config = self.config._replace(repacks=False)
        return SparseWeight, (config, self.usage, self.mask(), self.known_used)

    # ---- A call of the layer ----

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        if ops.all_eager(x, weight):
            plan = plan_for(self.config, x, weight, bias, True, self.caches(weight), training)
            return eager_linear(x, weight, bias, plan, self)
        if isinstance(x, Sparse24Tensor):
            raise TypeError(
                "A 2:4 layer takes a dense input, as tensor cores take only one sparse operand. "
                "Call .to_dense() on it, or give it to an ordinary nn.Linear."
            )
        plan = plan_for(self.config, x, weight, bias, False)
        return traced_linear(x, weight, bias, plan, self._settled_mask(), self.usage.token)

    def lend(self, plan: Plan, weight: Tensor) -> tuple[Parts, Tensor | None]:
        return (None, None, self._settled_mask(), None), None

    def take(self, parts: Parts) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def caches(self, weight: Tensor) -> bool:
        """Whether it will keep what a call packs."""
        return False

    def _settled_mask(self) -> Tensor | None:
        """None if the call has to choose its own. Unlike `mask`, a graph can trace it."""
        return self._mask
