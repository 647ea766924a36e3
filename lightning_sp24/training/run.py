"""One training run: where it stands in its schedule, and the features that hear its events.

It knows no trainer. In a run of several processes, every rank has to make the same calls.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_sp24.core.gemms import MVUE
from lightning_sp24.distributed import ddp
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import warn
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.internals import deepspeed
from lightning_sp24.training import outcome, support
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.distillation import distiller
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.features import Calibrator, Fusion, Noise
from lightning_sp24.training.heads import Heads
from lightning_sp24.training.masking import Masking
from lightning_sp24.training.metrics.feature import Metrics
from lightning_sp24.training.metrics.statistics import Statistics
from lightning_sp24.training.metrics.summary import Summary
from lightning_sp24.training.optimizer_hooks import OptimizerHooks, ZeroHooks
from lightning_sp24.training.options import Options
from lightning_sp24.training.schedule import Position, Timeline, has_masks
from lightning_sp24.training.setup import Setup
from lightning_sp24.training.sparse_operands import SparseOperands
from lightning_sp24.training.trained_layers import TrainedLayers
from lightning_sp24.weights.stack import parent_of

_UNFINISHED: weakref.WeakSet["Run"] = weakref.WeakSet()
_CHOOSE_SPARSE = "To choose among 2:4 models only, set `eval_delay`."


class Run:
    step = -1
    """The last optimizer step that began."""
    is_in_batch = _has_begun = _has_rewound = _ended_sparse = False

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        total_steps: int | None,
        wrapper: nn.Module | None = None,
        saved: SavedRun | None = None,
        world_size: int = 1,
        optimizers: Sequence[Optimizer] = (),
        is_trial: bool = False,
    ) -> None:
        """Check everything, then convert the model. A new run is dense until `begin_batch`.

        `wrapper` is what the trainer calls in the model's place, such as DDP. A trial is too short
        for any schedule.
        """
        _release_abandoned_runs(model)
        wrapper = model if wrapper is None else wrapper
        setup = self.setup = Setup(options, model, wrapper, saved, optimizers)
        support.check_ranks(Ranks(world_size, None), [layer.name for layer in setup.chosen])
        phases = setup.phases(total_steps, saved)
        timeline = Timeline.for_trial(phases) if is_trial else Timeline.resolve(phases, total_steps)
        gemms, roles = setup.gemms(timeline.phases), setup.roles()
        if options.distills:
            distiller.check(setup, saved)
        if saved is None:
            setup.warn_of_damage()
        elif not is_trial:
            saved.check_timeline(timeline, total_steps)

        self.report, weights = setup.carry_out(gemms)
        devices = [weight.store.device for weight in weights.values()]
        self.model, self.weights, self.device = model, weights, devices[0]
        self.ranks = ranks = Ranks(world_size, self.device)
        self.total_steps, self.is_resumed = total_steps, saved is not None
        self.timeline, self.position = timeline, timeline.position(-1)
        self._seed = ranks.first(torch.initial_seed()) if saved is None else saved.seed
        self._trained = TrainedLayers(model, weights, ranks, *roles)

        estimates = any(phase.wgrad.method == MVUE for layer in gemms.values() for phase in layer)
        students = [weight.store for weight in weights.values() if weight.is_trained]
        heads = Heads(setup, weights.values())  # before the distiller wraps the models' losses
        self.distiller = distiller.Distiller(setup, students, ranks) if options.distills else None
        start, has_baseline = timeline.first_sparse_step, options.distill is not True
        self._calibrator = Calibrator(setup, weights, ranks, start, total_steps)
        self.metrics = Metrics(weights, timeline, self._calibrator, has_baseline)
        self.masking = masking = Masking(setup, weights, timeline, self._trained)
        self._fusion = Fusion(model, weights.values(), self._calibrator)
        # The teacher is copied before calibration prunes, and that comes before any mask.
        self._features: list[Feature] = [
            Noise(setup.wrapper, devices if estimates else (), self._seed),
            *filter(None, [self.distiller]),
            self._calibrator,
            self.metrics,
            self.masking,
            SparseOperands(weights, setup.mlps, timeline, ranks),
            self._fusion,
            heads,
        ]
        if saved is None:
            self._calibrator.start()
        else:
            self.load(saved)

        if any(phase.gradient == GradientMode.SPARSE for phase in phases):
            ddp.reduce_kept_halves(setup.wrapper, weights.values())
        engine = deepspeed.find_engine(setup.wrapper)
        self.hooks = ZeroHooks(masking, engine, weights) if engine else OptimizerHooks(masking)
        self.hooks.watch_modes(masking, optimizers)
        self.optimizers = weakref.WeakSet(optimizers)
        _UNFINISHED.add(self)

    @property
    def is_running(self) -> bool:
        return self in _UNFINISHED

    @property
    def is_sparse(self) -> bool:
        return has_masks(self.position.phase)

    @property
    def awaits_sparsity(self) -> bool:
        """Whether the layers that were dense at the start all still are."""
        trained = (weight for weight in self.weights.values() if weight.is_trained)
        moving = [weight for weight in trained if not weight.is_fixed]
        has_started = any(weight.phase_gemms.is_sparse or weight.is_used for weight in moving)
        return bool(moving) and not has_started

    @property
    def dense_until(self) -> int | None:
        """The step at which sparsity is expected to start, unless the next one is past that."""
        pending = self._calibrator.pending
        start = pending.expected_end(self.step + 1) if pending else self.timeline.first_sparse_step
        return start if start > self.step + 1 else None

    def begin_batch(self, step: int, ends_step: bool, measured: bool) -> None:
        """A micro-batch of optimizer step `step` is about to run. `Batch` explains the others."""
        begins_step = step != self.step or not self._has_begun
        pending = self._calibrator.pending
        ends_calibration = pending is not None and pending.expected_end(step) == step
        position = self.timeline.position(step) if ends_calibration else self._position_at(step)
        self.step, self.position, self._has_begun = step, position, True
        measured |= step + 1 == self.total_steps
        batch = Batch(step, position, begins_step, ends_step, measured, ends_calibration)
        for feature in self._features:
            feature.begin_batch(batch)
        self.hooks.forget_failed_step()
        self.is_in_batch = True

    def end_batch(self, ends_step: bool) -> None:
        for feature in self._features:
            feature.end_batch(ends_step)
        self.is_in_batch = False

    def step_back(self) -> None:
        """No update has followed the step that began last, so return to the masks before it."""
        calibrator = self._calibrator  # whose pruning cannot be undone
        has_pruned = self.setup.recipe.calibrates and not calibrator.pending
        if has_pruned and self.step == calibrator.pruning_step:
            return
        if position := self.masking.step_back():
            self.step, self.position = self.step - 1, position

    def measure(self) -> Statistics:
        self._trained.agree()
        self._drop_replaced()
        overall, by_layer = self.metrics.measure(
            self.position, self.masking.groups, self.report.model_parameters, self.ranks
        )
        if self.distiller:
            overall |= self.distiller.statistics()
        return overall, by_layer

    def summary(self) -> Summary:
        is_sparse = outcome.is_sparse(self.weights) if self.is_running else self._ended_sparse
        return self.metrics.summary(is_sparse, self.position.index)

    def save(self, *, keep: bool = True, with_frozen: bool = True) -> SavedRun | None:
        """What continues this run from its masked weights. It changes nothing.

        A rank that does not `keep` the result only helps to gather it. Without `with_frozen`, the
        checkpoint holds no frozen weights, as an adapter's does not.
        """
        if self.is_running:
            self._drop_replaced()
        layers = self.masking.saved_layers(keep, with_frozen)
        if not keep:
            return None
        fields = {key: value for feature in self._features for key, value in feature.save().items()}
        fields["bystanders"] = self.setup.bystanders
        where = self.step, self.position.index, list(self.timeline.starts)
        return SavedRun(self._seed, *where, self.setup.recipe, layers, **fields)

    def load(self, saved: SavedRun) -> None:
        """Continue from `saved`. The model holds the masked weights that were saved with it."""
        self._fusion.undo()  # calibration copies the model's own MLPs
        for feature in self._features:
            feature.load(saved)
        self.masking.resume(saved, position := self._position_at(saved.step))
        self.step, self.position = saved.step, replace(position, index=saved.phase)
        if saved.teacher and not self.distiller:
            warn("This checkpoint's run had distill=True, and goes on without its teacher.")
        if saved.starts != list(self.timeline.starts):
            warn(
                f"The run's length or schedule has changed. Its phases started at steps "
                f"{saved.starts}, and from now on follow {list(self.timeline.starts)}."
            )

    def give_way_to(self, saved: SavedRun) -> None:
        """End this run for one that continues `saved`, whose weights the model has been given."""
        setup = Setup(self.setup.options, self.model, self.setup.wrapper, saved)  # may refuse
        if self.distiller:
            distiller.check(setup, saved)
        self.masking.forget_replaced()
        self.finish(prune=False)

    def rewind(self, steps: int) -> None:
        """The model has been loaded from the checkpoint written after `steps` steps, for good."""
        is_24, self._has_rewound = self.masking.rewind(self.timeline.position(steps - 1)), True
        bases = (weight for weight in self.weights.values() if weight.is_constant)
        is_calibrated = any(weight.input_norms is not None for weight in bases)
        if steps <= self._calibrator.pruning_step and is_calibrated:
            warn(
                f"The best checkpoint, from step {steps}, holds adapters for the dense base, which "
                f"has been pruned since. Load them onto the original base. {_CHOOSE_SPARSE}"
            )
        elif self.is_sparse and not is_24:
            warn(
                f"The best checkpoint, from step {steps}, was written in a dense phase. The model "
                f"that was loaded from it is not 2:4. {_CHOOSE_SPARSE}"
            )

    def finish(self, *, prune: bool, remember: bool = False) -> None:
        """Hand the model back with its original classes, pruned if the last phase was sparse.

        With `remember`, the pruned values move to the CPU, and `save` keeps working.
        """
        if not self.is_running:
            return
        _UNFINISHED.remove(self)
        self.hooks.remove()
        missed = self._missed_phase() if prune else None
        for feature in self._features:
            feature.finish(remember)
        if prune:
            self._drop_replaced()
        try:
            self._ended_sparse = self.masking.hand_back(prune, remember, list(self.hooks.known))
        finally:
            self.setup.finish()
        if missed:
            warn(missed)

    def _position_at(self, step: int) -> Position:
        latest = self.timeline.first_sparse_step - 1 if self._calibrator.pending else step
        return self.timeline.position(min(step, latest))

    def _missed_phase(self) -> str | None:
        """What the user should know if the run ends now."""
        steps, last_start = self.step + 1, self.timeline.starts[-1]
        is_early = self.step < last_start and not self._has_rewound
        ends_masked = has_masks(self.timeline.phases[-1])
        if is_early and self.is_sparse and not ends_masked:
            return (
                f"The run ended after {steps} steps, before its masks would be dropped at step "
                f"{last_start}. So the model is 2:4, not dense. Train it further without the "
                "callback, or plan a shorter run."
            )
        is_cut_off = is_early and ends_masked and self.position.phase.enabled and not self.is_sparse
        is_waiting = self.awaits_sparsity or self.step < self.timeline.first_sparse_step
        if not (is_cut_off or (is_waiting and self.setup.masks_weights)):
            return None
        due = last_start if is_cut_off else self.dense_until or steps
        return (
            f"The run ended after {steps} steps, before sparsity started, so the model is not 2:4. "
            f"Train past step {due}, or give a `schedule` that starts sooner."
        )

    def _drop_replaced(self) -> None:
        if replaced := self._trained.check_in_place():
            self._fusion.undo()
            for weight in replaced:
                self.setup.hand_back(weight, masked=False)


def _release_abandoned_runs(model: nn.Module) -> None:
    """Ends any run that still holds the model, as the HuggingFace Trainer reports no failure."""
    modules = set(model.modules())
    for run in list(_UNFINISHED):
        if any(parent_of(weight.store.layer) in modules for weight in run.weights.values()):
            run.finish(prune=False)
