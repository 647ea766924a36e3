"""A run's statistics over time, in memory that does not grow with the run."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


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

    def values(self, key: str) -> dict[str, float]:
        """A statistic of each layer that has it."""
        pairs = zip(self.layers, self.by_layer.get(key, ()), strict=False)
        return {name: value for name, value in pairs if not math.isnan(value)}


class History:
    """Up to `capacity` evenly spaced records, and the latest."""

    def __init__(self, capacity: int = 256) -> None:
        self._capacity = capacity
        self._records: list[Record] = []

    @property
    def records(self) -> tuple[Record, ...]:
        return tuple(self._records)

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
        # A power of two, so that each wider spacing selects from what the last one kept.
        spacing = 1 << (number // self._capacity).bit_length()
        self._records = [record for record in records if record.number % spacing == 0]
        self._records.append(Record(number, step, dict(overall), layers, columns))
