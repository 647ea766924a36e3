"""The "prune" recipe: watching the last dense steps, then pruning by what they showed."""

import functools
import math
import time
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.in_run.observer import Observer
from lightning_sp24.pruning.in_run.saved import SavedCalibration
from lightning_sp24.pruning.padding import Padding
from lightning_sp24.pruning.report import warn_of_underfed
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.pruner import Prunable, Pruner
from lightning_sp24.pruning.solve.statistics import OUTPUTS, Statistics, real_rows
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.state import WeightState

_CPU = torch.device("cpu")
_FRACTION_OF_GPU = 1 / 8
_BYTES_ON_CPU = 4 << 30
_NARROWEST_BLOCK = 64
_NOT_IN_A_RUN = "only prune() refits stacked experts"


class Calibration:
    """Collects statistics, then prunes. Between steps rank 0 has every sum, and can save alone."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, WeightState],
        ranks: Ranks,
        first_sparse_step: int,
        total_steps: int | None,
    ) -> None:
        self._weights, self._ranks, self._first_sparse_step = layers, ranks, first_sparse_step
        self._last_step = math.inf if total_steps is None else total_steps - 1
        self._refit_steps = budget.refit_steps(total_steps)
        modules = {name: weight.store.layer for name, weight in layers.items()}
        self._stacks = {name for name, layer in modules.items() if isinstance(layer, Stack)}
        device = next(iter(layers.values())).store.device
        # The width is chosen when collecting begins, by the memory that training leaves free.
        self._statistics = Statistics(model, modules, device, widest=0)
        self._most_inputs = max(map(self._statistics.width, layers))
        names = {layer: name for name, layer in modules.items()}
        sampled_steps = budget.calibration_steps(total_steps, refits=True)
        self._samples = MlpSamples(model, names, ranks, sampled_steps, device)
        self._wanted_steps = budget.calibration_steps(total_steps, bool(self._samples.mlps))
        parts = max(self._wanted_steps, budget.CALIBRATION_STEPS)
        self._tokens_per_step = budget.CALIBRATION_TOKENS // parts

        self._steps = 0
        self.is_collecting = False
        self._tokens_left: dict[str, int] = {}
        self._calls, self._calls_before_resume = Counter[str](), Counter[str]()
        """How many calls this step has counted, and how many it had when it was interrupted."""
        self._unreached: dict[str, tuple[Tensor, Tensor | None]] = {}
        """The last call of each frozen layer, in case no gradient ever reaches that layer."""

        # From the start, or a compiled model would be compiled once more when collecting begins.
        self._observers = {name: Observer(functools.partial(self._see, name)) for name in layers}
        for name, weight in layers.items():
            weight.observer = self._observers[name]
        self._padding = Padding(model, {layer: self._observers[names[layer]] for layer in names})

    def expected_end(self, step: int) -> int:
        """The step at which to prune, as seen from the start of `step`."""
        complete = min(step + self._wanted_steps - self._steps, self._last_step)
        return int(max(complete, self._first_sparse_step, step))

    def begin_batch(self, step: int) -> None:
        self._padding.forget()
        self._statistics.begin_batch()
        self.is_collecting = step >= self._first_sparse_step - self._wanted_steps
        for name, observer in self._observers.items():
            observer.is_wanted = self.is_collecting
            observer.is_frozen = not self._weights[name].store.parameter.requires_grad
        if self.is_collecting and not self._statistics.widest:
            self._statistics.widest = self._widest_that_fits()
        if 0 < self._statistics.widest < self._most_inputs:
            self._samples.stop()  # a refit needs whole Gram matrices of its own

    def end_batch(self, ends_step: bool) -> None:
        for name, (input, marks) in self._unreached.items():
            if name + OUTPUTS not in self._statistics.sources:
                device = self._statistics.device
                self._add(name, input.to(device), None if marks is None else marks.to(device))
        was_collecting, self.is_collecting, self._unreached = self.is_collecting, False, {}
        if was_collecting and ends_step:
            self._steps += 1
            self._tokens_left, self._calls, self._calls_before_resume = {}, Counter(), Counter()
            self._statistics.sum_over(self._ranks)
            self._keep_on_first_rank()
            self._samples.end_step()

    def prune(self) -> None:
        """Prunes every layer that has been seen, and stops observing. A collective."""
        began, statistics = time.perf_counter(), self._statistics
        trained = {
            name: Prunable(weight.store, weight.config.rule, weight.config.backend, weight.adopt)
            for name, weight in self._weights.items()
            if weight.is_trained
        }
        statistics.sum_over(self._ranks)
        pruner = Pruner(trained, self._samples, self._ranks, self._refit_steps)
        idle = statistics.idle()
        pruner.prune([name for name in trained if name not in idle], statistics)
        self.stop()
        pruned, reasons = pruner.pruned, pruner.reasons | dict.fromkeys(self._stacks, _NOT_IN_A_RUN)
        if self._ranks.index == 0:
            print(
                f"lightning_sp24: pruned {len(pruned)} layers by calibration in "
                f"{time.perf_counter() - began:.1f} s, and refitted "
                f"{[*reasons.values()].count('')} of them as whole MLPs.",
                flush=True,
            )
            for reason in filter(None, dict.fromkeys(map(reasons.get, pruned))):
                names = [name for name in pruned if reasons.get(name) == reason]
                print(f"Not refitted, because {reason}: {listing(names, 3)}.", flush=True)
        warn_of_underfed(statistics.underfed(), "Use larger batches, or call prune() first.")
        unseen = sorted(trained.keys() - pruned)
        if unseen and not self._steps:
            warn(
                "The run is too short for a step of calibration, so the layers that it calls are "
                "pruned by magnitude, which loses more accuracy. Train for longer."
            )
        elif unseen:
            warn(
                f"These layers got no finite, non-zero input in the {self._steps} steps of "
                f"calibration: {listing(unseen)}. Each stays dense unless a later step calls it, "
                "and then keeps its largest weights, which loses more. `exclude` leaves them out."
            )

    def stop(self) -> None:
        self.is_collecting = False
        self._statistics.forget(self._weights)
        self._samples.stop()
        self._padding.remove()
        for weight in self._weights.values():
            weight.observer = None

    def save(self) -> SavedCalibration:
        statistics, grams = self._statistics, _copies(self._statistics.grams, _CPU)
        stacks = {name: grams.pop(name) for name in list(grams) if grams[name].dim() == 4}
        sources = {name: key for name, key in statistics.sources.items() if name not in stacks}
        widest, tokens = statistics.widest or None, _copies(statistics.tokens, _CPU)
        samples, calls = self._samples.save(), dict(self._calls | self._calls_before_resume)
        return SavedCalibration(self._steps, widest, sources, grams, samples, stacks, tokens, calls)

    def load(self, saved: SavedCalibration) -> None:
        statistics, self._steps = self._statistics, saved.steps
        # Older checkpoints did not count the tokens of experts in a list. Take them to suffice.
        listed = statistics.tokens.keys() & saved.sources.keys()
        presumed = {name: torch.tensor([statistics.width(name)]) for name in listed}
        tokens = statistics.tokens | presumed | saved.stack_tokens
        statistics.widest, statistics.tokens = saved.widest or 0, _copies(tokens, statistics.device)
        statistics.grams = _copies(saved.grams | saved.stack_grams, statistics.device)
        statistics.sources = saved.sources | {name: name for name in saved.stack_grams}
        self._keep_on_first_rank()
        self._samples.load(saved.samples)
        self._calls_before_resume = Counter({} if self._ranks.index else saved.calls)

    def _keep_on_first_rank(self) -> None:
        if self._ranks.index > 0:
            for sums in (*self._statistics.grams.values(), *self._statistics.tokens.values()):
                sums.zero_()

    def _see(self, layer: str, input: Tensor, grad: Tensor | None, marks: Tensor | None) -> None:
        if not self.is_collecting:
            return
        if grad is not None:
            self._add(layer, input, marks)
            self._add(layer + OUTPUTS, grad, marks if layer in self._stacks else None)
        elif layer + OUTPUTS not in self._statistics.sources:
            copy = functools.partial(Tensor.to, device=_CPU, copy=True)
            self._unreached[layer] = copy(input), None if marks is None else copy(marks)

    def _add(self, name: str, seen: Tensor, marks: Tensor | None) -> None:
        """Counts what one call has shown. Nothing else in a batch changes the calibration."""
        if (wanted := self._tokens_left.get(name, self._tokens_per_step)) <= 0:
            return
        if (layer := name.removesuffix(OUTPUTS)) in self._stacks and marks is not None:
            sizes = marks[marks >= 0].bincount(minlength=len(self._statistics.experts[layer]))
            by_expert = seen[marks >= 0].split(sizes.tolist())
            parts = [real_rows(rows, None, wanted) for rows in by_expert]
        else:
            parts = [real_rows(seen, marks, wanted)]
        self._calls[name] += 1
        if self._calls[name] > self._calls_before_resume[name]:  # or else the sums have it already
            for expert, rows in enumerate(parts):
                self._statistics.add(name, rows, expert)
        self._samples.add(name, parts[0], _CPU)
        self._tokens_left[name] = wanted - sum(map(len, parts)) // len(parts)

    def _widest_that_fits(self) -> int:
        limit = min(self._ranks.gather(_memory_budget(self._statistics.device)))
        whole = widest = max(_NARROWEST_BLOCK, 1 << (self._most_inputs - 1).bit_length())
        while widest > 1 and self._statistics.most_bytes(widest) > limit:
            widest = widest // 2 if widest > _NARROWEST_BLOCK else 1
        if widest < whole:
            instead = (
                f"Errors are compensated within blocks of up to {widest} inputs only"
                if widest > 1
                else "Masks follow Wanda's score, and errors are not compensated"
            )
            needed = self._statistics.most_bytes(whole)
            warn(
                f"The 'prune' recipe has {limit / 2**30:.1f} GiB for calibration, and whole Gram "
                f"matrices would take {needed / 2**30:.1f} GiB. {instead}, which "
                "loses more accuracy. Fewer `layers` need less."
            )
        return widest


def _copies(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def _memory_budget(device: torch.device) -> int:
    """A fixed fraction of the GPU, so that runs repeat, unless training has left less free."""
    if device.type != "cuda":
        return _BYTES_ON_CPU
    free, total = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return int(max(min(total * _FRACTION_OF_GPU, spare / 2), 0))
