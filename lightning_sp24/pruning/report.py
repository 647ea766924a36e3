"""What `prune` did."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from lightning_sp24 import tables
from lightning_sp24.errors import listing, warn


@dataclass(frozen=True, repr=False)
class PruningReport:
    """Which layers were pruned, and what that cost. It prints as a table."""

    pruned: tuple[str, ...]
    skipped: dict[str, str]
    """The other linear layers, each with its reason."""
    refitted: tuple[str, ...]
    """The pruned layers whose MLP was then fitted as a whole."""
    not_refitted: dict[str, str]
    """The other pruned layers of MLPs, each with its reason."""
    loss_before: float | None
    loss_after: float | None
    """The held-out losses, or None if the model gives none for these batches."""
    output_error: float | None
    """Without a loss: the norm of the change in the output, over that of the dense output."""
    calibration_batches: int
    held_out_batches: int
    """How many batches were held out. With none, the scores come from the only batch."""
    seconds: float
    underfed_experts: dict[str, int] = field(default_factory=dict)
    """The experts that saw fewer tokens than they have inputs, each with its number of tokens."""
    recovered_tokens: int = 0
    one_shot: float | None = None
    """With recovery: `loss_after`, or without a loss `output_error`, as it was before that."""

    @property
    def score(self) -> float:
        return self.output_error or self.loss_after or 0.0

    def __repr__(self) -> str:
        statuses = dict.fromkeys(self.pruned, "pruned")
        statuses |= dict.fromkeys(self.refitted, "pruned and refitted")
        for name, reason in self.not_refitted.items():
            statuses[name] = f"pruned; not refitted: {reason}"
        statuses |= {name: f"skipped: {reason}" for name, reason in self.skipped.items()}
        rows = tables.grouped(statuses.items(), cells=tuple)
        return (
            f"lightning_sp24: pruned {len(self.pruned)} of {len(statuses)} linear layers to 2:4 "
            f"on {self.calibration_batches} batches, in {tqdm.format_interval(self.seconds)}\n"
            f"{tables.as_text([('layer', 'count', 'status'), *rows])}\n{describe_scores(self)}"
        )


def describe_scores(report: PruningReport) -> str:
    kind = "held-out" if report.held_out_batches else "calibration batch's"
    form = ".3f" if report.output_error is None else ".1%"
    recovery = ""
    if report.one_shot is not None:
        tokens = f"{report.recovered_tokens:,} tokens"
        recovery = f" recovering on {tokens}, from {report.one_shot:{form}} in one shot"
    if report.output_error is not None:
        change = f"{report.score:{form}}{' after' * bool(recovery)}{recovery}"
        return f"{kind} output: changed by {change} (the batches give no loss)"
    return f"{kind} loss: {report.loss_before:.3f} before, {report.score:.3f} after{recovery}"


def warn_of_underfed(tokens: Mapping[str, int], remedy: str) -> None:
    if tokens:
        counts = (f"{name} ({count} tokens)" for name, count in tokens.items())
        worst = ", and one that saw none is pruned by magnitude" * (0 in tokens.values())
        warn(
            f"{len(tokens)} experts saw fewer tokens than they have inputs, so they lose more "
            f"accuracy{worst}: {listing(counts, 3)}. {remedy}"
        )
