"""One weight's sparsity, for as long as a run looks after it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_sp24 import masks, ops
from lightning_sp24.autograd.function import Parts
from lightning_sp24.autograd.plan import Plan
from lightning_sp24.weights.saved import SavedLayer
from lightning_sp24.weights.sparse_weight import SparseWeight
from lightning_sp24.weights.store import WeightStore

if TYPE_CHECKING:
    from lightning_sp24.weights.group import WeightGroup


class ManagedWeight(SparseWeight):
    """Its mask lasts between refreshes, and its packed copies between updates. The hidden values
    stay in the parameter until the run ends. What reads a sharded weight is a collective.
    """

    group: "WeightGroup"
    """It says when those expire, for many weights at once."""
    _mask: Tensor

    def __init__(
        self, alone: SparseWeight, store: WeightStore, fixed_mask: Tensor | None, is_adapted: bool
    ) -> None:
        """A `fixed_mask` never changes. `is_adapted` marks part of a PEFT base."""
        self.prunes_weight = alone.config.target == "weight"
        config = alone.config._replace(
            enabled=False, repacks=self.prunes_weight and store.is_sharded
        )
        super().__init__(config, alone.usage, fixed_mask)
        self.store, self.is_fixed, self.is_adapted = store, fixed_mask is not None, is_adapted
        if self.prunes_weight and fixed_mask is None:
            self._mask = store.new_mask()
        self._previous_mask = store.new_mask() if self.prunes_weight and not self.is_fixed else None
        self.input_norms: Tensor | None = None
        """What calibration found, by which every later mask weighs the columns."""
        self.is_released = False
        self._finished: SavedLayer | None = None
        self._lent: Any = None
        self.usage.follow(store.device)

    @property
    def is_constant(self) -> bool:
        """Other frozen weights may change unseen, as those of an averaged teacher do."""
        return self.is_adapted and not self.store.parameter.requires_grad

    @property
    def is_masked(self) -> bool:
        """A layer that never ran may have its weight read directly, and is left whole."""
        return self.masks_weight and self.is_used and not self.is_released

    def configure(self, **changes: Any) -> None:
        super().configure(**changes)
        self.group.member_changed()

    def mask(self) -> Tensor | None:
        self.group.settle_masks()
        return self._settled_mask() if self.config.enabled else None

    def masked_copy(self, like_weight: Tensor) -> Tensor:
        copy = like_weight.clone()
        if (local := self.store.local(copy)).shape == self.store.shape:
            self.zero_pruned_(local)
        else:
            self._zero_part_(local)
        return copy

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        """Take a whole weight that calibration has pruned. Its zeros give the next mask."""
        self.store.write(pruned)
        self.input_norms, self.known_used = input_norms, True
        self.group.member_changed()

    def scores(self) -> Tensor:
        """This rank's part of the matrix by whose magnitudes the mask is chosen."""
        local = self.store.local()
        if self.input_norms is None:
            return local
        return local * self.store.cut(self.input_norms.expand(self.store.shape)).to(local.device)

    def prune(self, remember: bool) -> None:
        """Zero the masked weights. With `remember`, `save` can still give their values."""
        mask, store = self.mask(), self.store
        if remember:
            self._finished = self._summary()
        if mask is not None and self.is_masked:
            if self._finished:
                hidden = masks.hidden_values(store.local(), store.cut_mask(mask))
                self._finished = replace(self._finished, pruned=hidden)
            self._zero_part_(store.local())

    def follow(self, device: torch.device) -> None:
        self.group.packed.pop(self, None)
        if self.store.is_sharded:  # its masks stay where it computes
            return
        super().follow(device)
        if self._previous_mask is not None:
            with torch.inference_mode(False):
                self._previous_mask = self._previous_mask.to(device)

    def release(self) -> None:
        self.is_released, self.usage.measure_energy = True, False
        self.group.member_changed()

    # ---- Checkpoints ----

    def save(self, with_weight: bool) -> SavedLayer:
        """Without `with_weight`, the checkpoint leaves this layer's weight out."""
        saved, store = self._finished or self._summary(), self.store
        if saved.mask is not None and not with_weight and self.input_norms is not None:
            return replace(saved, kept=masks.hidden_values(store.read(), ~saved.mask))
        if saved.mask is None or not with_weight:
            return replace(saved, mask=None, previous_mask=None, pruned=None)
        if not saved.used or (self._finished and not store.is_sharded):
            return saved  # without reading the weight, which may have been packed since
        local = store.local()
        if self._finished:
            local = masks.with_hidden_values(local, store.cut_mask(saved.mask), saved.pruned)
        return replace(saved, pruned=masks.hidden_values(store.gather(local), saved.mask))

    def load(self, saved: SavedLayer) -> bool:
        """False if the weight is not the one that was saved, and is left as it is."""
        store, norms = self.store, saved.input_norms
        self.configure(enabled=saved.enabled)
        self.known_used = saved.used
        self.input_norms = None if norms is None else norms.to(store.device, copy=True)
        matches = saved.mask is None or self._load_values(saved, saved.mask.to(store.device))
        if matches and saved.mask is not None:
            self._mask.copy_(saved.mask)
        elif self.masks_weight and not self.is_fixed:
            self.group.select_masks([self])
        if self._previous_mask is not None:
            previous = saved.previous_mask if matches else None
            self._previous_mask.copy_(self._mask if previous is None else previous)
        return matches

    def _load_values(self, saved: SavedLayer, mask: Tensor) -> bool:
        store = self.store
        if saved.kept is not None:
            zeros = store.local().new_zeros(store.shape)
            store.write(masks.with_hidden_values(zeros, ~mask, saved.kept))
        if saved.used and (store.nonzeros() & ~mask).any():
            hidden = masks.hidden_values(store.read(), mask)
            assert hidden is not None
            return saved.pruned is not None and hidden.equal(saved.pruned.to(hidden))
        if saved.pruned is not None:
            store.write(masks.with_hidden_values(store.read(), mask, saved.pruned))
        return True

    def _summary(self) -> SavedLayer:
        def copied(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to("cpu", copy=True)

        return SavedLayer(
            self.config.target,
            *self.store.shape,
            transposable=self.config.rule.transposable,
            enabled=self.config.enabled,
            used=self.is_used,
            fixed=self.is_fixed,
            mask=copied(self.mask()),
            previous_mask=copied(self._previous_mask if self.group.has_previous_masks else None),
            input_norms=copied(self.input_norms),
        )

    def _zero_part_(self, local: Tensor) -> None:
        mask = self.store.cut_mask(self._mask).to(local.device)
        ops.apply_mask_(local, mask, self.config.backend)

    # ---- A call of the layer ----

    def lend(self, plan: Plan, weight: Tensor) -> tuple[Parts, Tensor | None]:
        group, self._lent = self.group, None
        # A captured graph has to pack at every replay.
        is_capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if not group.has_masks or is_capturing or weight.is_inference():
            return super().lend(plan, weight)
        # Fused optimizers and writes to `.data` move neither the version nor the pointer. The
        # group covers those; the key catches the rest.
        how = plan.backend, plan.dtype, plan.fp8, torch.is_inference_mode_enabled()
        key = weight.data_ptr(), weight._version, how
        known_key, parts = group.packed.get(self, (None, None))
        if known_key == key and (parts[1] is not None or not plan.gives_columns):
            return parts, None
        self._lent = key if self.caches(weight) else ()
        if group.masks_are_due and self not in group.called:
            return (None, None, None, None), self._mask
        return (None, None, self._mask, None), None

    def take(self, parts: Parts) -> None:
        if self._lent is not None:
            self.group.called.add(self)
            if self._lent:
                self.group.packed[self] = self._lent, parts

    def after_backward(self) -> None:
        if self.group.frees_in_backward:  # so that memory is freed as the gradients grow
            self.group.packed.pop(self, None)

    def caches(self, weight: Tensor) -> bool:
        return self.group.caches and (weight.requires_grad or self.is_adapted)

    def _settled_mask(self) -> Tensor | None:
        return self._mask if self.group.has_masks and not self.group.masks_are_due else None
