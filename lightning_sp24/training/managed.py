"""One converted layer, for as long as a run looks after it."""

from dataclasses import replace

from torch import Tensor

from lightning_sp24 import ops
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn import structure
from lightning_sp24.nn.linear import SparseLayer, make_dense
from lightning_sp24.training.checkpoint import SavedLayer, pruned_values, with_pruned_values
from lightning_sp24.training.keep import FixedMask
from lightning_sp24.training.masters import Master
from lightning_sp24.training.schedule import Phase
from lightning_sp24.training.shards import Part
from lightning_sp24.training.state_dicts import mask_state_dict, unmask_state_dict


class ManagedLayer:
    def __init__(
        self,
        layer: SparseLayer,
        master: Master,
        fixed: FixedMask | None,
        adapted: bool,
        was_sparse: bool,
    ) -> None:
        """`adapted` marks part of a PEFT base; `was_sparse`, a layer the user converted."""
        self.layer, self.state, self.master = layer, layer.sp24, master
        self.prunes_weight = self.state.target == "weight"
        self.is_fixed = fixed is not None
        self.previous_mask: Tensor | None = None
        self.input_norms: Tensor | None = None
        self._adapted, self._was_sparse = adapted, was_sparse
        self._device = self.part.device
        self._finished: SavedLayer | None = None

        self.state.enabled = False
        self.state.holds_mask = self.prunes_weight
        if fixed is not None:
            self.state.mask, self.state.rule = fixed
        self.state.repacks_in_backward = self.master.is_gathered
        mask_state_dict(layer)

    @property
    def parameter(self) -> Tensor:
        return self.master.parameter

    @property
    def part(self) -> Part:
        return self.master.part()

    @property
    def is_constant(self) -> bool:
        """Other frozen weights may change unseen, as those of an averaged teacher do."""
        return self._adapted and not self.parameter.requires_grad

    @property
    def is_masked(self) -> bool:
        """A layer that never ran may have its weight read directly, and is left whole."""
        return self.prunes_weight and self.state.enabled and self.state.is_used

    @property
    def _was_taken_away(self) -> bool:
        """A run that failed unnoticed is still here when the user calls `restore` or `convert`."""
        return getattr(self.layer, "sp24", None) is not self.state

    def begin_batch(self, phase: Phase, ends_step: bool, measured: bool) -> None:
        state = self.state
        state.enabled, state.gradient = phase.enabled, GradientMode(phase.gradient)
        state.usage.follow(self._device)
        if not self.prunes_weight:
            state.usage.measure_energy = measured and ends_step
        elif not self.master.is_gathered:
            state.caches = self.parameter.requires_grad or self.is_constant
            state.drops_cache_in_backward = ends_step and not self.is_constant

    def expire_mask(self) -> None:
        state = self.state
        lasts = self.is_fixed or (self.is_constant and state.enabled and state.mask is not None)
        if lasts or not self.prunes_weight:
            return
        self.previous_mask = state.mask if state.enabled else None
        state.mask = None
        state.drop_cache()
        # An eager layer chooses its mask in the pass that packs it. A compiled one could not keep
        # what it chose, a sharded one may see only a rounded copy of its weight, and that pass
        # knows nothing of calibration.
        if self.master.is_gathered or not state.ran_eagerly or self.input_norms is not None:
            self.ensure_mask()
        state.ran_eagerly = False

    def ensure_mask(self) -> Tensor | None:
        """The mask, chosen now if no call has done so. None if the weight is not being masked."""
        state = self.state
        if not (self.prunes_weight and state.enabled):
            return None
        if state.mask is None:
            part = self.part if self.input_norms is None else self.part.scaled(self.input_norms)
            state.mask = part.mask_by(lambda m: ops.select_mask(m, state.rule, state.backend))
        return state.mask

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        """Take a whole weight that calibration has pruned. Its zeros give the next mask."""
        part = self.part
        part.local.copy_(part.cut(pruned))
        self.input_norms, self.state.known_used = input_norms, True

    def weight_changed(self) -> None:
        if not self.is_constant:
            self.state.drop_cache()

    def add_masked_decay(self, decay: float, grad_scale: Tensor | None) -> None:
        mask, grad = self.state.mask, self.parameter.grad
        if self.is_masked and mask is not None and grad is not None and not self._was_taken_away:
            part = self.part
            ops.add_masked_decay_(
                self.master.part(grad).local,
                part.local if grad_scale is None else part.local * grad_scale,
                part.cut_mask(mask),
                decay,
                self.state.backend,
            )

    def save(self, with_weight: bool) -> SavedLayer:
        """A collective. Without `with_weight`, the checkpoint leaves this layer's weight out."""
        saved = self._finished or self._summary()
        if saved.mask is not None and not with_weight and self.input_norms is not None:
            part = self.part
            return replace(saved, kept=pruned_values(part.gather(part.local), ~saved.mask))
        if saved.mask is None or not with_weight:
            return replace(saved, mask=None, previous_mask=None, pruned=None)
        if not saved.used or (self._finished and not self.master.is_gathered):
            return saved  # without reading the weight, which may have been packed since
        part = self.part
        local = part.local
        if self._finished:
            local = with_pruned_values(local, part.cut_mask(saved.mask), saved.pruned)
        return replace(saved, pruned=pruned_values(part.gather(local), saved.mask))

    def load(self, saved: SavedLayer) -> bool:
        """A collective. False if the weight is not the one that was saved, and is left as it is."""
        state, part = self.state, self.part
        state.enabled, state.known_used = saved.enabled, saved.used
        state.drop_cache()
        norms = saved.input_norms
        self.input_norms = None if norms is None else norms.to(self._device, copy=True)
        matches = True
        if saved.mask is not None:
            mask = saved.mask.to(self._device, copy=True)
            if saved.kept is not None:
                zeros = part.local.new_zeros(part.shape)
                part.local.copy_(part.cut(with_pruned_values(zeros, ~mask, saved.kept)))
            if saved.used and (part.nonzeros() & ~mask).any():
                hidden = pruned_values(part.gather(part.local), mask)
                assert hidden is not None
                matches = saved.pruned is not None and hidden.equal(saved.pruned.to(hidden))
            elif saved.pruned is not None:
                whole = with_pruned_values(part.gather(part.local), mask, saved.pruned)
                part.local.copy_(part.cut(whole))
            if matches:
                state.mask = mask
        if matches and saved.previous_mask is not None:
            self.previous_mask = saved.previous_mask.to(self._device, copy=True)
        self.ensure_mask()
        return matches

    def prune(self, remember: bool) -> None:
        """Zero the masked weights. With `remember`, `save` can still give their values."""
        mask, part = self.ensure_mask(), self.part
        if remember:
            self._finished = self._summary()
        if mask is not None and self.is_masked:
            mask = part.cut_mask(mask)
            if self._finished:
                self._finished = replace(self._finished, pruned=pruned_values(part.local, mask))
            ops.apply_mask_(part.local, mask, self.state.backend)

    def release(self) -> None:
        layer, state = self.layer, self.state
        state.release()
        state.usage.measure_energy = False
        self.previous_mask = None
        if self._was_taken_away:
            return
        # Sparse activations are not a property of the weights, so their layers have to stay.
        if self.prunes_weight or not state.enabled:
            unmask_state_dict(layer)
            if not self._was_sparse:
                make_dense(layer)

    def _summary(self) -> SavedLayer:
        state, mask, previous = self.state, self.ensure_mask(), self.previous_mask
        in_features, out_features = structure.features(self.layer)
        return SavedLayer(
            state.target,
            out_features,
            in_features,
            transposable=state.rule.transposable,
            enabled=state.enabled,
            used=state.is_used,
            fixed=self.is_fixed,
            mask=None if mask is None else mask.cpu(),
            previous_mask=None if previous is None else previous.cpu(),
            input_norms=None if self.input_norms is None else self.input_norms.cpu(),
        )
