"""One training run's sparsity, driven by a trainer's events.

The phase and the masks change only when a training batch begins. So evaluation always sees the
model that the last step trained, and never changes the run. In a run of several processes, every
rank has to make the same calls.
"""

import weakref
from collections.abc import Iterable, Set
from dataclasses import replace
from operator import attrgetter

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_sp24 import distributed, masks
from lightning_sp24.backends import noise
from lightning_sp24.conversion import fusion
from lightning_sp24.conversion.merge_guard import unguard_merges
from lightning_sp24.distributed import ddp, tensor_parallel, zero
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.pruning.in_run.calibration import Calibration
from lightning_sp24.pruning.in_run.saved import SavedCalibration
from lightning_sp24.training import outcome, support
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.distillation import distiller
from lightning_sp24.training.metrics import statistics
from lightning_sp24.training.metrics.flip_watch import FlipWatch
from lightning_sp24.training.metrics.pace import Kind, Pace
from lightning_sp24.training.metrics.summary import Summary
from lightning_sp24.training.metrics.switches import WINDOW, Switches
from lightning_sp24.training.optimizer_hooks import OptimizerHooks
from lightning_sp24.training.options import Options
from lightning_sp24.training.roster import Roster
from lightning_sp24.training.schedule import BEFORE_FIRST_PHASE, Timeline, has_masks
from lightning_sp24.training.setup import Setup
from lightning_sp24.training.zero_hooks import ZeroHooks
from lightning_sp24.weights.group import WeightGroup
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.watch import unwatched

_UNFINISHED: weakref.WeakSet["Run"] = weakref.WeakSet()


class Run:
    seed: int
    """The same on every rank, and after resuming."""

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        total_steps: int | None,
        *,
        wrapper: nn.Module | None = None,
        saved: SavedRun | None = None,
        world_size: int = 1,
        optimizers: Iterable[Optimizer] = (),
        is_trial: bool = False,
    ) -> None:
        """Check everything, then convert the model. A new run is dense until `begin_batch`.

        `wrapper` is what the trainer calls in the model's place, such as DDP. A trial is too short
        for any schedule.
        """
        self.model, self._wrapper = model, model if wrapper is None else wrapper
        _release_abandoned_runs(model)
        setup = self._setup = Setup.make(options, model, self._wrapper, saved)
        support.check_ranks(Ranks(world_size, None), setup.decisions)
        phases = setup.phases(total_steps, saved)
        self._timeline = (
            Timeline.for_trial(phases) if is_trial else Timeline.resolve(phases, total_steps)
        )
        self._total_steps, modes = total_steps, setup.modes(self._timeline.phases)
        if options.distills:
            distiller.check(setup, saved)
        roles = setup.roles(optimizers)
        if saved is None and (setup.began_trained or not options.follows_weights):
            setup.warn_of_damage()
        self.report, self.weights = setup.carry_out()
        self._modes = {it: modes[name] for name, it in self.weights.items()}
        self._groups = WeightGroup.partition(self.weights.values(), self._modes.__getitem__)
        self._fused: list[fusion.FusedMethod] = []
        self._fuses = False
        self._usages = [weight.usage for weight in self.weights.values()]

        devices = [weight.store.device for weight in self.weights.values()]
        self.device, self.ranks = devices[0], Ranks(world_size, devices[0])
        self._pace, self.switches, self._ended_sparse = Pace(self.device), Switches(), False
        estimates = any(it.weight_grad == "mvue" for each in modes.values() for it in each)
        self._noisy_devices = set(devices if estimates else ())
        self._noise_rank = tensor_parallel.first_rank_with_this_batch(self._wrapper)
        self.seed = self.ranks.first(torch.initial_seed()) if saved is None else saved.seed
        self._step = self._phase_index = -1
        self._phase = BEFORE_FIRST_PHASE
        self._mask_step: int | None = None
        self._batches = 0
        self._decayed: tuple[object, set[int]] = None, set()
        self._roster = Roster(model, self.weights, self.ranks, *roles)
        trained = [it.store for it in self.weights.values() if it.is_trained]
        self.distiller = distiller.Distiller(setup, trained) if options.distills else None
        self.is_in_batch = False
        self.has_updated = self._has_rewound = False
        self._flips = FlipWatch()
        recipe = setup.options.defaults
        self.calibrates, self._forgets_pruned = recipe.calibrates, recipe.forgets_pruned
        self.began_trained, self._dense_fp8 = (
            setup.began_trained,
            options.converter.config.dense_fp8,
        )
        self._calibration: Calibration | None = None
        self._last_calibration: SavedCalibration | None = None
        self._pruning_step = self._timeline.first_sparse_step
        if saved is None:
            self._start_calibration(None)
        else:
            self.load(saved)

        if any(phase.gradient == GradientMode.SPARSE for phase in phases):
            ddp.reduce_kept_halves(self._wrapper, self.weights.values())
        self.hooks = (
            OptimizerHooks(self, model)
            if (engine := zero.find_engine(self._wrapper)) is None
            else ZeroHooks(self, model, engine, self.weights.values())
        )
        self.cover()
        _UNFINISHED.add(self)
        # Once nothing reports updates any more, a packed weight could go stale.
        self._finalizer = weakref.finalize(self, _let_go, self._groups, self._fused)

    @property
    def is_running(self) -> bool:
        return self in _UNFINISHED

    @property
    def is_sparse(self) -> bool:
        return has_masks(self._phase)

    @property
    def awaits_sparsity(self) -> bool:
        """Whether the layers that were dense at the start all still are."""
        moving = [it for it in self.weights.values() if it.is_trained and not it.is_fixed]
        return bool(moving) and not any(it.config.has_sparse_gemm or it.is_used for it in moving)

    @property
    def dense_until(self) -> int | None:
        """The step at which sparsity is expected to start, unless the next one is past that."""
        step, start = self._step + 1, self._timeline.first_sparse_step
        if self._calibration:
            start = self._calibration.expected_end(step)
        return start if start > step else None

    def begin_batch(self, step: int, ends_step: bool, measured: bool) -> None:
        """A micro-batch of optimizer step `step` is about to run.

        `ends_step` says that the update follows it, and `measured` that `measure` follows that.
        """
        for group in self._groups:
            group.take_writes()
        if is_new_step := step != self._step or not self._batches:
            for device in self._noisy_devices:
                noise.seek(device, self.seed, step, self._noise_rank)
        self._step, self._batches = step, self._batches + 1
        if self.distiller and self._is_due_to_be_sparse(step):
            self.distiller.keep_model()
        if self._calibration and self._calibration.expected_end(step) == step:
            distributed.reshard(self._wrapper)
            self._calibration.prune()
            self._calibration, self._pruning_step = None, step
        elif self._calibration:
            self._calibration.begin_batch(step)
        last_mask_step = self._mask_step
        self._enter(step)
        if is_new_step:
            self._begin_measuring(step)
        expires, runs_our_gemms = self._mask_step != last_mask_step, self._dense_fp8
        for group in self._groups:
            mode = self._modes[group.weights[0]][self._phase_index]
            if self._forgets_pruned and group.has_masks and not mode.enabled:
                self._forget_pruned(group)
            group.begin_batch(mode, expires, ends_step, measured)
            runs_our_gemms |= group.has_masks or bool(mode.sparse_backward)
        self._fuse(runs_our_gemms and not self._calibration)
        self.hooks.forget_failed_step()
        self.is_in_batch = True
        self._roster.rest(in_batch=True)
        self.cover()

    def end_batch(self, ends_step: bool) -> None:
        """What calls the model from now on is not training it."""
        if self._calibration:
            self._calibration.end_batch(ends_step)
        if self.distiller:
            self.distiller.recorder.take()
        if ends_step:
            self._pace.end()
        self.is_in_batch = False
        self._roster.rest(in_batch=False)
        self.cover(for_views_too=not ends_step)

    def expose(self) -> None:
        """Let the parameters show their hidden values, until `cover`."""
        for group in self._groups:
            group.expose()

    def cover(self, for_views_too: bool = False) -> None:
        for group in self._groups:
            group.watch(self.is_in_batch, for_views_too)

    def weights_changed(self) -> None:
        """Weights may have been written in a way that the layers cannot see."""
        for group in self._groups:
            group.weights_changed()

    def take_up_loaded_weights(self) -> None:
        """Before the first update. A collective."""
        if self._setup.options.follows_weights and not self.began_trained:
            self._setup.warn_of_damage()
        for group in self._groups:
            if group.has_masks and not group.is_fixed:
                group.restart(enabled=True)

    def before_update(self, optimizer: Optimizer | None, owned: Set[int]) -> None:
        running = 0
        for group in self._groups:
            group.before_update()
            running += len(group.weights) * group.weights[0].config.has_sparse_gemm
        self._roster.see_gradients(owned)
        self._roster.check_calls(running, owned)
        if optimizer is not None:
            self.add_masked_decay(optimizer, owned)
        self.weights_changed()

    def add_masked_decay(self, optimizer: Optimizer, owned: Set[int], scale: float = 1) -> None:
        if not self._phase.masked_decay:
            return
        # Nested optimizers report one step twice. Only a new pass makes a new gradient.
        passes = self._batches, sum(map(attrgetter("calls"), self._usages))
        done = self._decayed[1] if self._decayed[0] == passes else set()
        self._decayed = passes, done

        def claim(ids: set[int]) -> set[int]:
            done.update(new := (ids & owned) - done)
            return new

        # A fused optimizer unscales fp16 gradients itself, inside its step.
        grad_scale = getattr(optimizer, "grad_scale", None)
        for group in self._groups:
            group.add_masked_decay(claim, scale * self._phase.masked_decay, grad_scale)

    def after_update(self) -> None:
        self.has_updated = True
        if self._calibration:
            self._calibration.after_update()
        self.weights_changed()

    def measure(self) -> statistics.Statistics:
        self._roster.agree()
        self._drop_replaced()
        parameters = self.report.model_parameters
        with unwatched():
            overall, by_layer = statistics.measure(
                self.weights, self._groups, parameters, self.ranks
            )
        if self._mask_step is not None:
            self._flips.see(self._mask_step, self._phase.mask_interval, overall["sp24/flip_rate"])
        held = (it for it in self.weights.values() if not it.is_released)
        is_enabled = any(it.config.has_sparse_gemm for it in held)
        position = {
            "sp24/enabled": float(is_enabled),
            "sp24/phase": float(self._phase_index),
        }
        overall |= self.distiller.measure(self.ranks) if self.distiller else {}
        return statistics.Statistics(position | overall, by_layer)

    def summary(self) -> Summary:
        seconds, phases = self._pace.step_seconds(), enumerate(self._timeline.phases)
        is_sparse = outcome.is_sparse(self.weights) if self.is_running else self._ended_sparse
        sparse_phases = frozenset(index for index, phase in phases if phase.enabled)
        return Summary(
            seconds, self._pace.speedup(), is_sparse, sparse_phases, self.switches.read()
        )

    def save(self, *, keep: bool = True, with_frozen: bool = True) -> SavedRun | None:
        """What continues this run from its masked weights. It changes nothing.

        A rank that does not `keep` the result only helps to gather it. Without `with_frozen`, the
        checkpoint holds no frozen weights, as an adapter's does not.
        """
        if self.is_running:
            self._drop_replaced()
        for group in self._groups:
            group.settle_loads()
        layers = {}
        for name, weight in self.weights.items():
            if keep or weight.store.is_sharded:
                with unwatched():
                    saved = weight.save(with_frozen or weight.store.parameter.requires_grad)
                layers[name] = saved if keep else replace(saved, pruned=None, kept=None)
        if not keep:
            return None
        calibration = self._calibration.save() if self._calibration else self._last_calibration
        position = self._step, self._phase_index, list(self._timeline.starts)
        origins = self._setup.inherits_layers, self.calibrates
        recipe = self.began_trained, self._setup.older_recipes
        teacher = self.distiller.save() if self.distiller else None
        return SavedRun(self.seed, *position, layers, calibration, *origins, teacher, *recipe)

    def load(self, saved: SavedRun) -> None:
        """Continue from `saved`. The model holds the masked weights that were saved with it."""
        for group in self._groups:
            group.forget_writes()
        self._start_calibration(saved)
        if self.distiller:
            self.distiller.load(saved.teacher)
        elif saved.teacher:
            warn("This checkpoint's run had distill=True, and goes on without its teacher.")
        self._enter(saved.step)
        self._step, self._phase_index = saved.step, saved.phase
        strangers = [name for name, it in self.weights.items() if not it.load(saved.layers[name])]
        flipped = {
            self.weights[n] for n, it in saved.layers.items() if it.previous_mask is not None
        }
        for group in self._groups:
            group.loaded(has_previous_masks=not flipped.isdisjoint(group.weights))
        self._roster.loaded({self.weights[n] for n, it in saved.layers.items() if it.trained})
        self._roster.rest(self.is_in_batch)
        self.cover()
        if strangers:
            warn(
                f"These weights have been replaced since their masks were saved, so they get new "
                f"ones: {listing(strangers)}."
            )
        if saved.starts != list(self._timeline.starts):
            warn(
                f"The run's length or schedule has changed. Its phases started at steps "
                f"{saved.starts}, and from now on follow {list(self._timeline.starts)}."
            )

    def give_way_to(self, saved: SavedRun) -> None:
        """End this run for one that continues `saved`, whose weights the model has been given."""
        setup = self._setup.continuing(saved)
        if self.distiller:
            distiller.check(setup, saved)
        for group in self._groups:
            group.forget_writes()
        self.finish(prune=False)

    def rewind(self, steps: int) -> None:
        """The model has been loaded from the checkpoint written after `steps` steps, for good."""
        distributed.reshard(self._wrapper)
        for group in self._groups:
            group.forget_writes()
        # The weights have the last word: the checkpoint may be older than this schedule.
        weights, index = self.weights.values(), self._timeline.index_at(steps - 1)
        masked_then = [it for it in weights if self._modes[it][index].enabled]
        trained = [it for it in masked_then if it.is_masked and it.store.parameter.requires_grad]
        enabled = has_masks(self._timeline.phase_at(steps - 1)) and all(
            masks.pattern_of(it.store.nonzeros()) for it in trained
        )
        base = [it for it in weights if it.is_constant]
        if steps <= self._pruning_step and any(it.input_norms is not None for it in base):
            outcome.warn_of_best_on_dense_base(steps)
        elif self.is_sparse and not enabled:
            outcome.warn_of_dense_best(steps)
        for group in self._groups:
            if not group.is_fixed:
                group.restart(enabled and group.weights[0] in masked_then)
        self._has_rewound = True

    def finish(self, *, prune: bool, remember: bool = False) -> None:
        """Hand the model back with its original classes, pruned if the last phase was sparse.

        With `remember`, the pruned values move to the CPU, and `save` keeps working. This is no
        collective, because a failure may have stopped one rank only.
        """
        if not self.is_running:
            return
        _UNFINISHED.remove(self)
        self.hooks.remove()
        self._fuse(False)
        if self.distiller:
            self.distiller.finish(remember)
        if self._calibration and remember:
            self._last_calibration = self._calibration.save()
        never_sparse, due = self.awaits_sparsity, self.dense_until or self._step + 1
        last, last_start = self._timeline.phases[-1], self._timeline.starts[-1]
        is_early = self._step < last_start and not self._has_rewound
        if is_early and has_masks(last) and self._phase.enabled and not self.is_sparse:
            never_sparse, due = True, last_start
        self._stop_calibration()
        distributed.reshard(self._wrapper)
        if prune:
            self._drop_replaced()
        try:
            self.expose()
        finally:
            self._hand_back(prune, remember)
        is_cut_short = self._timeline.has_dense_phase_after(self._step) and not self._has_rewound
        if prune and self.is_sparse and is_cut_short:
            outcome.warn_of_missed_dense_phase(self._step + 1, self._timeline.starts[-1])
        if prune and never_sparse:
            outcome.warn_of_missed_sparsity(self._step + 1, due)

    def _hand_back(self, prune: bool, remember: bool) -> None:
        weights = {name: it for name, it in self.weights.items() if not it.is_released}
        masked = {name: it for name, it in weights.items() if prune and it.is_masked}
        is_sparse = prune and outcome.is_sparse(weights)
        for weight in self.weights.values() if prune else ():
            weight.prune(remember)
        outcome.mask_optimizer_copies(masked.values(), self.hooks.known)
        faulty = [name for name, it in masked.items() if not it.is_pruned()]
        self._ended_sparse = is_sparse and not faulty
        for weight in weights.values():
            self._setup.hand_back(weight)
        for group in self._groups:
            group.finish()
        self._finalizer()  # or its arguments would keep the model alive for one more collection
        self._setup.finish()
        unguard_merges(self.model)
        if prune:
            outcome.warn_of_surprises(weights, masked, faulty)

    def _forget_pruned(self, group: WeightGroup) -> None:
        distributed.reshard(self._wrapper)
        self.expose()
        for weight in group.weights:
            if weight.store.parameter.requires_grad:  # a frozen weight could not grow back
                weight.prune(remember=False)

    def _drop_replaced(self) -> None:
        if replaced := self._roster.check_in_place():
            self._fuse(False)
            for weight in replaced:
                self._setup.hand_back(weight)
            self.cover()

    def _is_due_to_be_sparse(self, step: int) -> bool:
        if self._calibration:
            return self._calibration.expected_end(step) == step
        return self._timeline.phase_at(step).enabled

    def _enter(self, step: int) -> None:
        timeline = self._timeline
        if self._calibration:  # which holds sparsity back until it has seen enough
            step = min(step, timeline.first_sparse_step - 1)
        self._phase_index, self._phase = timeline.index_at(step), timeline.phase_at(step)
        self._mask_step = timeline.mask_step(step)

    def _begin_measuring(self, step: int) -> None:
        observer = self._observed.observer if self._calibration else None
        calibrates = getattr(observer, "is_wanted", False)
        lacks_teacher = self._setup.options.distill is True  # whose time sparse steps include
        is_other = calibrates or lacks_teacher or any(it.is_fixed for it in self._groups)
        kind: Kind = "other" if is_other else "dense"
        self._pace.begin(self._phase_index, "sparse" if self._phase.enabled else kind)
        is_near = any(0 < start - step <= WINDOW for start in self._timeline.starts)
        self.switches.begin_step(step, self._phase_index, is_near or calibrates)

    def _fuse(self, fuses: bool) -> None:
        if fuses != self._fuses:
            self._fuses = fuses
            for method in self._fused:
                method.remove()
            self._fused[:] = fusion.fuse(self.model) if fuses else ()

    def _start_calibration(self, saved: SavedRun | None) -> None:
        self._fuse(False)  # calibration watches each layer, and copies the model's own MLPs
        self._stop_calibration()
        layers = {n: it for n, it in self.weights.items() if it.prunes_weight and not it.is_fixed}
        has_pruned = (
            saved is not None
            and saved.calibration is None
            and any(saved.layers[name].used for name in layers)
        )
        if self.calibrates and layers and not has_pruned:
            self._observed = next(iter(layers.values()))
            self._calibration = Calibration(
                self.model, layers, self.ranks, self._timeline.first_sparse_step, self._total_steps
            )
            if saved is not None and saved.calibration is not None:
                self._calibration.load(saved.calibration)

    def _stop_calibration(self) -> None:
        if self._calibration:
            self._calibration.stop()
            self._calibration = None


def _release_abandoned_runs(model: nn.Module) -> None:
    """The HuggingFace Trainer tells no callback when a run fails."""
    modules = set(model.modules())
    for run in list(_UNFINISHED):
        if any(parent_of(it.store.layer) in modules for it in run.weights.values()):
            run.finish(prune=False)


def _let_go(groups: Iterable[WeightGroup], fused: Iterable[fusion.FusedMethod]) -> None:
    for method in fused:
        method.remove()
    for group in groups:
        group.stop_caching()
