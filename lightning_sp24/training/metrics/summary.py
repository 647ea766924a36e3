"""What a run got: the model, each phase's step time and loss, and the time that 2:4 saved."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_sp24 import tables
from lightning_sp24.training.metrics.pace import Pace, Stretch, Trace


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for a table. Times and losses are this process's, since it started."""

    step_seconds: Mapping[int, float]
    """The median step of each phase, by its index in the schedule; -1 is before the first."""
    speedup: float | None
    """The speed of the sparse steps over this run's own dense ones, if it had both."""
    is_sparse: bool
    """Whether the weights that the run converted and trained are now 2:4."""
    _text: str = ""
    """The printed form. A summary from an older release has none, and shows its fields."""
    _traces: tuple[Trace, ...] = ()

    def __repr__(self) -> str:
        return f"lightning_sp24: {self._text or vars(self)}"


def summarise(pace: Pace, is_sparse: bool, is_dense_by_plan: bool, uses_sparsity: bool) -> Summary:
    """Waits for the GPU, and puts the run's results into words."""
    pace.collect(wait=True)
    timed = [stretch for stretch in pace.stretches if stretch.timed_steps]
    dense = pace.median("dense") if pace.warm_steps("dense") and pace.warm_steps("sparse") else None
    state = "2:4" if is_sparse else "dense, as planned" if is_dense_by_plan else "not 2:4"
    header = "phase", "steps", "median step", "speed", "loss at start", "at end"
    table = tables.as_text([header, *(_row(stretch, dense) for stretch in timed)])
    return Summary(
        # Calibration comes last in its phase, which is given the time of its plain steps.
        dict(sorted({stretch.phase: stretch.median() for stretch in reversed(timed)}.items())),
        dense and dense / pace.median("sparse"),
        is_sparse,
        f"the selected weights are {state}.\n{table}" + f"\n{_saving(pace, dense)}" * uses_sparsity,
        tuple(stretch.trace() for stretch in timed),
    )


def _row(stretch: Stretch, dense: float | None) -> tuple[str, ...]:
    steps, median = f"{stretch.start} to {stretch.stop}", stretch.median()
    losses = [f"{loss:.4g}" for loss in stretch.losses_at_ends()] or ["-", "-"]
    speed = f"{dense / median:.2f}x" if dense else "-"
    return stretch.name, steps, f"{1000 * median:.1f} ms", speed, *losses


def _saving(pace: Pace, dense: float | None) -> str:
    if not pace.warm_steps("sparse"):
        return "Time saved: unknown, as too few steps have run with 2:4."
    if dense is None and pace.warm_steps("other"):
        return "Time saved: unknown, as the dense steps also calibrated, or had no teacher to run."
    if dense is None:
        return "Time saved: unknown, as this process ran too few dense steps to compare with."
    sparse = [stretch for stretch in pace.stretches if stretch.kind == "sparse"]
    steps = sum(stretch.timed_steps for stretch in sparse)
    taken, if_dense = sum(stretch.seconds for stretch in sparse), steps * dense
    return (
        f"Time {'saved' if taken <= if_dense else 'lost'}: {_duration(abs(if_dense - taken))}. The "
        f"{steps} steps with 2:4 took {_duration(taken)}, start-up included.\nAt the median of "
        f"{pace.warm_steps('dense')} of this run's dense steps, they would take "
        f"{_duration(if_dense)}."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"
