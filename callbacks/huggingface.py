"""The callback for the HuggingFace Trainer."""

from collections.abc import Callable
from typing import Any

try:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
except ModuleNotFoundError as error:
    raise ImportError(
        "Sparse24TrainerCallback needs transformers: run `pip install transformers accelerate`."
    ) from error

from lightning_sp24.callbacks.base import BaseCallback
from lightning_sp24.callbacks.huggingface_link import TrainerLink
from lightning_sp24.errors import warn
from lightning_sp24.internals.huggingface import HAS_OWN_ADAPTERS
from lightning_sp24.internals.sharding import is_fsdp1
from lightning_sp24.patches import Patch
from lightning_sp24.training import outcome
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.run import Run
from lightning_sp24.training.support import Unsupported


class Sparse24TrainerCallback(BaseCallback, TrainerCallback):
    """Trains with 2:4 sparsity: `Trainer(model, args, callbacks=[Sparse24TrainerCallback()])`."""

    _link: TrainerLink | None = None
    _micro_batch = 0
    _measured_step: int | None = None
    _has_unlogged_stats = False
    _interval = 0
    """Steps between statistics, the same on every rank. 0 follows the Trainer's logs."""

    def setup(self, *_: Any, **__: Any) -> None:
        """Refuses Lightning, which sends this event and also asks for the two names below."""
        raise TypeError(
            "Sparse24TrainerCallback is for the HuggingFace Trainer. Give Lightning's a "
            "Sparse24Callback, which takes the same options."
        )

    on_exception, state_key = setup, "Sparse24TrainerCallback"

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            raise Unsupported.DATA_PARALLEL.error()
        if is_fsdp1(kwargs["model"]):
            raise Unsupported.HF_FSDP1.error()
        link = self._connect()
        if link.resumed_from is not None:
            link.load_renamed_weights(link.resumed_from)
        wrapper, saved = link.trainer.model_wrapped, link.load(self._options)
        model, optimizers = kwargs["model"], [*filter(None, [kwargs.get("optimizer")])]
        steps, ranks = state.max_steps, args.world_size
        run = Run(self._options, model, steps, wrapper, saved, ranks, optimizers)
        if reason := _why_pruning_would_mislead(link.trainer, run):
            run.finish(prune=False)
            raise ValueError(reason)
        self._start(run)
        self._interval = run.ranks.first(self._options.log_every_n_steps or 0)
        self._link, self._measured_step, self._has_unlogged_stats = link, None, False
        link.let_go()  # a run that failed has not
        link.save_with_optimizer(lambda: self._collect(args))
        Patch(link.trainer, "training_step", self._training_step)
        link.spare_unread_outputs()
        if run.distiller:
            link.mix_losses(run.distiller.mix)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._micro_batch = 0
        self._begin_batch(args, state)

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._micro_batch += 1
        self._begin_batch(args, state)

    # Measuring is a collective, so it cannot wait for `on_log`, which one rank may send alone.
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if run := self._running:
            run.end_batch(ends_step=True)
        interval = self._interval
        if not (state.global_step % interval == 0 if interval else control.should_log):
            return
        self._measure_once(state)
        if self._link and not control.should_log:
            # Setting `should_log` instead would change how the Trainer averages its loss.
            state.log_history.append({"epoch": state.epoch or 0.0, "step": state.global_step})
            self._link.trainer.callback_handler.on_log(args, state, control, {"epoch": state.epoch})

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_log and not self._interval:
            self._measure_once(state)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "train_runtime" in kwargs["logs"]:  # the run's summary
            self._measure_once(state)
        if self._has_unlogged_stats:
            self._has_unlogged_stats = False
            kwargs["logs"].update(self.stats)
            state.log_history[-1].update(self.stats)  # it was copied from `logs` before this event

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if (run := self._running) and (link := self._link):
            if args.load_best_model_at_end and state.best_model_checkpoint is not None:
                link.load_renamed_weights(state.best_model_checkpoint)
                run.rewind(int(state.best_model_checkpoint.rpartition("-")[2]))
            self._finish(run, remember=False)
            link.let_go()
            self._send_plot(link.tensorboard_writers(), state.global_step)
        self._run = self._link = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_link": None}

    def _connect(self) -> TrainerLink:
        link = TrainerLink.to_caller()
        callbacks = link.trainer.callback_handler.callbacks
        if sum(isinstance(callback, Sparse24TrainerCallback) for callback in callbacks) > 1:
            raise ValueError("The Trainer has two Sparse24TrainerCallbacks. Pass only one.")
        link.move_ahead_of_loggers(self)
        return link

    def _begin_batch(self, args: TrainingArguments, state: TrainerState) -> None:
        if run := self._running:
            # Resuming a finished run takes one more step, which must not choose new masks.
            step = min(state.global_step, state.max_steps - 1)
            interval = self._interval or state.logging_steps
            measured = interval > 0 and (step + 1) % interval == 0
            ends_step = self._micro_batch + 1 >= args.gradient_accumulation_steps
            run.begin_batch(step, ends_step, measured)

    def _training_step(self, take_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Notes each micro-batch's loss. The logs give only a mean over hundreds of steps."""
        loss = take_step(*args, **kwargs)
        if run := self._running:
            run.metrics.pace.see_loss(loss, is_share=True)
        return loss

    def _measure_once(self, state: TrainerState) -> None:
        if self._running and state.global_step != self._measured_step:
            self._measured_step, self._has_unlogged_stats = state.global_step, True
            self._measure(state.global_step)

    def _collect(self, args: TrainingArguments) -> SavedRun | None:
        if (run := self._running) is None:
            return None
        adapters_only = bool(getattr(run.model, "peft_config", None))
        if adapters_only and outcome.has_pruned_base(run.weights):
            warn(
                "This checkpoint holds adapters only, and they were trained on a base model that "
                "the callback masks. Loaded onto the original base they compute something else: "
                "save the base model too, or the result of lightning_sp24.merge_lora()."
            )
        return run.save(keep=args.should_save, with_frozen=not adapters_only)


def _why_pruning_would_mislead(trainer: Any, run: Run) -> str | None:
    cut = [weight for weight in run.weights.values() if not weight.is_fixed]
    if not (cut and run.setup.masks_weights):
        return None
    if getattr(trainer, "ref_model", None) is not None:  # in TRL's DPO and its relatives
        return (
            "The trainer has a reference model, which stays as it is while the policy is pruned. "
            "The loss would take the difference for something learnt. Prune first, and use the "
            "2:4 model as both the policy and the reference."
        )
    has_own_adapters = vars(run.model).get(HAS_OWN_ADAPTERS) and not run.is_resumed
    if has_own_adapters and any(weight.is_constant for weight in cut):
        return (
            "The run would prune a base that is not saved with adapters from `add_adapter`. Add "
            "them with peft.get_peft_model, whose files hold the pruned base, or prune first."
        )
    return None
