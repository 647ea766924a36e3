"""A run is a schedule and a list of features. Each owns its state, and hears the run's events."""

from typing import Any, NamedTuple

from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.schedule import Position


class Batch(NamedTuple):
    """A micro-batch that is about to run."""

    step: int
    position: Position
    begins_step: bool
    ends_step: bool
    """Whether the optimizer's step is expected to follow it."""
    is_measured: bool
    """Whether statistics are expected to follow the optimizer's step."""
    ends_calibration: bool


class Feature:
    """One concern of a run. Every rank hears the same events, so they may be collectives. But
    `finish` may not, as a failure may have stopped one rank only.
    """

    def begin_batch(self, batch: Batch) -> None:
        pass

    def end_batch(self, ends_step: bool) -> None:
        """The micro-batch is over, so what calls the model from now on is not training it."""

    def save(self) -> dict[str, Any]:
        """The feature's fields of a `SavedRun`. Only one rank may ask, and nothing changes."""
        return {}

    def load(self, saved: SavedRun) -> None:
        pass

    def finish(self, remember: bool) -> None:
        """The run is over. With `remember`, `save` has to keep working."""
