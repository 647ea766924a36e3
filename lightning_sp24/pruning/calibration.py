"""The "prune" recipe: watching the last dense steps, then pruning by what they showed."""

import functools
import math
import time
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.ops import is_in_backward
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.observer import Observer, StackObserver
from lightning_sp24.pruning.padding import Padding
from lightning_sp24.pruning.pruner import Pruner
from lightning_sp24.pruning.report import warn_of_underfed
from lightning_sp24.pruning.saved import OUTPUTS, SavedCalibration
from lightning_sp24.pruning.stack_pruner import StackPruner
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.state import WeightState

_FRACTION_OF_GPU = 1 / 8
_BYTES_ON_CPU = 4 << 30
_NARROWEST_BLOCK = 64
_NOT_IN_A_RUN = "only prune() refits stacked experts"


class Calibration:
    """Between steps, rank 0 holds the sums over all ranks. So saving needs no collective."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, WeightState],
        ranks: Ranks,
        first_sparse_step: int,
        total_steps: int | None,
    ) -> None:
        self._layers, self._ranks = layers, ranks
        stacks = {name: it for name, it in layers.items() if isinstance(it.store.layer, Stack)}
        linear = {name: it for name, it in layers.items() if name not in stacks}
        self._most_inputs = max(
            it.store.layer.in_features if name in stacks else it.store.shape[1]
            for name, it in layers.items()
        )
        self._device = next(iter(layers.values())).store.device
        self._first_sparse_step = first_sparse_step
        self._last_step = math.inf if total_steps is None else total_steps - 1
        sampled_steps = budget.calibration_steps(total_steps, refits=True)
        self._pruner = Pruner(model, linear, ranks, sampled_steps, budget.refit_steps(total_steps))
        self._stacks, self._stack_names = StackPruner(stacks, ranks), stacks.keys()
        self._mlps = self._pruner.mlps
        self._wanted_steps = budget.calibration_steps(total_steps, self._mlps.has_work)
        parts = max(self._wanted_steps, budget.CALIBRATION_STEPS)
        self._tokens_per_step = budget.CALIBRATION_TOKENS // parts

        self._steps = 0
        self._is_collecting = False
        self._tokens_left: dict[str, int] = {}

        # From the start, or a compiled model would be compiled once more when collecting begins.
        observers: dict[nn.Module, Observer] = {}
        for name, it in layers.items():
            see_input = functools.partial(self._see, name)
            see_gradient = functools.partial(self._see, name + OUTPUTS)
            observer = (StackObserver if name in stacks else Observer)(see_input, see_gradient)
            observers[it.store.layer] = it.observer = observer
        self._observers, self._padding = observers.values(), Padding(model, observers)

    def expected_end(self, step: int) -> int:
        """The step at which to prune, as seen from the start of `step`."""
        complete = min(step + self._wanted_steps - self._steps, self._last_step)
        return int(max(complete, self._first_sparse_step, step))

    def begin_batch(self, step: int) -> None:
        self._padding.forget()
        self._pruner.begin_batch()
        self._is_collecting = step >= self._first_sparse_step - self._wanted_steps
        for observer in self._observers:
            observer.is_wanted = self._is_collecting
        if self._is_collecting and self._pruner.widest is None:
            self._pruner.widest = self._widest_that_fits()
        if self._pruner.widest is not None:
            self._stacks.start(self._pruner.widest)
            if self._pruner.widest < self._most_inputs:
                self._mlps.stop()  # which needs whole Gram matrices of its own

    def after_update(self) -> None:
        """What calls these layers before the batch ends is not training them."""
        self._tokens_left = dict.fromkeys(self._tokens_left, 0)

    def end_batch(self, ends_step: bool) -> None:
        was_collecting, self._is_collecting = self._is_collecting, False
        if was_collecting and ends_step:
            self._steps += 1
            self._tokens_left = {}
            self._pruner.end_step()
            self._stacks.sum_on_first_rank()

    def prune(self) -> None:
        """Prune every layer that has been seen, and stop observing. A collective."""
        began = time.perf_counter()
        trained = [name for name, it in self._layers.items() if it.is_trained]
        unseen, underfed = self._stacks.prune(it for it in trained if it in self._stack_names)
        unseen += self._pruner.prune(it for it in trained if it not in self._stack_names)
        self.stop()
        if self._ranks.index == 0:
            print(
                f"lightning_sp24: pruned {len(trained) - len(unseen)} layers by calibration "
                f"in {time.perf_counter() - began:.1f} s, and refitted "
                f"{len(self._mlps.refitted)} of them as whole MLPs.",
                flush=True,
            )
            every = self._mlps.unrefitted | dict.fromkeys(self._stack_names, _NOT_IN_A_RUN)
            reasons = {name: it for name, it in every.items() if self._layers[name].is_trained}
            for reason in dict.fromkeys(reasons.values()):
                names = [name for name in reasons if reasons[name] == reason]
                print(f"Not refitted, because {reason}: {listing(names, 3)}.", flush=True)
        warn_of_underfed(underfed, "Use larger batches, or prune() on more data first.")
        if unseen:
            warn(
                f"These layers saw no input in the {self._steps} steps of calibration, so they are "
                f"pruned by magnitude, which loses more accuracy: {listing(unseen)}. Train for "
                "longer, or leave them out with `exclude`."
            )

    def stop(self) -> None:
        self._is_collecting = False
        self._pruner.stop()
        self._stacks.stop()
        self._padding.remove()
        for layer in self._layers.values():
            layer.observer = None

    def save(self) -> SavedCalibration:
        pruner, samples = self._pruner, self._mlps.save()
        grams, *stacks = (
            _copies(it, "cpu") for it in (pruner.grams, self._stacks.grams, self._stacks.tokens)
        )
        sources = dict(pruner.sources)
        return SavedCalibration(self._steps, pruner.widest, sources, grams, samples, *stacks)

    def load(self, saved: SavedCalibration) -> None:
        pruner = self._pruner
        self._steps, pruner.widest, pruner.sources = saved.steps, saved.widest, dict(saved.sources)
        if self._ranks.index == 0:
            pruner.grams = _copies(saved.grams, self._device)
            self._stacks.grams = _copies(saved.stack_grams, self._device)
            self._stacks.tokens = _copies(saved.stack_tokens, self._device)
        if saved.widest is not None:
            self._stacks.start(saved.widest)
        self._mlps.load(saved.samples)

    def _see(self, name: str, seen: Tensor, real_tokens: Tensor | None) -> None:
        # A call inside the backward pass is activation checkpointing, repeating one that was seen.
        is_repeat = not name.endswith(OUTPUTS) and is_in_backward()
        if self._is_collecting and not is_repeat:
            wanted = self._tokens_left.get(name, self._tokens_per_step)
            if name.removesuffix(OUTPUTS) not in self._stack_names:
                taken = self._pruner.see(name, seen, real_tokens, wanted)
            elif real_tokens is not None:
                taken = self._stacks.see(name, seen, real_tokens, wanted)
            else:  # a stack's output gradients, whose Gram matrices would outgrow the model
                return
            if taken:
                self._tokens_left[name] = wanted - taken

    def _gram_bytes(self, widest: int) -> int:
        return self._pruner.gram_bytes(widest) + self._stacks.gram_bytes(widest)

    def _widest_that_fits(self) -> int:
        limit = min(self._ranks.gather(_memory_budget(self._device)))
        whole = widest = max(_NARROWEST_BLOCK, 1 << (self._most_inputs - 1).bit_length())
        while widest > 1 and self._gram_bytes(widest) > limit:
            widest = widest // 2 if widest > _NARROWEST_BLOCK else 1
        if widest < whole:
            instead = (
                f"Errors are compensated within blocks of up to {widest} inputs only"
                if widest > 1
                else "Masks follow Wanda's score, and errors are not compensated"
            )
            needed = self._gram_bytes(whole)
            warn(
                f"The 'prune' recipe has {limit / 2**30:.1f} GiB for calibration, and whole Gram "
                f"matrices would take {needed / 2**30:.1f} GiB. {instead}, which "
                "loses more accuracy. Fewer `layers` need less."
            )
        return widest


def _copies(tensors: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    return {name: it.to(device, copy=True) for name, it in tensors.items()}


def _memory_budget(device: torch.device) -> int:
    """A fixed fraction, so that runs repeat, unless training was seen to leave less."""
    if device.type != "cuda":
        return _BYTES_ON_CPU
    free, total = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return int(max(min(total * _FRACTION_OF_GPU, spare / 2), 0))
