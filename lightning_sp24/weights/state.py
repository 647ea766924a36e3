"""One weight's mask and pruned values, for as long as a run looks after it.

The Parameter is the masked weight. The values that the mask prunes are held here, and are merged
into the Parameter only around the optimizer's step.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from lightning_sp24 import ops
from lightning_sp24.core.gemms import DENSE, Gemms
from lightning_sp24.weights.layer_state import KeptCast, LayerState
from lightning_sp24.weights.stack import LAST_PROJECTION, Stack, parent_of
from lightning_sp24.weights.store import WeightStore


class WeightState(LayerState):
    """A plain record, which changes at a step and at a load. `WeightGroup` makes the changes."""

    is_in_run = True
    previous_mask: Tensor | None = None
    """The mask before the last refresh."""
    input_norms: Tensor | None = None
    """What calibration found, by which every later mask weighs the columns. Where the matrix has
    experts one below the other, it has a row for each."""
    is_merged = False
    """Whether the Parameter has its pruned values, as it does inside the optimizer's step."""
    stamp: tuple[int, int] | None = None
    """The Parameter's address and version when it was last masked. Most writes change one."""
    sums_before_load: Tensor | None = None
    """The sum of each row as it was, if `load_state_dict` has written the weight since."""
    _cut_from_load: tuple[Tensor, Tensor] | None = None
    """The mask of what `load_state_dict` wrote, and the values which that prunes."""

    is_trained = True
    """Whether the weight is the run's to prune. A teacher's, for one, is not."""
    known_used = False
    """Whether the layer is known to have run sparse on some rank, perhaps before a checkpoint."""
    is_presumed_used = True
    """Whether the layer counts as called, as all do until the first sparse step has shown."""
    is_released = is_in_batch = False
    is_saved_with_adapters = False
    schedule: tuple[Gemms, ...] = ()
    """The layer's GEMMs in each phase, and last, at index -1, in the steps before the first."""

    def __init__(
        self, state: LayerState, store: WeightStore, fixed_mask: Tensor | None, is_adapted: bool
    ) -> None:
        """A `fixed_mask` comes from the weight's zeros. `is_adapted` marks part of a PEFT base."""
        super().__init__(state.config, state.config.gemms(False), state.transposed, state.usage)
        self.store, self.is_adapted = store, is_adapted
        self.fixed_mask = None if fixed_mask is None else store.held_mask(fixed_mask)
        self.prunes_weight = state.config.target == "weight"
        self.phase_gemms = self.gemms
        """What the phase asks of the layer. One that is not being trained runs dense instead."""
        self.pruned: list[Tensor] = []
        """The pruned values of each of `store.matrices()`, or none if they can never return."""
        self._part_masks: list[Tensor] = []
        self.is_split = store.is_split
        self.repacks = self.prunes_weight and (store.is_gathered or _needs_room(store, state))
        # Stacks are most of a model, so keeping them packed would raise the peak memory.
        if self.prunes_weight and not (store.is_sharded or isinstance(store.layer, Stack)):
            self.packed = KeptCast()
        self.usage.follow(store.device)

    @property
    def is_fixed(self) -> bool:
        return self.fixed_mask is not None

    @property
    def is_used(self) -> bool:
        return self.is_trained and (self.known_used or self.usage.calls > 0)

    @property
    def is_constant(self) -> bool:
        """Whether it is a frozen PEFT base. Other frozen weights, such as an EMA, may change."""
        return self.is_adapted and not self.store.parameter.requires_grad

    @property
    def is_due_a_mask(self) -> bool:
        """Whether to mask it now, on every rank. An uncalled layer's may be read directly."""
        is_ours = self.is_trained and (self.known_used or self.is_presumed_used)
        return is_ours and self.phase_gemms.masks_weight and not self.is_released

    def follow_phase(self, is_ours: bool = True) -> None:
        """Run as the phase asks, or else dense. What serves only training rests between batches."""
        rests = self.phase_gemms.training_only and not self.is_in_batch
        self.gemms = self.phase_gemms if is_ours and not rests else DENSE

    def is_in_charge(self, modules: Container[nn.Module]) -> bool:
        """Whether the model that has these `modules` still computes through this state."""
        layer = self.store.layer
        is_converted = hasattr(type(layer), "dense_class")
        return parent_of(layer) in modules and is_converted and not self.is_released

    def parts(self) -> list[ops.Part]:
        """This rank's pieces of the masked weight: the master, then any copies of it."""
        matrices, mask = self.store.matrices(), self.mask
        assert mask is not None
        if not self.store.is_sharded:
            (matrix,), pruned = matrices, self.pruned[0] if self.pruned else None
            is_cast = pruned is not None and pruned.dtype != matrix.dtype
            if is_cast or mask.device != matrix.device:  # they follow the model
                self.mask = mask = mask.to(matrix.device)
                if pruned is not None:
                    self.pruned = [pruned := pruned.to(matrix)]
                if self.previous_mask is not None:
                    self.previous_mask = self.previous_mask.to(matrix.device)
            return [ops.Part(matrix, mask, pruned)]
        if not self._part_masks:
            self._part_masks = [self.store.mask_of(matrix, mask) for matrix in matrices]
        held: Sequence[Tensor | None] = self.pruned or [None] * len(matrices)
        return list(map(ops.Part, matrices, self._part_masks, held))

    def set_mask(self, mask: Tensor | None) -> None:
        """Records the mask, without applying it. None drops the pruned values too."""
        self.mask, self._part_masks = mask, []
        if mask is None:
            self.pruned, self.previous_mask, self.is_merged = [], None, False
            self.stamp = self.sums_before_load = self._cut_from_load = None

    def current_stamp(self) -> tuple[int, int]:
        parameter = self.store.parameter
        return 0 if self.store.is_sharded else parameter.data_ptr(), parameter._version

    def was_replaced_by_load(self) -> bool:
        """Whether a load has left other values. It may put the same back, after an evaluation."""
        before = self.sums_before_load
        return before is not None and not before.equal(self.row_sums())

    def pruned_matrix(self) -> Tensor:
        """This rank's part of the weight, with the pruned values and zeros for the kept ones."""
        values, mask, pruned = self.parts()[0]
        if self.is_merged:
            return values
        part = ops.Part(torch.zeros_like(values), mask, pruned)
        if not self.was_replaced_by_load():
            ops.merge_([part], None, self.config.backend)
        return part.values

    def scores(self) -> Tensor:
        """This rank's part of the matrix by whose magnitudes the mask is chosen."""
        store, local, norms = self.store, self.store.local(), self.input_norms
        if norms is None:
            return local
        if norms.dim() == 1:
            return local * store.cut(norms.expand(store.shape)).to(local.device)
        experts = torch.arange(store.shape[0], device=norms.device) // store.layer.out_features
        return local * norms[store.cut(experts.unsqueeze(1))[:, 0]].to(local.device)

    def adopt(self, pruned: Tensor, input_norms: Tensor) -> None:
        """Take a whole weight that calibration has pruned. Its zeros give the next mask."""
        self.store.write(pruned)
        self.input_norms, self.known_used = input_norms, True

    def before_load(self) -> None:
        if self.mask is not None and self.sums_before_load is None:
            self.sums_before_load = self.row_sums()

    def after_load(self) -> None:
        """Masks what was loaded, but leaves the run's own mask: the load may yet be undone."""
        if self.mask is not None and not self.store.is_sharded:
            values, rule, backend = self.store.local(), self.config.rule, self.config.backend
            part = ops.Part(values, ops.select_mask(values, rule, backend), None)
            self._cut_from_load = part.mask, part.new_pruned()
            ops.split_([ops.Part(values, *self._cut_from_load)], backend)

    def uncut_load(self) -> None:
        """Gives the Parameter all that `load_state_dict` wrote."""
        if self._cut_from_load is not None:
            values, (mask, pruned) = self.store.local(), self._cut_from_load
            self._cut_from_load = None
            part = ops.Part(values, mask.to(values.device), pruned.to(values))
            ops.merge_([part], None, self.config.backend)

    def forget_if_replaced(self) -> None:
        """The model has been given a checkpoint's weights, which may lack the frozen ones."""
        if self.store.parameter.requires_grad or self.sums_before_load is not None:
            self.uncut_load()
            self.set_mask(None)

    def release(self, masked: bool = True) -> None:
        if not masked:
            self.uncut_load()
        if self.pruned and not (masked or self.is_merged or self.was_replaced_by_load()):
            ops.merge_(self.parts(), None, self.config.backend)
        self.set_mask(None)
        self.is_released, self.usage.watched = True, None

    def gemms_of_copy(self) -> Gemms:
        """A copy of a masked weight has its zeros, and as an EMA has to be free to fill them in."""
        return DENSE if self.prunes_weight else self.gemms

    def row_sums(self) -> Tensor:
        local = self.store.local()
        return local.sum(1, dtype=torch.promote_types(local.dtype, torch.float32)).cpu()


def _needs_room(store: WeightStore, state: LayerState) -> bool:
    """With 16-bit weights and GEMMs, the stacks that wait for dgrad can outweigh all that the fused
    block saves. Packing the smaller stack again costs least.
    """
    is_last = isinstance(store.layer, Stack) and store.layer.attribute == LAST_PROJECTION
    return is_last and store.parameter.itemsize == 2 and not state.config.fp8
