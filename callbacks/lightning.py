"""The callback for PyTorch Lightning, under either of its package names."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lightning_sp24.callbacks.base import BaseCallback
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import warn
from lightning_sp24.patches import Patch
from lightning_sp24.training import outcome
from lightning_sp24.training.checkpoint import averaging, sharing
from lightning_sp24.training.checkpoint.evaluation import restore_sparse_activations
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.distillation.distiller import Distiller
from lightning_sp24.training.run import Run

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError("Sparse24Callback needs Lightning: run `pip install lightning`.")
# An older package, installed beside the one in use, has no such callback.
_AVERAGERS = tuple(getattr(package.callbacks, "WeightAveraging", ()) for package in _PACKAGES)
_STOCHASTIC_AVERAGERS = tuple(package.callbacks.StochasticWeightAveraging for package in _PACKAGES)
_TENSORBOARDS = tuple(package.loggers.TensorBoardLogger for package in _PACKAGES)

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Each package has a Callback class of its own, and checks for that one.
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
    LightningModule, Trainer = _PACKAGES[0].LightningModule, _PACKAGES[0].Trainer


class Sparse24Callback(BaseCallback, Callback):
    """Trains a LightningModule with 2:4 sparsity: `Trainer(callbacks=[Sparse24Callback()])`."""

    _loaded: dict[str, Any] | None = None
    """The state from a checkpoint, until training starts."""
    _counts_batches = False
    _ends_step = True
    _step_at_batch_start = 0
    _logged_step: int | None = None
    _dense_bests: frozenset[tuple[str, float]] | None = frozenset()
    """The best checkpoints when sparsity started. None until it has."""
    _agreed_interval: int | None = None
    """Rank 0's steps between statistics, as measuring is a collective."""

    @property
    def state_key(self) -> str:
        # Lightning asks as it checks for duplicates, and would advise giving each its own key.
        if (caller := sys._getframe(1)).f_code.co_name == "_validate_callbacks_list":
            _refuse_doubles(caller.f_locals.get("callbacks", ()))
        return "Sparse24Callback"  # in subclasses too, which can then resume each other's runs

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuses the HuggingFace Trainer, which alone sends this event."""
        raise TypeError(
            "Sparse24Callback is for Lightning. Give the HuggingFace Trainer a "
            "Sparse24TrainerCallback, which takes the same options."
        )

    # ---- Training ----

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is not None and self._run.model is not pl_module:
            self._run = None
        if stage == "fit":
            _refuse_doubles(trainer.callbacks)  # type: ignore[attr-defined]
            if self._options.distills and not pl_module.automatic_optimization:
                raise RuntimeError(
                    "`distill` joins the loss that `training_step` returns, so it needs automatic "
                    "optimization. Turn that on, or add the teacher's term in your own step."
                )
            self._move_past_averagers(trainer, after=False)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._move_past_averagers(trainer, after=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Any earlier, and asking for the run's length would disturb a resumed data loader.
        steps = trainer.estimated_stepping_batches
        # Under manual optimization that is a number of batches, unless `max_steps` caps it, and
        # `global_step` may advance by any amount in a batch.
        self._counts_batches = not pl_module.automatic_optimization and (
            trainer.max_steps == -1 or steps != trainer.max_steps
        )
        continues = trainer.ckpt_path is not None or trainer.fit_loop.total_batch_idx >= 0
        run = Run(
            self._options,
            pl_module,
            int(steps) if 0 <= steps < math.inf else None,
            trainer.model,
            self._saved_run() if continues else None,
            trainer.world_size,
            trainer.optimizers,
            is_trial=bool(trainer.fast_dev_run),  # type: ignore[attr-defined]
        )
        self._start(run)
        self._loaded = self._logged_step = self._agreed_interval = None
        if trainer.world_size > 1:
            self._agreed_interval = run.ranks.first(self._interval(trainer))
        if run.awaits_sparsity:
            self._dense_bests = None
        _bracket_averagers(trainer, run)
        _mix_losses(trainer.strategy, run.distiller)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if run := self._running:
            step = trainer.fit_loop.total_batch_idx if self._counts_batches else trainer.global_step
            if step == 0 and run.hooks.has_updated and not pl_module.automatic_optimization:
                raise RuntimeError(
                    "The weights were updated but `global_step` is still 0, so neither `max_steps` "
                    "nor the sparsity schedule would ever be reached. With "
                    "`use_pl_optimizer=False`, limit the run by `max_epochs` alone."
                )
            self._step_at_batch_start = step
            fills_group = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
            measured = self._log_is_due(trainer, step + 1)
            self._ends_step = fills_group or trainer.is_last_batch
            run.begin_batch(step, self._ends_step, measured)
            if self._dense_bests is None and run.is_sparse:
                self._dense_bests = _best_checkpoints(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **_: Any) -> None:
        if run := self._running:
            if isinstance(outputs := args[1] if len(args) > 1 else None, Mapping):
                run.metrics.pace.see_loss(outputs.get("loss"), is_share=True)
            run.end_batch(self._ends_step)
        if self._log_is_due(trainer, self._steps_done(trainer)):
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._logged_step != self._steps_done(trainer):
            self._log(trainer)
        if trainer.is_global_zero:
            boards = [logger for logger in trainer.loggers if isinstance(logger, _TENSORBOARDS)]
            self._send_plot((board.experiment for board in boards), self._steps_done(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _bracket_averagers(trainer, None)
        _mix_losses(trainer.strategy, None)
        if run := self._running:
            self._finish(run, remember=True)
            if run.is_sparse:
                self._warn_of_dense_bests(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_fit_end(trainer, pl_module)

    # ---- Evaluation ----

    # Weight averaging swaps weights in, unseen, after the start hooks and out before the end hooks.
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        after_fit = batch_idx == 0 and not self._running and self._run and _averagers(trainer)
        if after_fit and (saved := self._saved_run()):
            averaging.prune_swapped_in_average(pl_module, saved)

    # ---- Checkpoints ----

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        if self._run is None:
            return {}
        saved = self._run.save(keep=self._run.ranks.index == 0)
        return saved.to_dict() if saved else sharing.placeholder()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = None if self._running else state_dict

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        stored = checkpoint.get("callbacks", {}).get(self.state_key)
        if stored and trainer.is_global_zero and "averaging_state" in checkpoint:
            saved = SavedRun.from_dict(stored, self._options)
            saved = averaging.mask_average(pl_module, checkpoint["state_dict"], saved)
            checkpoint["callbacks"][self.state_key] = saved.to_dict()
        if run := self._running:
            outcome.check_saved(run.weights, checkpoint["state_dict"])

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        run = self._run = self._running  # a finished run's weights have been replaced
        self._loaded = None
        if (stored := checkpoint["callbacks"].get(self.state_key)) is None:
            return
        if hasattr(trainer.strategy, "deepspeed_engine"):  # in stage 3, each rank has its own file
            stored = sharing.from_first_rank(stored, Ranks(trainer.world_size, None))
            checkpoint["callbacks"][self.state_key] = stored
        saved = SavedRun.from_dict(stored, self._options)
        if run is not None:  # as a learning-rate finder does, to undo its sweep
            run.load(saved)
        if trainer.state.fn != "fit":
            if saved.awaits_sparsity and saved.recipe.name not in ("speedup", "dense"):
                warn("This checkpoint was written before sparsity started, and is not 2:4.")
            restore_sparse_activations(pl_module, saved, self._options.converter)
        elif "averaging_state" in checkpoint:
            averaging.unmask_average(pl_module, checkpoint["state_dict"], saved)

    def _warn_of_dense_bests(self, trainer: Trainer) -> None:
        for path, _ in _best_checkpoints(trainer).intersection(self._dense_bests or ()):
            warn(
                f"The best checkpoint, {path}, was written before sparsity started, and is not "
                "2:4. Save the 2:4 model that is in memory with `trainer.save_checkpoint()`."
            )

    def _saved_run(self) -> SavedRun | None:
        """The run that the model's weights come from: a checkpoint's, or the last `fit`."""
        if self._loaded is not None:
            return SavedRun.from_dict(self._loaded, self._options)
        return self._run.save() if self._run else None

    def _move_past_averagers(self, trainer: Any, after: bool) -> None:
        """Reorders the callbacks: an average is unmasked before loading, masked after saving."""
        if averagers := _averagers(trainer):
            others = [callback for callback in trainer.callbacks if callback is not self]
            place = others.index(averagers[-1]) + 1 if after else others.index(averagers[0])
            # A new list, because the trainer is iterating over the old one.
            trainer.callbacks = [*others[:place], self, *others[place:]]

    # ---- Logging ----

    def _steps_done(self, trainer: Trainer) -> int:
        return trainer.fit_loop.total_batch_idx + 1 if self._counts_batches else trainer.global_step

    def _interval(self, trainer: Any) -> int:
        if self._agreed_interval is not None:
            return self._agreed_interval
        return self._options.log_every_n_steps or trainer.log_every_n_steps

    def _log_is_due(self, trainer: Any, step: int) -> bool:
        """Whether going on to `step` passes a multiple of the interval."""
        interval = self._interval(trainer)
        return interval > 0 and step // interval > self._step_at_batch_start // interval

    def _log(self, trainer: Trainer) -> None:
        step = self._logged_step = self._steps_done(trainer)
        stats = self._measure(step)
        # `pl_module.log` would hold the values back until the trainer's own next log. Lightning
        # numbers a step's metrics by the steps that came before it.
        for logger in trainer.loggers:
            logger.log_metrics(stats, step=max(step - 1, 0))


class _Bracket(Callback):
    """A pair stands around each averaging callback, which so averages the unmasked weights."""

    def __init__(self, action: Callable[[], None] | None) -> None:
        self._action = action

    def _act(self, *_: Any, **__: Any) -> None:
        if self._action:
            self._action()

    on_train_epoch_start = on_train_batch_end = on_train_epoch_end = on_train_end = _act
    on_validation_epoch_start = on_validation_epoch_end = _act

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bracket, (None,)


def _bracket_averagers(trainer: Any, run: Run | None) -> None:
    callbacks: list[Any] = []
    for callback in trainer.callbacks:
        if run and isinstance(callback, (_AVERAGERS, _STOCHASTIC_AVERAGERS)):
            callbacks += _Bracket(run.masking.merge), callback, _Bracket(run.masking.split)
        elif not isinstance(callback, _Bracket):
            callbacks.append(callback)
    trainer.callbacks = callbacks


def _mix_losses(strategy: Any, distiller: Distiller | None) -> None:
    """Wrap the strategy's `training_step`, which is outside any wrapper and any compiled graph."""
    if isinstance(strategy.training_step, Patch):
        strategy.training_step.remove()
    if distiller is None:
        return

    def training_step(take_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, heard = take_step(*args, **kwargs), distiller.recorder.calls
        if heard and heard[-1].module is strategy.lightning_module is not strategy.model:
            heard.pop()  # a wrapper reaches the step by calling the module
        return distiller.mix(result)

    Patch(strategy, "training_step", training_step)


def _refuse_doubles(callbacks: Iterable[object]) -> None:
    if sum(isinstance(callback, Sparse24Callback) for callback in callbacks) > 1:
        raise RuntimeError(
            "The Trainer has more than one Sparse24Callback. Pass a single one, whose `layers` "
            "names them all."
        )


def _best_checkpoints(trainer: Any) -> frozenset[tuple[str, float]]:
    """The best checkpoints' paths and scores, because a better one may take over a path."""
    return frozenset(
        (saver.best_model_path, float(saver.best_model_score))
        for saver in trainer.checkpoint_callbacks
        if getattr(saver, "monitor", None) and getattr(saver, "best_model_score", None) is not None
    )


def _averagers(trainer: Any) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, _AVERAGERS)]
