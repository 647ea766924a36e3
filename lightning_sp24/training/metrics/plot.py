"""Drawing a run's history. matplotlib is imported on first use, and pyplot never."""

import functools
import io
import math
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from lightning_sp24.training.metrics.history import History, Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLES = {
    "kept_energy": "Kept energy",
    "flip_rate": "Flip rate",
    "activation_dropped_energy": "Dropped activation energy",
}
_MOST_LAYER_LABELS = 16


def plot_history(history: History) -> "Figure":
    """A column for each statistic: the whole model above, with the phases, and each layer below."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ImportError(
            "Plotting needs matplotlib, which is lightning_sp24's `plot` extra: run "
            "`pip install matplotlib`."
        ) from error
    records = history.records
    if not records:
        raise RuntimeError("There is nothing to plot until statistics have been logged.")

    keys = [key for key in _TITLES if any(key in record.by_layer for record in records)]
    keys = keys or ["kept_energy", "flip_rate"]  # the run has been dense so far
    layers = list(dict.fromkeys(name for record in records for name in record.layers))
    figure = Figure(figsize=(2 + 5 * len(keys), 7), layout="constrained")
    grid = figure.subplots(2, len(keys), sharex=True, squeeze=False, height_ratios=(2, 3))
    for key, overall, by_layer in zip(keys, *grid, strict=True):
        _draw_overall(overall, records, key)
        _draw_phases(overall, records)
        _draw_layers(by_layer, records, key, layers)
    _label_layers(grid[1, 0], layers)
    # Until pyplot has been imported, a notebook would show a figure as one line of text.
    vars(figure)["_repr_png_"] = functools.partial(_as_png, figure)
    return figure


def _draw_overall(axes: "Axes", records: Sequence[Record], key: str) -> None:
    # A dense phase is left as a gap: its 100% would flatten the rest of the curve.
    values = [
        record.overall.get(f"sp24/{key}", math.nan) if _is_sparse(record) else math.nan
        for record in records
    ]
    axes.plot([record.step for record in records], values, marker=".", markersize=3)
    axes.set_title(_TITLES[key], pad=18)
    axes.yaxis.set_major_formatter(_percent)
    axes.grid(axis="y", alpha=0.3)


def _draw_phases(axes: "Axes", records: Sequence[Record]) -> None:
    edges = _edges(records)
    first = 0
    for phase, group in groupby(records, lambda record: record.phase):
        last = first + len(list(group))
        start, stop, sparse = edges[first], edges[last], _is_sparse(records[first])
        axes.axvspan(start, stop, color="tab:blue" if sparse else "gray", alpha=0.1, linewidth=0)
        if first:
            axes.axvline(start, color="gray", linestyle=":", linewidth=1)
        number = "" if phase is None or phase < 0 else f"{phase:.0f}: "
        label = number + ("2:4" if sparse else "dense")
        above = axes.get_xaxis_transform()
        axes.text((start + stop) / 2, 1.02, label, transform=above, ha="center", size="small")
        first = last


def _draw_layers(axes: "Axes", records: Sequence[Record], key: str, layers: list[str]) -> None:
    axes.set_xlabel("optimizer step")
    axes.locator_params(axis="x", integer=True)
    axes.set_yticks([])
    if not layers:
        return
    columns = [dict(zip(r.layers, r.by_layer.get(key, ()), strict=False)) for r in records]
    values = [[column.get(name, math.nan) for column in columns] for name in layers]
    mesh = axes.pcolormesh(_edges(records), range(len(layers) + 1), values, rasterized=True)
    axes.invert_yaxis()
    axes.figure.colorbar(mesh, location="bottom").ax.xaxis.set_major_formatter(_percent)


def _label_layers(axes: "Axes", layers: list[str]) -> None:
    spacing = math.ceil(len(layers) / _MOST_LAYER_LABELS) or 1
    rows = range(0, len(layers), spacing)
    as_written = {"parse_math": False, "usetex": False}  # a name may hold what TeX would interpret
    axes.set_yticks([row + 0.5 for row in rows], layers[::spacing], size="x-small", **as_written)


def _edges(records: Sequence[Record]) -> list[int]:
    """A record stands for the steps since the one before it."""
    steps = [record.step for record in records]
    interval = steps[1] - steps[0] if len(steps) > 1 else 1
    return [max(steps[0] - interval, min(steps[0] - 1, 0)), *steps]


def _is_sparse(record: Record) -> bool:
    return bool(record.overall.get("sp24/enabled", True))


def _percent(value: float, position: object) -> str:
    return f"{round(100 * value, 6):g}%"


def _as_png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
