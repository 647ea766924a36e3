"""The callback for the HuggingFace Trainer."""

import inspect
import warnings
from typing import Any

try:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
except ModuleNotFoundError as error:
    raise ImportError(
        "Sparse24TrainerCallback needs transformers: run `pip install transformers accelerate`."
    ) from error

from lightning_sp24.callbacks.base import BaseCallback
from lightning_sp24.errors import Sparse24Warning


class Sparse24TrainerCallback(BaseCallback, TrainerCallback):
    """Trains with 2:4 sparsity: `Trainer(model, args, callbacks=[Sparse24TrainerCallback()])`."""

    _micro_batch = 0
    _measured_step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            raise RuntimeError(
                "lightning_sp24 does not support DataParallel, which the Trainer uses when it sees "
                "several GPUs. Launch with torchrun or accelerate, or set CUDA_VISIBLE_DEVICES=0."
            )
        self._move_ahead_of_loggers()
        self._start(kwargs["model"], state.max_steps, state.is_world_process_zero)
        self._measured_step = None

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._weights_changed()  # evaluation filled the cache, and callbacks have run since
        self._micro_batch = 0
        self._begin_batch(args, state)

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._micro_batch += 1
        self._begin_batch(args, state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        interval = self._options.log_every_n_steps
        if interval and state.global_step % interval == 0 and not control.should_log:
            # Setting `should_log` instead would change how the Trainer averages its loss.
            state.log_history.append({"epoch": state.epoch or 0.0, "step": state.global_step})
            if handler := _calling_handler():
                handler.on_log(args, state, control, {"epoch": state.epoch})
            else:
                self.on_log(args, state, control, logs={})

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs, step = kwargs["logs"], state.global_step
        interval = self._options.log_every_n_steps
        is_due = step % interval == 0 if interval else "loss" in logs
        is_summary = "train_runtime" in logs
        if self._controller and (is_due or is_summary) and step != self._measured_step:
            self._measured_step = step
            logs.update(self._measure())
            state.log_history[-1].update(self.stats)  # it was copied from `logs` before this event

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._finish(prune=True)

    def _begin_batch(self, args: TrainingArguments, state: TrainerState) -> None:
        if self._controller is not None:
            step = state.global_step
            interval = self._options.log_every_n_steps or state.logging_steps
            measured = not self.stats or (interval > 0 and (step + 1) % interval == 0)
            ends_step = self._micro_batch + 1 >= args.gradient_accumulation_steps
            self._controller.begin_batch(step, ends_step, measured)

    def _move_ahead_of_loggers(self) -> None:
        """The Trainer calls its loggers before user callbacks, too early to see our statistics."""
        handler = _calling_handler()
        if handler is None:
            warnings.warn(
                "lightning_sp24 cannot reach the Trainer's loggers. Its statistics will be in "
                "`callback.stats` and `trainer.state.log_history` only.",
                Sparse24Warning,
                stacklevel=2,
            )
            return
        others = [callback for callback in handler.callbacks if callback is not self]
        if any(isinstance(callback, Sparse24TrainerCallback) for callback in others):
            raise ValueError("The Trainer has two Sparse24TrainerCallbacks. Pass only one.")
        place = int(bool(others) and isinstance(others[0], DefaultFlowCallback))
        # A new list, because the handler is iterating over the old one.
        handler.callbacks = [*others[:place], self, *others[place:]]


def _calling_handler() -> CallbackHandler | None:
    """Events are given neither the Trainer nor its handler, but the handler is their caller."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "call_event":
            owner = frame.f_locals.get("self")
            return owner if isinstance(owner, CallbackHandler) else None
        frame = frame.f_back
    return None
