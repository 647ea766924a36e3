"""Weights that a run treats alike, so that a step costs it the same for ten layers or a thousand.

What happens at every step loops over the weights in C only, through `map` and batched kernels.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, repeat, starmap
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lightning_sp24 import ops
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.weights.cover import Cover
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.state import WeightState
from lightning_sp24.weights.watch import unwatched

Weights = Sequence[WeightState]


class Mode(NamedTuple):
    """The fields of a `LayerConfig` that a phase sets."""

    enabled: bool
    gradient: GradientMode
    weight_grad: str
    sparse_backward: str


class WeightGroup:
    def __init__(self, weights: Weights) -> None:
        self.weights, first = weights, weights[0]
        self.is_fixed, self.is_sharded = first.is_fixed, first.store.is_sharded
        self.prunes_weights, self._is_adapted = first.prunes_weight, first.is_adapted
        self._holds_matrices = not (self.is_sharded or isinstance(first.store.layer, Stack))
        for weight in weights:
            weight.group = self

        self.has_masks = self.is_fixed
        self.has_previous_masks = False
        self.masks_are_due = False
        """Whether the layers that are not yet among the `called` have to choose their masks."""
        self.called: set[WeightState] = set()
        """Those that have packed their weights eagerly since the masks last expired."""
        self.packed: dict[WeightState, Any] = {}
        self.caches = self.prunes_weights and not first.store.is_gathered
        self.frees_in_backward = False

        self.mode: Mode | None = None
        """None if the layers may differ."""
        self._layers_choose = self._has_expired = self._measures = False
        self._masked: Weights = ()

        self.cover = Cover()
        is_parameter = type(first.parameter) is nn.Parameter
        self.is_covered = self.prunes_weights and is_parameter and not self.is_sharded
        self.was_loaded = False
        """Whether uncovered weights have been loaded, and await new masks."""
        self._copies: dict[WeightState, tuple[Tensor, tuple[int, int]]] = {}

    @classmethod
    def partition(
        cls, weights: Iterable[WeightState], schedule_of: Callable[[WeightState], Hashable]
    ) -> list[Self]:
        alike = defaultdict(list)
        for it in weights:
            role = it.is_fixed, it.is_adapted, it.is_constant, type(it.parameter)
            alike[it.config, it.store.kind, role, schedule_of(it)].append(it)
        return list(map(cls, alike.values()))

    def member_changed(self) -> None:
        self.cover.lift()
        self.mode, self._masked = None, ()
        self.packed.clear()

    def stop_caching(self) -> None:
        self.cover.lift()
        self.caches = self.is_covered = False
        self.packed.clear()

    def finish(self) -> None:
        """Let go of the masks and the parameters. What is to be saved later is on the CPU."""
        self.has_masks = self.has_previous_masks = self.masks_are_due = self.is_covered = False
        for weight in self.weights:
            vars(weight).update(_mask=None, _previous_mask=None, parameter=None)

    # ---- Other code's reads and writes ----

    def watch(self, in_batch: bool, views_too: bool) -> None:
        if self.is_covered and self.has_masks:
            self.cover.watch(weights := self.masked(), in_batch)
            if views_too:
                self.cover.conceal_viewed(weights)

    def expose(self) -> None:
        self.cover.lift()
        self.take_writes()

    def take_writes(self) -> None:
        """Training is about to go on, or to end."""
        self.cover.reveal()
        self.settle_loads()
        if self.is_covered and self._has_new_parameters():
            self.member_changed()
            for weight in self.weights:
                weight.follow_replacement()
        copies, self._copies = self._copies, {}
        if any(versions != _versions(it, copy) for it, (copy, versions) in copies.items()):
            raise RuntimeError(
                "Sharded 2:4 weights were written through state_dict(), which holds masked copies "
                "of them, so the model did not change. Pass the dict to load_state_dict() too."
            )

    def forget_writes(self) -> None:
        """The weights are a checkpoint's, and their masks are about to follow."""
        for weight in list(self.cover.concealed):
            weight.forget_hidden()
        self.packed.clear()
        self.was_loaded = False
        self.expose()

    def lend_copy(self, weight: WeightState, entry: Tensor) -> Tensor:
        copy = weight.masked_copy(entry)
        if weight.store.state_dict_has_views and not copy.is_inference():
            self._copies[weight] = copy, _versions(weight, copy)
        return copy

    def before_load(self) -> None:
        self._copies.clear()
        self.packed.clear()
        self.was_loaded = self.prunes_weights and not self.is_covered

    def settle_loads(self) -> None:
        if self.was_loaded and self.has_masks:
            self.select_masks(self.weights)
        self.was_loaded = False

    # ---- A step ----

    def begin_batch(self, mode: Mode, masks_expire: bool, ends_step: bool, measured: bool) -> None:
        if self.mode != mode:
            for weight in self.weights:
                weight.configure(**mode._asdict())
            self.mode = mode
        if not self.prunes_weights:
            if self._measures != (measured and ends_step):
                self._measures = not self._measures
                for weight in self.weights:
                    weight.usage.measure_energy = self._measures
            return
        enabled, is_constant = mode.enabled, self._is_constant()
        self.frees_in_backward = ends_step and not is_constant
        moves = enabled and masks_expire and not is_constant
        if not self.is_fixed and (moves or enabled != self.has_masks):
            self.expire_masks(enabled)

    def expire_masks(self, enabled: bool) -> None:
        """An eager layer chooses its mask in the launch that packs it, which saves a pass over the
        weight. A compiled one could not keep what it chose, a sharded one may see only a rounded
        copy of its weight, and that launch knows nothing of calibration.
        """
        self.settle_masks()
        self.has_previous_masks = self.has_masks and enabled
        if self.has_previous_masks:
            previous, current = (_each(it, self.weights) for it in ("_previous_mask", "_mask"))
            torch._foreach_copy_(previous, current)
        self.called.clear()
        self.packed.clear()
        self.has_masks = self.masks_are_due = self._has_expired = enabled
        if not self._layers_choose or self.is_sharded or self._is_scaled(self.weights):
            self.settle_masks()

    def settle_masks(self) -> None:
        """Choose the masks that no call has."""
        if self.masks_are_due:
            if len(self.called) < len(self.weights):
                is_late = map(False.__eq__, map(self.called.__contains__, self.weights))
                with unwatched():
                    self.select_masks(list(compress(self.weights, is_late)))
            self.masks_are_due = False

    def select_masks(self, weights: Weights) -> None:
        config, store = weights[0].config, weights[0].store
        select = functools.partial(ops.select_masks_, rule=config.rule, backend=config.backend)
        if self._is_scaled(weights):  # one by one, as each is a copy
            for it in weights:
                store.select_masks([it.store], [it.scores()], [it._mask], select)
        else:
            parts = self._parts(weights, self._parameters(weights))
            store.select_masks(_each("store", weights), parts, _each("_mask", weights), select)

    def before_update(self) -> None:
        """A layer that this step did not call still takes its mask from this step's weights."""
        if self._has_expired:
            self._layers_choose, self._has_expired = len(self.called) == len(self.weights), False
        self.settle_masks()

    def add_masked_decay(
        self, claim: Callable[[set[int]], set[int]], decay: float, grad_scale: Tensor | None
    ) -> None:
        """`claim` says which parameters, by their ids, are about to be updated."""
        weights = self.masked()
        parameters = self._parameters(weights)
        ids = list(map(id, parameters))
        is_updated = list(map(claim(set(ids)).__contains__, ids))
        weights, parameters = _those(weights, is_updated), _those(parameters, is_updated)
        grads = _each("store.gradient", weights) if self.is_sharded else _each("grad", parameters)
        if not any(chosen := list(map(is_not, grads, repeat(None)))):
            return
        weights, parameters, grads = (_those(it, chosen) for it in (weights, parameters, grads))
        operands = (
            grads if self.is_sharded else self._parts(weights, grads),
            self._parts(weights, parameters),
            self._cut("_mask", weights),
        )
        options = decay, weights[0].config.backend, grad_scale
        if not self._is_offloaded(operands[0]):
            ops.add_masked_decay_(*operands, *options)
            return
        for grad, *others in zip(*operands, strict=True):
            moved, part, mask = self._on_device(grad, *others)
            ops.add_masked_decay_(moved, part, mask, *options)
            grad.copy_(moved[0])

    def weights_changed(self) -> None:
        self.settle_loads()
        for weight in self.cover.concealed:
            weight.take_mirrored_writes()
        if self.packed and not self._is_constant():
            self.packed.clear()

    def masked(self) -> Weights:
        if len(self._masked) < len(self.weights) and self.has_masks:
            self._masked = [weight for weight in self.weights if weight.is_masked]
        return self._masked

    def tally(self) -> Tensor:
        """`ops.tally` of this rank's parts of the `masked` weights."""
        self.settle_loads()
        self.settle_masks()
        weights = self.masked()
        masks = self._cut("_mask", weights)
        previous = self._cut("_previous_mask", weights) if self.has_previous_masks else masks
        if self.cover.concealed:
            parts = [weight.unmasked_part() for weight in weights]
        else:
            parts = self._parts(weights, self._parameters(weights))
        backend = weights[0].config.backend
        if not self._is_offloaded(parts):
            return ops.tally(parts, masks, previous, backend)
        moved = starmap(self._on_device, zip(parts, masks, previous, strict=True))
        return torch.cat([ops.tally(part, mask, before, backend) for part, mask, before in moved])

    # ---- Checkpoints ----

    def loaded(self, has_previous_masks: bool) -> None:
        """Each weight has been loaded."""
        self.masks_are_due, self.has_previous_masks = False, has_previous_masks
        self.has_masks = self.is_fixed or any(it.masks_weight for it in self.weights)

    def restart(self, enabled: bool) -> None:
        """The weights have been replaced. New masks prune nothing from any that are masked."""
        for weight in self.weights:
            weight.configure(enabled=enabled, sparse_backward="")
        if self.prunes_weights:
            self.has_masks = self.masks_are_due = self._layers_choose = False
            self.expire_masks(enabled)

    def _is_constant(self) -> bool:
        if not self._is_adapted:
            return False
        with unwatched():
            return not any(_each("requires_grad", self._parameters(self.weights)))

    def _is_offloaded(self, parts: list[Tensor]) -> bool:
        """A trip to the GPU, a weight at a time, takes far less than the CPU would."""
        return self.is_sharded and parts[0].is_cpu and self.weights[0].store.device.type == "cuda"

    def _on_device(self, *tensors: Tensor) -> list[list[Tensor]]:
        return [[it.to(self.weights[0].store.device)] for it in tensors]

    def _has_new_parameters(self) -> bool:
        return any(map(is_not, _each("parameter", self.weights), self._parameters(self.weights)))

    def _is_scaled(self, weights: Weights) -> bool:
        return any(map(is_not, _each("input_norms", weights), repeat(None)))

    def _parameters(self, weights: Weights) -> list[Tensor]:
        if self._holds_matrices:
            try:  # nn.Module's own look-up is Python
                return list(map(itemgetter("weight"), _each("store.layer._parameters", weights)))
            except KeyError:  # another tool has made a weight an attribute
                pass
        return _each("store.parameter", weights)

    def _parts(self, weights: Weights, like_parameters: list[Tensor]) -> list[Tensor]:
        if not self._holds_matrices:
            return [it.store.local(t) for it, t in zip(weights, like_parameters, strict=True)]
        is_transposed = weights[0].config.transposed
        return list(map(Tensor.t, like_parameters)) if is_transposed else like_parameters

    def _cut(self, which: str, weights: Weights) -> list[Tensor]:
        masks = _each(which, weights)
        if self.is_sharded:
            return [it.store.cut_mask(mask) for it, mask in zip(weights, masks, strict=True)]
        return masks


def _versions(weight: WeightState, copy: Tensor) -> tuple[int, int]:
    return copy._version, weight.store.local(copy)._version


def _those(items: Iterable[object], chosen: Iterable[bool]) -> list[Any]:
    return list(compress(items, chosen))


def _each(attribute: str, objects: Iterable[object]) -> list[Any]:
    return list(map(attrgetter(attribute), objects))
