"""What a run got."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lightning_sp24.training.metrics.switches import Switch


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for a few lines. Times and losses are this process's, since it started."""

    step_seconds: Mapping[int, float]
    """The median step of each phase, by its index in the schedule; -1 is before the first."""
    speedup: float | None
    """Of the sparse steps over this run's own dense ones, if it had both."""
    is_sparse: bool
    """Whether the weights that the run converted and trained are now 2:4."""
    _sparse_phases: frozenset[int]
    _switches: tuple[Switch, ...]

    def __repr__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"lightning_sp24: the model is {'' if self.is_sparse else 'not '}2:4."
        for phase, seconds in self.step_seconds.items():
            name = "Before phase 0" if phase < 0 else f"Phase {phase}"
            kind = "sparse" if phase in self._sparse_phases else "dense"
            yield f"{name} ({kind}): {1000 * seconds:.1f} ms a step"
        if self.speedup is not None:
            yield f"Sparse steps ran at {self.speedup:.2f}x the speed of this run's dense ones."
        for step, before, after in self._switches:
            yield f"Loss at the switch at step {step}: {before:.4g} before, {after:.4g} after"
