"""The accuracy benchmarks, at sizes that say nothing about accuracy."""

import logging
import math

import pytest
import torch

from benchmarks.recipes import choices, pretraining, race, runs
from benchmarks.recipes.race import Point
from benchmarks.recipes.text import Corpus

SMALL = pretraining.Scale(32, 1, vocabulary=256, length=16, batch=2, steps=20)


@pytest.fixture(autouse=True)
def _keep_logging_on():
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def corpus(monkeypatch):
    for module in ("runs", "text", "pretraining", "race"):
        monkeypatch.setattr(f"benchmarks.recipes.{module}.DEVICE", "cpu")
    lines = ["the quick brown fox jumps over the lazy dog\n"] * 80
    return Corpus.encode(lines, lines[:8], lambda texts: map(str.encode, texts), SMALL.length)


def test_validation_rows_are_not_trained_on():
    numbers = [[i] for i in range(400)]
    corpus = Corpus.encode(numbers, numbers, lambda lines: lines, 4)
    trained = torch.cat([batch["input_ids"] for batch in corpus.batches(2, seed=0)])
    assert sorted(trained.flatten().tolist()) == list(range(392))
    assert corpus.validation.flatten().tolist() == list(range(392, 400))


@pytest.mark.parametrize(
    "setting", [*pretraining.RECIPES.values(), choices.SHORT_RUN["QK norm, all layers"]]
)
def test_each_setting_learns(corpus, setting):
    assert pretraining.score(corpus, SMALL, setting, 0)["held-out"] < math.log(256) - 0.1


def test_the_race_gives_a_curve_that_ends_at_the_last_step(corpus, tmp_path):
    scale = SMALL._replace(steps=10, batch=8)
    curve = race.train(corpus, scale, race.SETTINGS["speedup"], 0, points=5)
    assert [point.step for point in curve] == [2, 4, 6, 8, 10]
    assert [point.seconds for point in curve] == sorted(point.seconds for point in curve)
    race.draw("", {"dense": [curve, curve]}, tmp_path / "race.png")
    assert (tmp_path / "race.png").stat().st_size > 0


def test_the_time_to_reach_the_dense_loss_is_interpolated():
    def curve(*losses):
        return [Point(i + 1, 10.0 * (i + 1), loss) for i, loss in enumerate(losses)]

    curves = {"dense": [curve(6, 4)], "ahead": [curve(5, 3)], "behind": [curve(6, 5)]}
    times = [row["time to dense's"] for row in race.tabulate("", curves).rows.values()]
    assert times == pytest.approx([1, 0.75, math.nan], nan_ok=True)


def test_a_summary_has_the_mean_and_the_spread():
    table = runs.summarise("", {"a": [{"loss": 1.0}, {"loss": 2.0}, {"loss": 3.0}]})
    assert table.rows == {"a": {"loss": 2.0, "loss ±": 1.0}}
