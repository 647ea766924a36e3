"""A run's statistics over time, in memory that does not grow with the run."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_sp24.errors import is_positive_int


@dataclass(frozen=True)
class Record:
    """One measurement."""

    number: int
    """How many measurements came before it, discarded ones included."""
    step: int
    overall: Mapping[str, float]
    layers: tuple[str, ...]
    by_layer: Mapping[str, Sequence[float]]
    """For each statistic, a value for each of `layers`. NaN where a layer does not have it."""

    @property
    def phase(self) -> float | None:
        return self.overall.get("sp24/phase")


class History:
    """Up to `capacity` evenly spaced records, the latest, and the two around each phase change."""

    def __init__(self, capacity: int = 256) -> None:
        if not is_positive_int(capacity):
            raise ValueError(f"`capacity` must be a positive int, not {capacity!r}.")
        self._capacity = capacity
        self._records: list[Record] = []

    @property
    def records(self) -> tuple[Record, ...]:
        return tuple(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def append(
        self, step: int, overall: Mapping[str, float], by_layer: Mapping[str, Mapping[str, float]]
    ) -> None:
        """Add a measurement. It replaces those from `step` on, which a resumed run repeats."""
        records = self._records
        while records and records[-1].step >= step:
            records.pop()

        layers = tuple(by_layer)
        if records and records[-1].layers == layers:
            layers = records[-1].layers  # a large model's names would outweigh its values
        columns = {
            key: array("f", (values.get(key, math.nan) for values in by_layer.values()))
            for key in {key for values in by_layer.values() for key in values}
        }
        number = records[-1].number + 1 if records else 0
        records.append(Record(number, step, dict(overall), layers, columns))
        self._thin()

    def _thin(self) -> None:
        records = self._records
        # A power of two, so that each wider spacing selects from what the last one kept.
        spacing = 1 << (records[-1].number // self._capacity).bit_length()
        kept = {len(records) - 1}
        kept.update(i for i, record in enumerate(records) if record.number % spacing == 0)
        for i in range(1, len(records)):
            if records[i - 1].phase != records[i].phase:
                kept.update((i - 1, i))
        self._records = [records[i] for i in sorted(kept)]
