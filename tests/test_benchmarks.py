"""The accuracy benchmarks, at sizes that say nothing about accuracy."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.equal_loss import efficiency, race, settings, sources, speed
from benchmarks.recipes import choices, mixture, pretraining, runs
from benchmarks.recipes.text import Corpus
from tests import models

SMALL = pretraining.Scale(32, 1, vocabulary=256, length=16, batch=2, steps=20)


@pytest.fixture(autouse=True)
def _keep_logging_on():
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def corpus(monkeypatch):
    for module in ("runs", "text", "pretraining", "mixture"):
        monkeypatch.setattr(f"benchmarks.recipes.{module}.DEVICE", "cpu")
    monkeypatch.setattr(race, "DEVICE", "cpu")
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


@pytest.mark.parametrize("setting", mixture.SETTINGS.values(), ids=mixture.SETTINGS)
def test_each_mixture_learns(corpus, setting):
    assert mixture.score(corpus, SMALL, setting, 0)["held-out"] < math.log(256) - 0.1


def test_the_race_gives_a_curve_that_ends_at_the_last_step(corpus, tmp_path):
    scale = SMALL._replace(steps=10, batch=8)
    curve = race.train(corpus, scale, settings.SETTINGS["speedup"], points=5)
    assert [point.step for point in curve] == [2, 4, 6, 8, 10]
    assert [point.seconds for point in curve] == sorted(point.seconds for point in curve)
    assert race.tabulate({"dense": curve}).rows["dense"]["loss"] == curve[-1].loss
    race.draw("", {'{"exclude": "$x^$"}': curve}, tmp_path / "race.png")
    assert (tmp_path / "race.png").stat().st_size > 0


def test_token_efficiency_is_read_off_the_dense_curve():
    losses = [(1, 1.99), (1, 2.01), *((it, 2 - 0.4 * math.log(it)) for it in (0.85, 0.7))]
    curve = efficiency.DenseCurve.fit(losses)
    assert curve.efficiency(2.0) == pytest.approx(1)
    assert curve.efficiency(losses[-1][1]) == pytest.approx(0.7)
    with pytest.raises(ValueError, match="does not gain"):
        efficiency.DenseCurve.fit([(1, 2.0), (0.7, 1.9)])


def test_the_yardstick_trains_each_run_once(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(efficiency, "worker_pool", ThreadPoolExecutor)
    torch.save(tuple(corpus), path := tmp_path / "corpus.pt")
    chosen = {name: settings.SETTINGS[name] for name in ("dense", "sparse")}

    def measure():
        kept = efficiency.Runs(path, tmp_path / "runs.json", 1)
        rate = efficiency.best_rate(kept, SMALL, [1e-5, 3e-3])
        return rate, efficiency.measure(kept, SMALL, chosen, rate, seeds=1)

    rate, scores = measure()
    assert (rate, scores["dense"][0]["token efficiency"]) == (3e-3, 1)
    assert (scores["sparse"][0]["token efficiency"] < 1) == (scores["sparse"][0]["over dense"] > 0)
    path.unlink()
    assert measure() == (rate, scores)


def test_each_phase_counts_for_its_share_of_the_run():
    schedule = [{"start": 0.25}, {"start": 0.9, "enabled": False}]
    shares = speed.shares({"schedule": schedule}, 100)
    assert [(it.enabled, share) for it, share in shares] == [
        (False, 0.25),
        (True, 0.65),
        (False, 0.1),
    ]


def test_a_phase_is_timed_on_the_layers_of_its_recipe():
    model = models.llama()
    layers = speed.chosen_layers({"recipe": "speedup"}, model)
    assert [name.split(".")[2] for name in layers] == ["1"] * 7


def test_the_corpus_has_no_file_twice_and_must_fill_a_run(tmp_path):
    for index in range(200):
        (tmp_path / f"{index}.py").write_text(f"value_{index % 100} = {index % 100:08}\n" * 2)
    assert len(sources.read_files([tmp_path])) == 100
    corpus = sources.load(sources.prepare([tmp_path], SMALL, tmp_path))
    assert len(corpus.train) > 50 * len(corpus.held_out) > 0
    with pytest.raises(ValueError, match="A run takes 32,000 tokens"):
        sources.prepare([tmp_path], SMALL._replace(steps=1000), tmp_path / "other")


def test_a_summary_has_the_mean_and_the_spread():
    table = runs.summarise("", {"a": [{"loss": 1.0}, {"loss": 2.0}, {"loss": 3.0}]})
    assert table.rows == {"a": {"loss": 2.0, "loss ±": 1.0}}
