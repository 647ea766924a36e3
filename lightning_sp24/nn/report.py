"""The table of a model's linear layers: which are sparse, which are not, and why."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_sp24.nn.state import Target
from lightning_sp24.usage import Usage

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class LayerReport:
    """One linear layer. `backend` and `calls` stay current as the model runs."""

    name: str
    in_features: int
    out_features: int
    target: Target | None
    """What is sparse: "weight", "activation", or None for a skipped layer."""
    reason: str
    """Why the layer was skipped."""
    _usage: Usage | None

    @property
    def converted(self) -> bool:
        return self.target is not None

    @property
    def backend(self) -> str | None:
        """The back end that ran the latest sparse call."""
        return None if self._usage is None else self._usage.backend

    @property
    def calls(self) -> int:
        """Forward calls made with sparsity on."""
        return 0 if self._usage is None else self._usage.calls


@dataclass(frozen=True, repr=False)
class Report:
    """What a conversion did. Print it for a table, or iterate over its layers."""

    layers: tuple[LayerReport, ...]
    model_parameters: int

    @property
    def converted(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.converted)

    @property
    def skipped(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if not layer.converted)

    @property
    def coverage(self) -> float:
        """The converted layers' weights as a share of all the model's parameters."""
        covered = sum(layer.in_features * layer.out_features for layer in self.converted)
        return covered / max(self.model_parameters, 1)

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "count", "in -> out", "status", "back end", "calls"), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        summary = (
            f"lightning_sp24: {len(self.converted)} of {len(self.layers)} linear layers are 2:4, "
            f"holding {self.coverage:.1%} of the parameters"
        )
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join((summary, *lines))

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """Layers that differ only in their index share a row."""
        groups: dict[tuple[str, ...], list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            status = f"2:4 {layer.target}" if layer.converted else f"skipped: {layer.reason}"
            shape = f"{layer.in_features} -> {layer.out_features}"
            groups[_INDEX.sub("*", layer.name), shape, status, layer.backend or "-"].append(layer)
        for (pattern, shape, status, backend), group in groups.items():
            name = pattern if len(group) > 1 else group[0].name or "(model)"
            calls = str(sum(layer.calls for layer in group)) if group[0].converted else "-"
            yield name, str(len(group)), shape, status, backend, calls
