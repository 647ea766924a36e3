import io
import pickle
import sys
from itertools import pairwise

import matplotlib.image
import numpy
import pytest
import torch

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session
from lightning_sp24.training.metrics.history import History
from lightning_sp24.training.metrics.pace import Curve
from lightning_sp24.training.metrics.plot import plot_run
from tests.callbacks import runs
from tests.training.loops import network, sgd, train


def record(history, step, is_masked=True):
    by_layer = {
        name: {"kept_energy": 0.75 + index / 8, "flip_rate": 1 / step}
        for index, name in enumerate(("up", "down") if is_masked else ())
    }
    history.append(step, {"sp24/kept_energy": 0.8, "sp24/flip_rate": 1 / step}, by_layer)


def steps(history):
    return [entry.step for entry in history.records]


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


def heat_maps(figure):
    """Each one's cells, with NaN where it is blank."""
    drawn = (axes for axes in figure.axes if axes.collections and axes.get_xlabel())
    return [axes.collections[0].get_array().filled(numpy.nan) for axes in drawn]


def session_after(steps, **options):
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, total_steps=steps, **options) as session:
        train(model, [optimizer], range(steps))
    return session


def test_a_long_run_is_thinned_evenly():
    history, sizes = History(capacity=32), []
    for step in range(1, 5001):
        record(history, step)
        sizes.append(len(history.records))
    assert max(sizes) <= 32 + 1
    assert {1, 5000} <= set(steps(history))
    assert max(late - early for early, late in pairwise(steps(history))) <= 2 * 5000 / 32


def test_a_long_curve_has_few_points_and_each_is_the_mean_since_the_last():
    curve, values = Curve(), torch.randn(1000, generator=torch.Generator().manual_seed(0))
    for step, value in enumerate(values, 1):
        curve.add(step, value)
    points = curve.points()
    assert 64 <= len(points) <= 128
    expected = {stop: values[start:stop].mean().item() for start, stop in pairwise([0, *points])}
    assert points == pytest.approx(expected, abs=1e-6)
    assert max(points) == 1000


def test_repeated_steps_replace_the_earlier_ones():
    history = History()
    for step in (1, 2, 3, 4, 3, 3):
        record(history, step)
    assert steps(history) == [1, 2, 3]


def test_statistics_are_drawn_only_where_there_are_masks():
    history, nan = History(), numpy.nan
    for step, is_masked in {1: False, 2: True, 3: False, 4: True, 8: False}.items():
        record(history, step, is_masked)
    figure = plot_run((), history.records)
    flips = panels(figure)["Flip rate (%)"].lines[0]
    numpy.testing.assert_equal(flips.get_xydata(), [[2, 50], [3, nan], [4, 25]])
    numpy.testing.assert_equal(heat_maps(figure)[0], [[75, nan, 75], [87.5, nan, 87.5]])
    assert [label.get_text() for label in figure.axes[2].get_yticklabels()] == ["up", "down"]
    assert pickle.loads(pickle.dumps(history)).records == history.records


@pytest.mark.parametrize("trainer", runs.RUNS)
def test_it_has_each_steps_loss_and_exact_phases_whatever_is_logged(trainer, tmp_path):
    model, losses = runs.small_llama(), []
    hook = model.register_forward_hook(lambda _, args, output: losses.append(output.loss.item()))
    schedule = [Phase(2), Phase(5, gemms="wgrad")]
    options = {"save_every": 7, "schedule": schedule, "log_every_n_steps": 4}
    callback = runs.RUNS[trainer](model, tmp_path, 7, **options).fit().callback
    hook.remove()
    figure = pickle.loads(pickle.dumps(callback)).plot()

    lines = panels(figure)["Training loss"].lines
    assert {line.get_label(): list(line.get_xdata()) for line in lines} == {
        "dense warm-up": [1, 2],
        "2:4 weights": [3, 4, 5],
        "dense forward with 2:4 backward": [6, 7],
    }
    assert [loss for line in lines for loss in line.get_ydata()] == pytest.approx(losses)
    times = [numpy.median(line.get_ydata()) for line in panels(figure)["Step time (ms)"].lines]
    assert times == pytest.approx([1e3 * own for own in callback.summary().step_seconds.values()])
    assert [numpy.isfinite(cells).all() for cells in heat_maps(figure)] == [True, True]


def test_a_session_that_is_shown_no_loss_and_has_no_masks_draws_its_step_time_alone():
    figure = session_after(1, schedule=[Phase(0, gemms="wgrad")]).plot()
    assert list(panels(figure)) == ["Step time (ms)"]
    assert matplotlib.image.imread(io.BytesIO(figure._repr_png_())).std() > 0


def test_weights_and_activations_each_fill_their_own_heat_maps():
    layers = {"0": "weight", "2": "activation"}
    figure = session_after(3, schedule=[Phase(1)], layers=layers, log_every_n_steps=1).plot()
    assert "Dropped activation energy (%)" in panels(figure)
    assert [numpy.isfinite(cells).tolist() for cells in heat_maps(figure)] == 3 * [[[True, True]]]


@pytest.mark.parametrize("name", ["cost_$_in_$", "$a$", r"a\$b", "_hidden"])
def test_a_layers_name_is_drawn_as_written(name):
    history = History()
    history.append(1, {"sp24/kept_energy": 0.8}, {name: {"kept_energy": 0.8}})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_run((), history.records).savefig(svg := io.StringIO(), format="svg")
    assert f">{name}</text>" in svg.getvalue()


def test_there_is_no_plot_before_training():
    with pytest.raises(RuntimeError, match="nothing to plot"):
        Sparse24Callback().plot()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        Sparse24Callback().plot()
