"""Everything that the callbacks do, for a hand-written loop."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import is_positive_int, plain_number, warn
from lightning_sp24.internals.pytorch import tree_leaves
from lightning_sp24.training import support
from lightning_sp24.training.checkpoint import sharing
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.driver import Driver
from lightning_sp24.training.model_calls import ModelCall, entry_points, unwrapped
from lightning_sp24.training.run import Run
from lightning_sp24.training.step_counter import StepCounter

_LOG_INTERVAL = 50


class Sparse24Session(Driver):
    """Trains with 2:4 sparsity in any loop: `with Sparse24Session(model, optimizer): ...`.

    A step begins when the model is called with gradients on, and ends when the optimizers have
    stepped. Where that call cannot be heard, the next step begins as soon as the last has ended.
    """

    step: int
    """The optimizer steps taken, before a checkpoint too."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        total_steps: int | None = None,
        **options: Any,
    ) -> None:
        """Nothing changes until the session starts. In a distributed run, every rank makes one.

        Args:
            model: What the loop calls, after any wrapping, sharding and compiling.
            optimizer: An optimizer, an engine's wrapper of one, or a list.
            total_steps: The run's length in optimizer steps, by which a recipe places its phases.
            **options: Those of the callbacks.
        """
        super().__init__(**options)
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be an nn.Module, not a {type(model).__name__}.")
        given = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not given or not all(hasattr(entry, "param_groups") for entry in given):
            raise TypeError(
                f"`optimizer` must be an optimizer or a list of them, not {optimizer!r}."
            )
        total_steps = plain_number(total_steps)
        if not (total_steps is None or is_positive_int(total_steps)):
            raise ValueError(f"`total_steps` must be a positive int or None, not {total_steps!r}.")
        self._wrapper, self._optimizers, self._total_steps = model, given, total_steps
        self._loaded: tuple[SavedRun, int] | None = None
        self._listeners: list[ModelCall | StepCounter] = []
        self.step = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._end(measures=error_type is None)  # a failure may have stopped one rank only

    def start(self) -> Self:
        """Convert the model, and go on from the state that has been loaded, if any."""
        if self._running:
            raise RuntimeError("This session has started already. Use `with`, or `start()`, once.")
        saved, steps = self._loaded or (None, 0)
        wrapper, model, ranks = self._wrapper, unwrapped(self._wrapper), self._ranks()
        optimizers = support.optimizers_of(wrapper, self._optimizers)
        run = Run(self._options, model, self._total_steps, wrapper, saved, ranks.count, optimizers)
        self._start(run)
        self._loaded, self.step = None, steps
        self._interval = run.ranks.first(self._options.log_every_n_steps or _LOG_INTERVAL)
        self._measured_step: int | None = None
        self._calls, self._calls_per_step = 0, int(saved is None or not saved.begins_unheard)
        self._is_checked = self._is_paused = self._hears_training = False
        self._stop_listening()
        self._listeners = [counter := StepCounter(optimizers, self._end_step)]
        for module in entry_points(wrapper):
            self._listeners.append(ModelCall(module, self._before_call, self._after_call))
        run.hooks.on_step = counter.hear
        if saved is None or saved.step == steps or saved.begins_unheard:
            self._begin_batch(run)
        self._first_sums = [weight.row_sums() for weight in run.weights.values()]
        return self

    def finish(self) -> None:
        """End the run: the layers get their classes back, pruned if the last phase was sparse."""
        self._end(measures=True)

    def distilled(self, loss: Tensor) -> Tensor:
        """With `distill`, a loss that you compute outside the model has to pass through here."""
        run = self._running
        return run.distiller.mix(loss) if run and run.distiller else loss

    def divergence(self) -> Tensor:
        """With `distill`, a loss for data without labels: the model's distance from its teacher.

        It is the mean Kullback-Leibler divergence over the tokens of the model's last call.
        """
        if (run := self._running) is None or run.distiller is None:
            raise RuntimeError("`divergence()` needs a running session that was given `distill`.")
        return run.distiller.alone()

    def state_dict(self) -> dict[str, Any]:
        """What continues the run, beside the model's and the optimizer's state.

        For a sharded model every rank has to call it, and rank 0's result is the one to save.
        """
        if self._loaded is not None:
            saved, steps = self._loaded
            return replace(saved, steps_taken=steps).to_dict()
        if (run := self._run) is None:
            raise RuntimeError("There is no state until the session has started.")
        is_sharded = any(weight.store.is_sharded for weight in run.weights.values())
        kept = run.save(keep=not (is_sharded and run.ranks.index))
        if kept is None:
            return sharing.placeholder()
        is_unheard = not self._calls_per_step
        return replace(kept, steps_taken=self.step, begins_unheard=is_unheard).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved run. Call it on every rank, before or after the model is loaded."""
        stored = sharing.from_first_rank(state_dict, self._ranks())
        saved = SavedRun.from_dict(stored, self._options)
        steps = saved.step + 1 if saved.steps_taken is None else saved.steps_taken
        if run := self._running:
            run.give_way_to(saved)
            self._stop_listening()
        self._loaded, self.step = (saved, steps), steps
        if run:
            self.start()

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("A session belongs to its process and its model. Save its state_dict().")

    def _ranks(self) -> Ranks:
        count = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        return Ranks(count, None)

    def _end(self, measures: bool) -> None:
        self._stop_listening()
        if run := self._running:
            try:
                if measures and 0 < self.step == run.step:
                    run.step_back()
                if measures and self._measured_step != self.step:
                    self._measure(self.step)
            finally:
                self._finish(run, remember=True)

    def _stop_listening(self) -> None:
        while self._listeners:
            self._listeners.pop().remove()

    def _before_call(self) -> None:
        if (run := self._running) is None:
            return
        if not torch.is_grad_enabled():
            if run.is_in_batch and not self._calls:  # an evaluation before the step
                run.end_batch(ends_step=False)
                self._is_paused = True
            return
        if not self._is_checked:
            support.check_stores(weight.store for weight in run.weights.values())
            if not (run.is_resumed or run.hooks.has_updated) and self._was_loaded_late(run):
                run.masking.take_writes()
                run.finish(prune=False)
                run = self.start()._run or run  # as the weights choose the recipe
            self._is_checked = True
        self._calls += 1
        self._begin_batch(run)

    def _was_loaded_late(self, run: Run) -> bool:
        """Whether a weight has changed since the start, on any rank. A collective."""
        sums = (weight.row_sums() for weight in run.weights.values())
        return bool(run.ranks.sum([not all(map(torch.equal, sums, self._first_sums))])[0])

    def _after_call(self, output: Any) -> None:
        if (run := self._running) and self._is_paused:  # the step's own calls may go unheard
            self._is_paused = False
            self._begin_batch(run)
        if self._run is not None and torch.is_grad_enabled():
            self._await_backward(output)
            self._run.metrics.pace.see_loss(getattr(output, "loss", None), is_share=False)
            loss = output.get("loss") if isinstance(output, MutableMapping) else None
            if self._options.distills and isinstance(loss, Tensor):
                output["loss"] = self.distilled(loss)

    def _await_backward(self, output: Any) -> None:
        """Counts a call as training once backward reaches it, or if its output shows no tensor."""
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        self._hears_training |= not tensors and output is not None
        for tensor in () if self._hears_training else tensors:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(lambda _: setattr(self, "_hears_training", True))

    def _begin_batch(self, run: Run) -> None:
        if self.step == self._total_steps:  # the model is to end with the masks that it trained
            return
        # Judged by the last step. A wrong guess costs only a packing.
        ends_step = self._calls >= self._calls_per_step
        measured = (self.step + 1) % self._interval == 0
        with torch.autocast(run.device.type, enabled=False):  # which the loop may have on
            run.begin_batch(self.step, ends_step, measured)

    def _end_step(self) -> None:
        if (run := self._running) is None:
            return
        if run.distiller and not run.distiller.has_reached_backward:
            raise RuntimeError(
                "`distill` joins the 'loss' in the model's output, and this step trained on "
                "another. Call `session.distilled(loss).backward()`, and give the model no labels."
            )
        if self.step == self._total_steps:
            warn(
                f"The loop has gone on past total_steps={self._total_steps}, so the phases came "
                "sooner than planned. Count the optimizer's steps, on one rank."
            )
        run.end_batch(ends_step=True)
        self.step += 1
        self._calls, self._calls_per_step = 0, self._calls * self._hears_training
        if self.step % self._interval == 0:
            self._measured_step = self.step
            self._measure(self.step)
        if not self._calls_per_step:
            self._begin_batch(run)
