"""The "prune" recipe: watching the last dense steps, then pruning by what they showed."""

import functools
import math
import time
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.pruning import budget, layer_solver
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.mlp_samples import MlpSamples
from lightning_sp24.pruning.observer import Observer
from lightning_sp24.pruning.padding import Padding
from lightning_sp24.pruning.saved import OUTPUTS, SavedCalibration
from lightning_sp24.weights.managed import ManagedWeight

_FRACTION_OF_GPU = 1 / 8
_BYTES_ON_CPU = 4 << 30
_NARROWEST_BLOCK = 64


class Calibration:
    """Between steps, rank 0 holds the sums over all ranks. So saving needs no collective."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, ManagedWeight],
        ranks: Ranks,
        first_sparse_step: int,
        total_steps: int | None,
    ) -> None:
        self._layers, self._ranks = layers, ranks
        self._features: dict[str, int] = {}
        """By a layer's name for its inputs, and with `OUTPUTS` added for its output gradients."""
        for name, layer in layers.items():
            self._features[name + OUTPUTS], self._features[name] = layer.store.shape
        self._most_inputs = max(self._features[name] for name in layers)
        self._device = next(iter(layers.values())).store.device
        self._first_sparse_step = first_sparse_step
        self._last_step = math.inf if total_steps is None else total_steps - 1
        self._mlps = MlpSamples(model, layers, ranks, total_steps)
        self._wanted_steps = budget.calibration_steps(total_steps, self._mlps.has_work)
        parts = max(self._wanted_steps, budget.CALIBRATION_STEPS)
        self._tokens_per_step = budget.CALIBRATION_TOKENS // parts

        self._steps = 0
        self._widest: int | None = None
        self._sources: dict[str, str] = {}
        """For each of those that has been seen, the one under which it is collected."""
        self._grams: dict[str, Tensor] = {}
        self._is_collecting = False
        self._tokens_left: dict[str, int] = {}
        self._newest: tuple[str, Tensor] | None = None

        # From the start, or a compiled model would be compiled once more when collecting begins.
        observers: dict[nn.Module, Observer] = {}
        for name, it in layers.items():
            see_input = functools.partial(self._see, name)
            see_gradient = functools.partial(self._see, name + OUTPUTS)
            observer = Observer(see_input, see_gradient)
            observers[it.store.layer] = it.observer = observer
        self._observers, self._padding = observers.values(), Padding(model, observers)

    def expected_end(self, step: int) -> int:
        """The step at which to prune, as seen from the start of `step`."""
        complete = min(step + self._wanted_steps - self._steps, self._last_step)
        return int(max(complete, self._first_sparse_step, step))

    def begin_batch(self, step: int) -> None:
        self._padding.forget()
        self._newest = None
        self._is_collecting = step >= self._first_sparse_step - self._wanted_steps
        for observer in self._observers:
            observer.is_wanted = self._is_collecting
        if self._is_collecting and self._widest is None:
            self._widest = self._widest_that_fits()
        if self._widest is not None and self._widest < self._most_inputs:
            self._mlps.stop()  # which needs whole Gram matrices of its own

    def after_update(self) -> None:
        """What calls these layers before the batch ends is not training them."""
        self._tokens_left = dict.fromkeys(self._tokens_left, 0)

    def end_batch(self, ends_step: bool) -> None:
        was_collecting, self._is_collecting = self._is_collecting, False
        if was_collecting and ends_step:
            self._steps += 1
            self._tokens_left = {}
            self._sum_on_first_rank()
            self._mlps.end_step()

    def prune(self) -> None:
        """Prune every layer that has been seen, and stop observing. A collective."""
        began = time.perf_counter()
        self._sum_on_first_rank()
        trained = [name for name, it in self._layers.items() if it.is_trained]
        unseen = dict.fromkeys(trained)
        for source in sorted(self._grams.keys() & self._layers.keys()):
            inputs = self._curvature(source, layer_solver.INPUT_DAMPING)
            if inputs is None:
                continue
            for name in [name for name in unseen if self._sources.get(name) == source]:
                del unseen[name]
                self._prune_layer(name, inputs)
        self.stop()
        if self._ranks.index == 0:
            print(
                f"lightning_sp24: pruned {len(trained) - len(unseen)} layers by calibration "
                f"in {time.perf_counter() - began:.1f} s, and refitted "
                f"{self._mlps.refitted_layers} of them as whole MLPs.",
                flush=True,
            )
            reasons = {
                n: it for n, it in self._mlps.unrefitted.items() if self._layers[n].is_trained
            }
            for reason in dict.fromkeys(reasons.values()):
                names = [name for name in reasons if reasons[name] == reason]
                print(f"Not refitted, because {reason}: {listing(names, 3)}.", flush=True)
        if unseen:
            warn(
                f"These layers saw no input in the {self._steps} steps of calibration, so they are "
                f"pruned by magnitude, which loses more accuracy: {listing(unseen)}. Train for "
                "longer, or leave them out with `exclude`."
            )

    def stop(self) -> None:
        self._is_collecting, self._grams = False, {}
        self._mlps.stop()
        self._padding.remove()
        for layer in self._layers.values():
            layer.observer = None

    def save(self) -> SavedCalibration:
        grams = {name: gram.to("cpu", copy=True) for name, gram in self._grams.items()}
        samples = self._mlps.save()
        return SavedCalibration(self._steps, self._widest, dict(self._sources), grams, samples)

    def load(self, saved: SavedCalibration) -> None:
        self._steps, self._widest, self._sources = saved.steps, saved.widest, dict(saved.sources)
        if self._ranks.index == 0:
            self._grams = {name: it.to(self._device, copy=True) for name, it in saved.grams.items()}
        self._mlps.load(saved.samples)

    def _see(self, name: str, seen: Tensor, real_tokens: Tensor | None) -> None:
        is_gradient = name.endswith(OUTPUTS)
        # A call inside the backward pass is activation checkpointing, repeating one that was seen.
        is_repeat = not is_gradient and torch._C._current_graph_task_id() != -1
        if not self._is_collecting or is_repeat:
            return
        wanted = self._tokens_left.get(name, self._tokens_per_step)
        is_needed = self._sources.get(name, name) == name or self._mlps.wants(name)
        if wanted <= 0 or not is_needed or seen.numel() == 0:
            return
        with torch.autocast(seen.device.type, enabled=False):
            rows = _real_rows(seen, real_tokens, wanted)
            self._tokens_left[name] = wanted - len(rows)
            if name not in self._sources:
                self._sources[name] = name if is_gradient else self._find_source(name, rows)
            if self._sources[name] == name:
                layer_solver.add_to_gram_(self._gram(name), rows)
            self._mlps.see(name, rows)

    def _find_source(self, name: str, rows: Tensor) -> str:
        """Layers with one input are called in a row. Under a compiler, only values can show it."""
        energies = rows.square().sum(0)
        if self._newest is not None and self._newest[1].equal(energies) and energies.any():
            return self._newest[0]
        self._newest = name, energies
        return name

    def _gram(self, name: str) -> Tensor:
        if name not in self._grams:
            assert self._widest is not None
            shape = self._shape(name, self._widest)
            with torch.inference_mode(False):
                self._grams[name] = torch.zeros(shape, dtype=torch.float32, device=self._device)
        return self._grams[name]

    def _sum_on_first_rank(self) -> None:
        if self._ranks.count == 1:
            return
        # With conditional layers, the ranks have seen different ones. The lowest rank decides.
        agreed: dict[str, str] = {}
        for sources in self._ranks.gather(self._sources):
            for name, source in sources.items():
                agreed.setdefault(name, agreed.get(source, source))
        self._sources = agreed
        self._grams = {name: self._gram(name) for name in sorted(set(agreed.values()))}
        for gram in self._grams.values():
            self._ranks.sum_(gram)
            if self._ranks.index > 0:
                gram.zero_()

    def _curvature(self, name: str, damping: float) -> Curvature | None:
        """The Gram matrix stays, so that a run which is interrupted here can prune again."""
        if name not in self._grams:
            return None
        return Curvature.of(self._ranks.sum_(self._grams[name]), self._features[name], damping)

    def _prune_layer(self, name: str, inputs: Curvature) -> None:
        """Each rank solves its own rows, which divides the work and leaves nothing to differ on."""
        layer, ranks = self._layers[name], self._ranks
        weight, config = layer.store.read(), layer.config
        # No gradient reaches a frozen layer that comes before everything trained.
        outputs = self._curvature(name + OUTPUTS, layer_solver.OUTPUT_DAMPING)
        if outputs is None or outputs.vectors is None:
            outputs = Curvature.flat(len(weight), self._device)
        blocks, height = outputs.norms.shape
        first, end = (blocks * index // ranks.count for index in (ranks.index, ranks.index + 1))
        own = slice(first * height, end * height)
        pruned = torch.zeros(weight.shape, dtype=weight.dtype, device=self._device)
        if len(weight[own]):
            pruned[own] = layer_solver.prune(
                weight[own], inputs, outputs.blocks(slice(first, end)), config.rule, config.backend
            )
        dense, input_norms = weight.to(torch.float32, copy=True), inputs.norms.flatten()
        layer.adopt(ranks.sum_(pruned), input_norms[: weight.shape[1]])
        self._mlps.layer_pruned(name, dense, pruned, outputs)

    def _shape(self, name: str, widest: int) -> tuple[int, int, int]:
        return layer_solver.gram_shape(self._features[name], widest, name.endswith(OUTPUTS))

    def _bytes(self, widest: int) -> int:
        return sum(4 * math.prod(self._shape(name, widest)) for name in self._features)

    def _widest_that_fits(self) -> int:
        limit = min(self._ranks.gather(_memory_budget(self._device)))
        whole = widest = max(_NARROWEST_BLOCK, 1 << (self._most_inputs - 1).bit_length())
        while widest > 1 and self._bytes(widest) > limit:
            widest = widest // 2 if widest > _NARROWEST_BLOCK else 1
        if widest < whole:
            instead = (
                f"Errors are compensated within blocks of up to {widest} inputs only"
                if widest > 1
                else "Masks follow Wanda's score, and errors are not compensated"
            )
            warn(
                f"The 'prune' recipe has {limit / 2**30:.1f} GiB for calibration, and whole Gram "
                f"matrices would take {self._bytes(whole) / 2**30:.1f} GiB. {instead}, which "
                "loses more accuracy. Fewer `layers` need less."
            )
        return widest


def _real_rows(seen: Tensor, real_tokens: Tensor | None, limit: int) -> Tensor:
    """Up to `limit` tokens in fp32, with zeros for padding and for those that have overflowed."""
    rows = seen.reshape(-1, seen.shape[-1])[:limit].float()
    counts = torch.linalg.vector_norm(rows, dim=1).isfinite()
    # Some models flatten their tokens. An input of any other shape does not hold them in order.
    if real_tokens is not None and seen.shape[:-1] in (real_tokens.shape, (real_tokens.numel(),)):
        counts &= real_tokens.flatten()[:limit].to(rows.device)
    return rows.where(counts.unsqueeze(1), 0)


def _memory_budget(device: torch.device) -> int:
    """A fixed fraction, so that runs repeat, unless training was seen to leave less."""
    if device.type != "cuda":
        return _BYTES_ON_CPU
    free, total = torch.cuda.mem_get_info(device)
    spare = free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    return int(max(min(total * _FRACTION_OF_GPU, spare / 2), 0))
