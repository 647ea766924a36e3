"""Everything a converted layer holds beyond its parameters. None of it is in the state dict."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from lightning_sp24 import masks, ops
from lightning_sp24.backends import noise
from lightning_sp24.core import portable
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.function import Parts, eager_linear, traced_linear
from lightning_sp24.core.plan import Plan, plan_for
from lightning_sp24.errors import warn
from lightning_sp24.ops.usage import Usage
from lightning_sp24.tensor import Sparse24Tensor
from lightning_sp24.weights.stack import as_matrix
from lightning_sp24.weights.watch import on_real_tensors, unwatched


class LayerState:
    """On its own, a layer chooses its mask and packs its weight at every call, and so is right in
    any loop. A run, which hears of every update, uses `WeightState` to save that work.
    """

    observer: Callable[..., Tensor] | None = None
    """Is shown the input and the output while the layer runs dense, and gives the output back."""
    rests = False
    """Whether the layer runs dense in a sparse phase, because its run is not training it."""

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
        self.zero_pruned_(as_matrix(copy, self.config.transposed))
        return copy

    def state_dict_entry(self, entry: Tensor) -> Tensor:
        """What `state_dict()` gives for the weight of a layer that is in a run, or was."""
        return self.masked_copy(entry)

    def check_unmasked_save(self, matrix: Tensor) -> None:
        """A loop of the user's needs the unmasked weight to resume, so that is what is saved."""
        is_readable = type(matrix) is Tensor and matrix.dim() == 2 and not matrix.is_meta
        if is_readable and masks.is_24(matrix[:64, :64].cpu()):
            return
        warn(
            "The state dict of a converted model holds unmasked weights: loaded without convert(), "
            "it computes something else. To save the 2:4 model, call lightning_sp24.restore() on "
            "it, or on a copy, first."
        )

    def conceal(self, for_graph: bool = False) -> None:
        """Other code is about to read or write the weight."""

    def expose(self) -> None:
        """Our own code is about to change the unmasked weight."""

    def before_load(self) -> None:
        """`load_state_dict` is about to write the weight."""

    def before_move(self) -> None:
        if self.usage.is_concealed:
            self.conceal()  # which takes over any write that is still on its way

    def after_move(self, device: torch.device) -> None:
        self.follow(device)
        if self.config.weight_grad == "mvue":
            noise.key(device)  # now, as it must not be created inside a CUDA graph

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
        # One of a concealed weight has its zeros, and as an EMA it has to be free to fill them in.
        is_plain = self.rests or self.usage.is_concealed
        config = self.config._replace(repacks=False, sparse_backward="")
        if is_plain:
            config = config._replace(enabled=False, dense_fp8=False)
        with unwatched():
            mask = None if is_plain else self.mask()
        return LayerState, (config, self.usage, mask, self.known_used)

    # ---- A call of the layer ----

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool) -> Tensor:
        if ops.all_eager(x, weight):
            with unwatched():
                plan = plan_for(self.config, x, weight, bias, True, self.caches(weight), training)
                if plan.prunes or plan.fp8 or plan.sparse_backward:
                    return eager_linear(x, weight, bias, plan, self)
        if not (self.config.enabled or self._traces_unpruned(x, weight, bias)):
            return F.linear(x, weight.t() if self.config.transposed else weight, bias)
        if isinstance(x, Sparse24Tensor):
            raise TypeError(
                "A 2:4 layer takes a dense input, as tensor cores take only one sparse operand. "
                "Call .to_dense() on it, or give it to an ordinary nn.Linear."
            )
        if portable.is_recording():
            return portable.linear(self.config, x, weight, bias, self._mask_to_record(weight))
        if torch._C._are_functorch_transforms_active():
            return portable.linear(self.config, x, weight, bias, None)
        plan = plan_for(self.config, x, weight, bias, False)
        return traced_linear(x, weight, bias, plan, *self.for_graph())

    def for_graph(self) -> tuple[Tensor | None, Tensor]:
        """The mask, unless the call has to choose its own, and the token of its usage."""
        return self._settled_mask() if self.config.enabled else None, self.usage.token

    def _traces_unpruned(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if isinstance(x, Sparse24Tensor) or portable.is_needed():
            return False
        plan = plan_for(self.config, x, weight, bias, False)
        return plan.fp8 or plan.sparse_backward

    def lend(self, plan: Plan, weight: Tensor) -> tuple[Parts, Tensor | None]:
        return (None, None, self._settled_mask(), None), None

    def take(self, parts: Parts) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def caches(self, weight: Tensor) -> bool:
        """Whether it will keep what a call packs."""
        return False

    def _real_weight(self, weight: Tensor) -> Tensor:
        return weight

    def _mask_to_record(self, weight: Tensor) -> Tensor:
        """A boolean matrix, which the recording holds as a constant."""
        weight = self._real_weight(weight)
        if (
            self.config.target == "activation"
            or not isinstance(weight, nn.Parameter)
            or is_fake(weight)
        ):
            raise RuntimeError(
                "torch.jit.trace and ONNX export cannot record a layer that chooses its mask at "
                "every call. Call lightning_sp24.restore() on a copy of the model, and export that."
            )
        with on_real_tensors():
            matrix = weight.t() if self.config.transposed else weight
            if self.usage.is_concealed or (mask := self._settled_mask()) is None:
                mask = ops.select_mask(matrix, self.config.rule, self.config.backend)
            return masks.expand(mask, *matrix.shape)

    def _settled_mask(self) -> Tensor | None:
        """None if the call has to choose its own. Unlike `mask`, a graph can trace it."""
        return self._mask
