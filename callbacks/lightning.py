"""The callback for PyTorch Lightning."""

import math
from typing import Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ImportError("Sparse24Callback needs Lightning: run `pip install lightning`.") from error

from lightning_sp24.callbacks.base import BaseCallback


class Sparse24Callback(BaseCallback, Callback):
    """Trains a LightningModule with 2:4 sparsity: `Trainer(callbacks=[Sparse24Callback()])`."""

    _step_at_batch_start = 0
    _logged_step: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Any earlier, and asking for the run's length would disturb a resumed data loader.
        steps = trainer.estimated_stepping_batches
        self._start(
            pl_module, int(steps) if 0 <= steps < math.inf else None, trainer.is_global_zero
        )
        self._logged_step = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._controller is not None:
            step = self._step_at_batch_start = trainer.global_step
            ends_step = (
                batch_idx + 1
            ) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
            measured = not self.stats or self._log_is_due(trainer, step + 1)
            self._controller.begin_batch(step, ends_step, measured)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._log_is_due(trainer, trainer.global_step):
            self._log(trainer)

    # Weight averaging swaps weights in, unseen, after the start hooks and out before the end hooks.
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx == 0:
            self._weights_changed()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights_changed()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights_changed()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._logged_step != trainer.global_step:
            self._log(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(prune=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._finish(prune=True)

    def _log_is_due(self, trainer: Any, step: int) -> bool:
        """Whether going on to `step` passes a multiple of the interval."""
        interval = self._options.log_every_n_steps or trainer.log_every_n_steps
        return interval > 0 and step // interval > self._step_at_batch_start // interval

    def _log(self, trainer: Trainer) -> None:
        self._logged_step = trainer.global_step
        stats = self._measure()
        # `pl_module.log` would hold the values back until the trainer's own next log. Lightning
        # numbers a step's metrics by the steps that came before it.
        for logger in trainer.loggers:
            logger.log_metrics(stats, step=max(trainer.global_step - 1, 0))
