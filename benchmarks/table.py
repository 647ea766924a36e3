"""A benchmark's result."""

import statistics
from dataclasses import dataclass, field

from lightning_sp24 import tables


@dataclass
class Table:
    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    """A column whose name ends in "x" holds speed-ups, and is what the chart shows."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @property
    def speedups(self) -> list[str]:
        return [column for column in self.columns if column.endswith(" x")]

    def add_geometric_mean(self) -> None:
        self.rows["geometric mean"] = {
            column: statistics.geometric_mean(row[column] for row in self.rows.values())
            for column in self.speedups
        }

    def format(self, digits: int = 2) -> str:
        def cell(row: dict[str, float], column: str) -> str:
            return f"{row[column]:.{digits if row[column] < 10 else 1}f}" if column in row else ""

        columns = self.columns
        lines = [["", *columns], ["---"] * (1 + len(columns))]
        for name, row in self.rows.items():
            lines.append([name, *(cell(row, column) for column in columns)])
        markdown = [[*(f"| {text}" for text in line), "|"] for line in lines]
        return f"{self.title}\n\n{tables.as_text(markdown)}\n"
