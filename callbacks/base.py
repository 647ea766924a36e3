"""What the two callbacks share: their options, and what they show the user."""

from torch import nn

from lightning_sp24.nn.report import Report
from lightning_sp24.nn.selection import Layers, Patterns
from lightning_sp24.training.controller import Controller
from lightning_sp24.training.options import Options
from lightning_sp24.training.schedule import Schedule


class BaseCallback:
    stats: dict[str, float]
    """The latest logged statistics."""
    layer_stats: dict[str, dict[str, float]]
    """The same, for each layer that runs sparse."""

    def __init__(
        self,
        *,
        recipe: str | None = None,
        schedule: Schedule | None = None,
        layers: Layers = "auto",
        exclude: Patterns = None,
        pattern: str | None = None,
        backend: str = "auto",
        log_every_n_steps: int | None = None,
    ) -> None:
        """Train with 2:4 sparsity.

        Args:
            recipe: A named set of defaults. "sparse", the default, ends with a 2:4 model;
                "speedup" trains sparse, then dense for the last fifth of the run.
            schedule: A list of `Phase`. Training is dense before the first one starts.
            layers: "auto" (the MLP blocks; with none, as "all"), "mlp", "all" (everything but
                heads and tied weights), glob patterns, a callable `(name, module) -> bool`, or a
                mapping from any of those strings to "weight" or "activation".
            exclude: Glob patterns of layers to leave dense.
            pattern: "transposable" speeds up the forward pass and the input gradient. "rowwise"
                keeps more of each weight, and speeds up the forward pass only.
            backend: "auto", or one to force.
            log_every_n_steps: Optimizer steps between statistics. Defaults to the trainer's own.
        """
        super().__init__()
        self._options = Options(
            recipe, schedule, layers, exclude, pattern, backend, log_every_n_steps
        )
        self._controller: Controller | None = None
        self._report: Report | None = None
        self.stats = {}
        self.layer_stats = {}

    def report(self) -> Report:
        """The table of layers: converted or skipped and why, the back end that ran, calls seen."""
        if self._report is None:
            raise RuntimeError("There is no report until training has started.")
        return self._report

    def _start(self, model: nn.Module, total_steps: int | None, is_main_process: bool) -> None:
        self._finish(prune=False)  # a run that failed may have left its layers converted
        self._controller = Controller(self._options, model, total_steps)
        self._report = self._controller.report
        self.stats, self.layer_stats = {}, {}
        if is_main_process:
            print(self._report, flush=True)

    def _measure(self) -> dict[str, float]:
        if self._controller is not None:
            self.stats, self.layer_stats = self._controller.measure()
        return self.stats

    def _weights_changed(self) -> None:
        if self._controller is not None:
            self._controller.weights_changed()

    def _finish(self, prune: bool) -> None:
        controller, self._controller = self._controller, None
        if controller is not None:
            controller.finish(prune)
