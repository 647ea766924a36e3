"""Drawing a run. matplotlib is imported on first use, and pyplot never."""

import functools
import io
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from lightning_sp24.training.metrics.history import Record
from lightning_sp24.training.metrics.pace import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_TITLES = {
    "kept_energy": "Kept energy (%)",
    "flip_rate": "Flip rate (%)",
    "activation_dropped_energy": "Dropped activation energy (%)",
}
_MOST_LAYER_LABELS = 16


def plot_run(traces: Sequence[Trace], records: Sequence[Record]) -> "Figure":
    """Loss and step time over the run, and below them each statistic while it was measured."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ImportError(
            "Plotting needs matplotlib, which is lightning_sp24's `plot` extra: run "
            "`pip install matplotlib`."
        ) from error
    keys = [key for key in _TITLES if any(record.values(key) for record in records)]
    heights = [3.5] * bool(traces) + [6.0] * bool(keys)
    if not heights:
        raise RuntimeError("There is nothing to plot until a step has been taken.")

    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if traces:
        _draw_phases(parts[0], traces)
    if keys:
        grid = parts[-1].subplots(2, len(keys), sharex="col", squeeze=False, height_ratios=(2, 3))
        for key, overall, by_layer in zip(keys, *grid, strict=True):
            _draw_statistic(overall, by_layer, records, key)
    # Until pyplot has been imported, a notebook would show a figure as one line of text.
    vars(figure)["_repr_png_"] = functools.partial(_as_png, figure)
    return figure


def _draw_phases(figure: "SubFigure", traces: Sequence[Trace]) -> None:
    losses = [trace.losses for trace in traces]
    panels = {"Training loss": losses} if any(losses) else {}
    panels["Step time (ms)"] = [trace.milliseconds for trace in traces]
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, curves) in zip(row, panels.items(), strict=True):
        for trace, points in zip(traces, curves, strict=True):
            (line,) = axes.plot(list(points), list(points.values()), ".-", ms=3, label=trace.name)
            axes.axvspan(trace.start, trace.stop, color=line.get_color(), alpha=0.1, linewidth=0)
        axes.set(title=title, xlabel="optimizer step", xlim=(traces[0].start, traces[-1].stop))
        axes.locator_params(axis="x", integer=True)
    row[-1].set_ylim(bottom=0)
    figure.legend(handles=list(row[-1].lines), loc="outside upper center", ncols=3, frameon=False)


def _draw_statistic(overall: "Axes", by_layer: "Axes", records: Sequence[Record], key: str) -> None:
    measured = [index for index, record in enumerate(records) if record.values(key)]
    records = records[measured[0] : measured[-1] + 1]
    steps, columns = [record.step for record in records], [record.values(key) for record in records]
    whole = [entry.overall[f"sp24/{key}"] if entry.values(key) else math.nan for entry in records]
    overall.plot(steps, [100 * value for value in whole], ".-", ms=3)
    overall.set_title(_TITLES[key])

    layers = list(dict.fromkeys(name for column in columns for name in column))
    values = [[100 * column.get(name, math.nan) for column in columns] for name in layers]
    edges = [sum(pair) / 2 for pair in pairwise((steps[0] - 1, *steps, steps[-1] + 1))]
    mesh = by_layer.pcolormesh(edges, range(len(layers) + 1), values, rasterized=True)
    by_layer.figure.colorbar(mesh, location="bottom")
    by_layer.set(xlabel="optimizer step", yticks=[], ylim=(len(layers), 0))
    by_layer.locator_params(axis="x", integer=True)
    if key != "flip_rate":  # its rows are those of the kept energy beside it
        spacing = math.ceil(len(layers) / _MOST_LAYER_LABELS)
        middles = [row + 0.5 for row in range(0, len(layers), spacing)]
        as_written = {"parse_math": False, "usetex": False}  # TeX would interpret $ and _
        by_layer.set_yticks(middles, layers[::spacing], size="x-small", **as_written)


def _as_png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
