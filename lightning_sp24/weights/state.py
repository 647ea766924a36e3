"""One weight's sparsity, for as long as a run looks after it."""

from collections.abc import Container
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_sp24 import masks, ops
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.function import Parts
from lightning_sp24.core.plan import Plan
from lightning_sp24.weights import watch, writes
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.saved import SavedLayer
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, parent_of
from lightning_sp24.weights.store import WeightStore, oriented

if TYPE_CHECKING:
    from lightning_sp24.weights.group import WeightGroup


class WeightState(LayerState):
    """Its mask lasts between refreshes, and its packed copies between updates. The hidden values
    stay in the parameter, except while they are concealed. What reads a sharded weight is a
    collective.
    """

    group: "WeightGroup"
    """It says when those expire, for many weights at once."""
    _mask: Tensor

    def __init__(
        self, alone: LayerState, store: WeightStore, fixed_mask: Tensor | None, is_adapted: bool
    ) -> None:
        """A `fixed_mask` never changes. `is_adapted` marks part of a PEFT base."""
        self.prunes_weight = alone.config.target == "weight"
        repacks = self.prunes_weight and (store.is_gathered or _needs_room(store, alone.config))
        config = alone.config._replace(enabled=False, repacks=repacks)
        mask = None if fixed_mask is None else store.held_mask(fixed_mask)
        super().__init__(config, alone.usage, mask)
        self.store, self.is_fixed, self.is_adapted = store, fixed_mask is not None, is_adapted
        if self.prunes_weight and fixed_mask is None:
            self._mask = store.new_mask()
        self._previous_mask = store.new_mask() if self.prunes_weight and not self.is_fixed else None
        self.input_norms: Tensor | None = None
        """What calibration found, by which every later mask weighs the columns. Where the
        matrix has experts one below the other, it has a row for each."""
        self.is_released = False
        self._finished: SavedLayer | None = None
        self._lent: Any = None
        self.is_trained = True
        """Whether it is the run's to prune. A teacher's weight, for one, is not."""
        self._stays_concealed = False
        self._aside: Tensor | None = None
        self._mirror: writes.Mirror | None = None
        self.parameter = store.parameter
        """The one that the mask belongs to."""
        watch.assign(self.parameter, self)
        self.usage.follow(store.device)

    @property
    def is_used(self) -> bool:
        return self.is_trained and (self.known_used or self.usage.calls > 0)

    @property
    def is_concealed(self) -> bool:
        return self.usage.is_concealed  # where a compiled graph finds it without a guard

    @property
    def is_constant(self) -> bool:
        """Other frozen weights may change unseen, as those of an averaged teacher do."""
        return self.is_adapted and not self.store.parameter.requires_grad

    @property
    def is_masked(self) -> bool:
        """A layer that never ran may have its weight read directly, and is left whole."""
        return self.masks_weight and self.is_used and not self.is_released

    def is_in_charge(self, modules: Container[nn.Module]) -> bool:
        """Whether the model that has these `modules` still computes through this owner."""
        layer = self.store.layer
        is_converted = hasattr(type(layer), "dense_class")
        return parent_of(layer) in modules and is_converted and not self.is_released

    def configure(self, **changes: Any) -> None:
        self.group.member_changed()
        super().configure(**changes)

    def set_trained(self, is_trained: bool) -> None:
        if is_trained != self.is_trained:
            self.group.member_changed()
            self.is_trained, self.known_used = is_trained, False

    def mask(self) -> Tensor | None:
        self.group.settle_masks()
        return self._settled_mask() if self.config.enabled else None

    def masked_copy(self, like_weight: Tensor) -> Tensor:
        self._zero_(self.store.local(copy := like_weight.clone()))
        return copy

    def _zero_(self, whole_or_part: Tensor) -> None:
        is_whole = whole_or_part.shape == self.store.held_shape
        (self.zero_pruned_ if is_whole else self.zero_part_)(whole_or_part)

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
        store, norms = self.store, self.input_norms
        if norms.dim() == 1:
            return local * store.cut(norms.expand(store.shape)).to(local.device)
        experts = torch.arange(store.shape[0], device=norms.device) // store.layer.out_features
        return local * norms[store.cut(experts.unsqueeze(1))[:, 0]].to(local.device)

    def prune(self, remember: bool) -> None:
        """Zero the masked weights. With `remember`, `save` can still give their values."""
        mask, store = self.mask(), self.store
        if remember:
            self._finished = self._summary(mask)
        if mask is not None and self.is_masked:
            if self._finished:
                hidden = masks.pruned_values(store.local(), store.cut_mask(mask))
                self._finished = replace(self._finished, pruned=hidden)
            self.zero_part_(store.local())
            for copy in store.copies():
                self._zero_(copy)

    def is_pruned(self) -> bool:
        """Whether the mask is 2:4, and this rank's part of the weight is zero outside it."""
        local = self.store.local()
        strays = masks.compress(local != 0) & ~self.store.cut_mask(self._mask).to(local.device)
        return masks.pattern_of(self._mask) is not None and not strays.any()

    def follow(self, device: torch.device) -> None:
        self.group.packed.pop(self, None)
        if self._mirror and self._mirror.entry.device != device:
            self._mirror = None
        if self.store.is_sharded:  # its masks stay where it computes
            return
        super().follow(device)
        if self._aside is not None:
            self._aside = self._aside.to(device, self.parameter.dtype)
        if self._previous_mask is not None:
            with torch.inference_mode(False):
                self._previous_mask = self._previous_mask.to(device)

    def release(self) -> None:
        self.group.member_changed()
        self.is_released, self.usage.measure_energy = True, False

    # ---- Other code's reads and writes ----

    def conceal(self, for_graph: bool = False) -> None:
        """Until it is revealed, the parameter is the model: each call masks whatever it holds."""
        group = self.group
        self.take_mirrored_writes()
        if not self.is_concealed and group.is_covered and group.has_masks and self.is_masked:
            with watch.on_real_tensors():
                group.settle_masks()
                shown = oriented(self.store.layer, self.parameter.data)
                # What a fixed mask hides can never return.
                self._aside = None if self.is_fixed else shown.clone()
                self.zero_part_(shown)
            group.cover.concealed.add(self)
            self.usage.is_concealed = True
        self._stays_concealed |= for_graph and self.is_concealed

    def take_mirrored_writes(self) -> None:
        if self._mirror:
            with watch.on_real_tensors():
                self._mirror.pass_on(self.parameter.data)

    def reveal(self) -> None:
        """Put the hidden values back, and take over what has been written."""
        with watch.on_real_tensors():
            whole, mask = self._resolved()
            if mask is not None and mask is not self._mask:
                self._mask.copy_(mask)
            if self._aside is not None:
                oriented(self.store.layer, self.store.parameter.data).copy_(whole)
        if whole is not self._aside:
            self.group.packed.pop(self, None)
        self.forget_hidden()

    def forget_hidden(self) -> None:
        self._aside = self._mirror = None
        self.usage.is_concealed = self._stays_concealed = False
        self.group.cover.concealed.discard(self)

    def follow_replacement(self) -> None:
        """A new Parameter counts as a write. The group's cover has to be lifted."""
        if self.parameter is not (new := self.store.parameter) and type(new) in watch.PARAMETERS:
            self.parameter = new
            watch.assign(new, self)
            if self.group.has_masks:
                self._mask.copy_(writes.mask_for(self.store.local(), self._mask, self.config))

    def expose(self) -> None:
        self.group.expose()

    def before_load(self) -> None:
        self.conceal()
        self.group.before_load()

    def state_dict_entry(self, entry: Tensor) -> Tensor:
        """As in a dense model, it is a view of the weight. A sharded weight's is a copy."""
        if not self.group.is_covered:
            return entry if self.group.was_loaded else self.group.lend_copy(self, entry)
        with watch.on_real_tensors():
            matrix, backend = oriented(self.store.layer, entry.data), self.config.backend
            if ops.apply_mask(matrix, self._mask, backend).equal(matrix):
                return entry
            masked = ops.apply_mask(
                matrix, writes.mask_for(matrix, self._mask, self.config), backend
            )
            if masked.equal(matrix):
                return entry
            masked = oriented(self.store.layer, masked).contiguous().view(entry.shape)
            self._mirror = self._mirror or writes.Mirror(masked.clone())
            self._mirror.show(masked)
            return self._mirror.entry

    def unmasked_part(self) -> Tensor:
        """As of the last update."""
        return self.store.local() if self._aside is None else self._aside

    def _resolved(self) -> tuple[Tensor, Tensor | None]:
        """This rank's part of the unmasked weight, and the mask, as revealing would leave them."""
        self.take_mirrored_writes()
        if self.is_concealed or (self.is_replaced and self.mask() is not None):
            return writes.merge(self.store.local(), self._aside, self._mask, self.config)
        return self.store.local(), self.mask()

    @property
    def is_replaced(self) -> bool:
        return self.group.is_covered and self.parameter is not self.store.parameter

    # ---- Checkpoints ----

    def save(self, with_weight: bool) -> SavedLayer:
        """Without `with_weight`, the checkpoint leaves this layer's weight out."""
        store = self.store
        local, mask = (None, None) if self._finished else self._resolved()
        saved = own = self._finished or self._summary(mask)
        if store.is_split:
            held = own.mask, own.previous_mask
            whole, previous = (None if it is None else store.whole_mask(it) for it in held)
            saved = replace(own, mask=whole, previous_mask=previous)
        if saved.mask is not None and not with_weight and self.input_norms is not None:
            return replace(saved, kept=masks.pruned_values(store.read(), ~saved.mask))
        if saved.mask is None or not with_weight:
            return replace(saved, mask=None, previous_mask=None, pruned=None)
        if not saved.used or (self._finished and not store.is_sharded):
            return saved  # without reading the weight, which may have been packed since
        if local is None:
            part = store.cut_mask(store.held_mask(saved.mask))
            local = masks.with_pruned_values(store.local(), part, saved.pruned)
        return replace(saved, pruned=masks.pruned_values(store.gather(local), saved.mask))

    def load(self, saved: SavedLayer) -> bool:
        """False if the weight is not the one that was saved, and is left as it is."""
        store, norms = self.store, saved.input_norms
        self.configure(enabled=saved.enabled, sparse_backward="")
        self.is_trained = self.is_trained or saved.used if saved.trained is None else saved.trained
        self.known_used = saved.used
        self.input_norms = None if norms is None else norms.to(store.device, copy=True)
        matches = saved.mask is None or self._load_values(saved, saved.mask.to(store.device))
        if matches and saved.mask is not None:
            self._mask.copy_(store.held_mask(saved.mask))
        elif self.masks_weight and not self.is_fixed:
            self.group.select_masks([self])
        if self._previous_mask is not None:
            previous = saved.previous_mask if matches else None
            self._previous_mask.copy_(self._mask if previous is None else store.held_mask(previous))
        return matches

    def _load_values(self, saved: SavedLayer, mask: Tensor) -> bool:
        store = self.store
        if saved.kept is not None:
            zeros = store.local().new_zeros(store.shape)
            store.write(masks.with_pruned_values(zeros, ~mask, saved.kept))
        if saved.used and (store.nonzeros() & ~mask).any():
            hidden = masks.pruned_values(store.read(), mask)
            assert hidden is not None
            return saved.pruned is not None and hidden.equal(saved.pruned.to(hidden))
        if saved.pruned is not None:
            store.write(masks.with_pruned_values(store.read(), mask, saved.pruned))
        return True

    def _summary(self, mask: Tensor | None) -> SavedLayer:
        def copied(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to("cpu", copy=True)

        return SavedLayer(
            "weight" if self.prunes_weight else "activation",
            *self.store.shape,
            transposable=self.config.rule.transposable,
            enabled=self.config.enabled,
            used=self.is_used,
            fixed=self.is_fixed,
            mask=copied(mask),
            previous_mask=copied(self._previous_mask if self.group.has_previous_masks else None),
            input_norms=copied(self.input_norms),
            trained=self.is_trained,
        )

    def zero_part_(self, local: Tensor) -> None:
        mask = self.store.cut_mask(self._mask).to(local.device)
        ops.apply_mask_(local, mask, self.config.backend)

    # ---- A call of the layer ----

    def lend(self, plan: Plan, weight: Tensor) -> tuple[Parts, Tensor | None]:
        group, self._lent = self.group, None
        if (cover := group.cover).is_in_batch and (plan.weight_grad or plan.input_grad):
            if self not in cover.eager:
                cover.meet(self)
            if self._aside is not None and not self._stays_concealed:
                self._reveal_unless_written()
        if self.usage.is_concealed or (group.is_covered and weight is not self.parameter):
            self.take_mirrored_writes()
            return (None, None, None, None), None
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

    def _reveal_unless_written(self) -> None:
        """Its copy is freed before the peak. A write may yet be undone, as SAM's is."""
        with watch.on_real_tensors():
            self._stays_concealed = self._resolved()[0] is not self._aside
        if not self._stays_concealed:
            self.reveal()

    def take(self, parts: Parts) -> None:
        if self._lent is not None:
            self.group.called.add(self)
            if self._lent:
                self.group.packed[self] = self._lent, parts

    def after_backward(self) -> None:
        if self.group.frees_in_backward:  # so that memory is freed as the gradients grow
            self.group.packed.pop(self, None)

    def caches(self, weight: Tensor) -> bool:
        """Stacks are most of a model. In a step's last batch, keeping what forward has multiplied
        by would raise the peak memory, and save a packing only under activation checkpointing.
        """
        group, layer = self.group, self.store.layer
        if isinstance(layer, Stack) and group.frees_in_backward and layer.parent.training:
            return False
        return group.caches and (weight.requires_grad or self.is_adapted)

    def _real_weight(self, weight: Tensor) -> Tensor:
        self.conceal()
        return self.parameter if self.group.is_covered else weight

    def _settled_mask(self) -> Tensor | None:
        return self._mask if self.group.has_masks and not self.group.masks_are_due else None


def _needs_room(store: WeightStore, config: LayerConfig) -> bool:
    """With 16-bit weights and GEMMs, the stacks that wait for dgrad can outweigh all that the fused
    block saves. Packing the smaller stack again costs least.
    """
    is_last = isinstance(store.layer, Stack) and store.layer.attribute == LAST_PROJECTION
    return is_last and store.parameter.itemsize == 2 and not config.fp8
