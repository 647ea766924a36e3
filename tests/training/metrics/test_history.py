import io
import pickle
import sys
from itertools import pairwise

import matplotlib.image
import numpy
import pytest

from lightning_sp24.training.metrics.history import History
from lightning_sp24.training.metrics.plot import plot_history


def record(history, step, phase=0, enabled=True):
    by_layer = {
        name: {"kept_energy": 0.75 + index / 8, "flip_rate": 1 / step}
        for index, name in enumerate(("up", "down") if enabled else ())
    }
    overall = {"phase": phase, "enabled": enabled, "kept_energy": 0.8, "flip_rate": 1 / step}
    history.append(step, {f"sp24/{key}": float(value) for key, value in overall.items()}, by_layer)


def steps(history):
    return [entry.step for entry in history.records]


def test_a_long_run_is_thinned_evenly_and_keeps_its_phase_changes():
    history, sizes = History(capacity=32), []
    for step in range(1, 5001):
        record(history, step, phase=(step > 777) + (step > 4321))
        sizes.append(len(history))
    assert max(sizes) <= 32 + 5
    assert {1, 777, 778, 4321, 4322, 5000} <= set(steps(history))
    assert max(late - early for early, late in pairwise(steps(history))) <= 2 * 5000 / 32


def test_repeated_steps_replace_the_earlier_ones():
    history = History()
    for step in (1, 2, 3, 4, 3, 3):
        record(history, step)
    assert steps(history) == [1, 2, 3]


def test_the_plot_shows_the_values_and_the_phases():
    history = History()
    for step in (2, 4, 8):
        record(history, step, phase=step // 8, enabled=step < 8)
    figure = plot_history(history)
    energy, flips, energy_by_layer, *_ = figure.axes

    nan = numpy.nan
    numpy.testing.assert_equal(flips.lines[0].get_xydata(), [[2, 0.5], [4, 0.25], [8, nan]])
    assert [text.get_text() for text in energy.texts] == ["0: 2:4", "1: dense"]
    cells = energy_by_layer.collections[0].get_array().filled(nan)
    numpy.testing.assert_equal(cells, [[0.75, 0.75, nan], [0.875, 0.875, nan]])
    assert [label.get_text() for label in energy_by_layer.get_yticklabels()] == ["up", "down"]
    assert pickle.loads(pickle.dumps(history)).records == history.records


@pytest.mark.parametrize("enabled", [True, False])
def test_one_record_is_enough_for_a_notebook_image(enabled):
    history = History()
    record(history, 1, enabled=enabled)
    assert matplotlib.image.imread(io.BytesIO(plot_history(history)._repr_png_())).std() > 0


def test_sparse_activations_get_their_own_column():
    history, values = History(), {"activation_dropped_energy": 0.1}
    history.append(1, {"sp24/activation_dropped_energy": 0.1}, {"down": values})
    assert plot_history(history).axes[0].get_title() == "Dropped activation energy"


@pytest.mark.parametrize("name", ["cost_$_in_$", "$a$", r"a\$b"])
def test_a_layers_name_is_drawn_as_written(name):
    history = History()
    history.append(1, {"sp24/kept_energy": 0.8}, {name: {"kept_energy": 0.8}})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_history(history).savefig(svg := io.StringIO(), format="svg")
    assert f">{name}</text>" in svg.getvalue()


def test_an_empty_history_is_refused():
    with pytest.raises(RuntimeError, match="nothing to plot"):
        plot_history(History())


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        plot_history(History())
