"""What the callbacks and the public session share: their options, and what they show the user."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from lightning_sp24.conversion.report import Report
from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.core.config import Fp8
from lightning_sp24.training import adapter_files, learning_rate
from lightning_sp24.training.metrics.history import History
from lightning_sp24.training.metrics.pace import Trace
from lightning_sp24.training.metrics.plot import plot_run
from lightning_sp24.training.metrics.summary import Summary
from lightning_sp24.training.options import Options
from lightning_sp24.training.run import Run
from lightning_sp24.training.schedule import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Driver:
    stats: dict[str, float]
    """The latest logged statistics."""
    layer_stats: dict[str, dict[str, float]]
    """The latest logged statistics of each layer that runs sparse."""
    _run: Run | None = None
    _summary: Summary | None = None

    def __init__(
        self,
        *,
        recipe: str | None = None,
        schedule: Schedule | None = None,
        layers: Layers = "auto",
        exclude: Patterns = None,
        pattern: str | None = None,
        weight_grad: str | None = None,
        fp8: Fp8 = False,
        backend: str = "auto",
        log_every_n_steps: int | None = None,
        distill: bool | nn.Module = False,
    ) -> None:
        """Train with 2:4 sparsity.

        Args:
            recipe: A named set of defaults. "speedup" trains a dense model sooner, and never masks
                a weight; "dense" does so without sparsity. "sparse" trains a 2:4 model from
                scratch; "prune" fine-tunes a pretrained model into 2:4, calibrated on the run's own
                batches; "keep" trains weights that are already 2:4 under the masks that their zeros
                give, as "prune" does too. With no recipe and no schedule, 2:4 weights get "keep",
                what is surely an initialisation gets "sparse", and all else "speedup".
            schedule: A list of `Phase`. Training is dense before the first one starts.
            layers: "auto" (the MLP blocks; with none, as "all"), "mlp", "all" (everything but
                heads and tied weights), glob patterns, a callable `(name, module) -> bool`, or a
                mapping from any of those strings to "weight" or "activation". Under "speedup" and
                "dense", "auto" takes attention too.
            exclude: Glob patterns of layers to leave dense.
            pattern: "transposable" speeds up the forward pass and the input gradient. "rowwise"
                keeps more of each weight, and speeds up the forward pass only; it is the default
                of "prune".
            weight_grad: "exact", or "mvue" to put the weight gradient on sparse tensor cores too,
                from an unbiased estimate of one operand. By default "speedup" does, and
                "sparse" with fp8="all".
            fp8: True makes the sparse GEMMs FP8. "all" runs every eligible layer in FP8 in every
                phase, sparse or dense. 2:4 FP8 needs Hopper; dense FP8 runs on Ada and Blackwell
                too.
            backend: "auto", or one to force.
            log_every_n_steps: Optimizer steps between statistics. Defaults to the trainer's own,
                or to 50 in a loop of yours.
            distill: True also trains toward the predictions of the model as it was before the
                first sparse phase. A module is a teacher of your own, for the whole run.
        """
        super().__init__()
        for_layers = layers, exclude, pattern, weight_grad, fp8, backend
        self._options = Options(recipe, schedule, *for_layers, log_every_n_steps, distill)
        self._report: Report | None = None
        self._history = History()
        self.stats = {}
        self.layer_stats = {}

    def report(self) -> Report:
        """The table of layers: converted or skipped and why, the backend that ran, calls seen."""
        if self._report is None:
            raise RuntimeError("There is no report until training has started.")
        return self._report

    def plot(self) -> "Figure":
        """Loss and step time by phase, and the masks' statistics by layer. Needs matplotlib."""
        return plot_run(self._traces, self._history.records)

    def summary(self) -> Summary:
        """What the run has got: each phase's step time, the time saved, and whether it is 2:4."""
        if run := self._running:
            return run.summary()
        if self._summary is None:
            raise RuntimeError("There is no summary until training has started.")
        return self._summary

    def _start(self, run: Run) -> None:
        self._run, self._report = run, run.report
        self.stats, self.layer_stats = {}, {}
        if not run.is_resumed:
            self._history = History()
        layers = run.weights.values()
        pruned = [weight for weight in layers if weight.prunes_weight and not weight.is_fixed]
        adapter_files.include_bases(run.model, pruned)
        if run.setup.recipe.calibrates:
            learning_rate.warn_if_too_low(pruned, run.optimizers)
        if run.ranks.index == 0:
            print(run.report, *_choice(run), *_remarks(run), sep="\n", flush=True)

    def _finish(self, run: Run, remember: bool) -> None:
        run.finish(prune=True, remember=remember)
        self._summary = run.summary()
        if run.ranks.index == 0:
            print(self._summary, flush=True)

    @property
    def _running(self) -> Run | None:
        run = self._run
        return run if run is not None and run.is_running else None

    @property
    def _traces(self) -> tuple[Trace, ...]:
        return self.summary()._traces if self._running or self._summary else ()

    def _measure(self, step: int) -> dict[str, float]:
        if run := self._running:
            self.stats, self.layer_stats = run.measure()
            self._history.append(step, self.stats, self.layer_stats)
        return self.stats


def _choice(run: Run) -> Iterator[str]:
    name = run.setup.recipe.name
    is_moving = (weight.prunes_weight and not weight.is_fixed for weight in run.weights.values())
    if not (run.setup.options.is_default and any(is_moving)):
        return
    if run.is_resumed:
        yield f"The recipe is {name!r}, as in the checkpoint. Pass `recipe` to choose another."
    elif name == "sparse":
        yield "The recipe is 'sparse', because the weights are new. Pass `recipe` for another."
    else:
        yield (
            "The recipe is 'speedup', because the weights may be trained, so none of them is "
            "cut. For a 2:4 model, pass recipe='prune', or 'sparse' if the weights are new."
        )


def _plan(run: Run) -> Iterator[str]:
    """The phases that lie ahead. Calibration may hold back the first sparse one."""
    names, step, phase = run.metrics.phase_names, run.step + 1, -1
    for start in run.timeline.starts:
        if start >= run.timeline.first_sparse_step:
            start = max(start, run.dense_until or 0)
        if run.total_steps is not None and start >= run.total_steps:
            break
        if start > step:
            yield f"{names[phase]} until step {start}"
        step, phase = max(step, start), phase + 1
    yield f"{names[phase]} to the end"


def _remarks(run: Run) -> Iterator[str]:
    layers = run.weights.values()
    if fixed := [layer for layer in layers if layer.is_fixed]:
        rowwise = sum(not layer.config.rule.transposable for layer in fixed)
        yield (
            f"{len(fixed)} layers are already 2:4 ({rowwise} of them along rows only), and get the "
            "'keep' recipe: their masks are read from their zeros and never change."
        )
    yield f"The plan: {', then '.join(_plan(run))}."
    if any(layer.is_constant and layer.schedule[0].masks_weight for layer in layers):
        yield (
            "PEFT's own merge gives weights that are not 2:4. lightning_sp24.merge_lora() keeps "
            "them 2:4."
        )
