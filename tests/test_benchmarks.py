"""The benchmarks, at sizes that say nothing about accuracy or speed."""

import itertools
import json
import logging
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import steps
from benchmarks.equal_loss import __main__ as command
from benchmarks.equal_loss import efficiency, phases, race, settings, sources, speed
from benchmarks.equal_loss.record import Record
from benchmarks.finetuning import __main__ as finetuning
from benchmarks.finetuning import jobs, turns
from benchmarks.models import MODELS, Workload
from benchmarks.recipes import choices, mixture, pretraining, runs
from benchmarks.recipes.text import Corpus
from lightning_sp24.training.run import Run
from tests import models, oracle
from tests.conftest import SIZE_RULE

SMALL = pretraining.Scale(32, 1, vocabulary=256, length=16, batch=2, steps=20)
TIMED = Workload(
    lambda _: models.llama(),
    None,
    lambda: dict.fromkeys(("input_ids", "labels"), torch.arange(16).view(2, 8)),
)


@pytest.fixture(autouse=True)
def _keep_logging_on():
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def corpus(monkeypatch):
    for module in ("runs", "text", "pretraining", "mixture"):
        monkeypatch.setattr(f"benchmarks.recipes.{module}.DEVICE", "cpu")
    for module in (race, speed):
        monkeypatch.setattr(module, "DEVICE", "cpu")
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


@pytest.mark.parametrize("architecture", settings.ARCHITECTURES)
def test_the_yardstick_is_fused_and_matches_its_timed_model(corpus, architecture):
    chosen = command.on_architecture(settings.SETTINGS, architecture, 1e-3)["sparse"]
    model = pretraining.build(SMALL, chosen, 0)
    block = model.model.layers[0]
    assert block.self_attn.q_norm.weight.shape == block.self_attn.k_norm.weight.shape == (16,)
    assert sum(weight.numel() for weight in block.mlp.parameters()) == 12 * SMALL.width**2
    callback = runs.fit(model, corpus.batches(2, 0, 2), chosen)
    assert {layer.fusion for layer in callback.report().converted} == {"fused"}

    timed = MODELS[settings.TIMED_MODELS[architecture]].build("meta")
    assert type(timed.model.layers[0].mlp.act_fn) is type(block.mlp.act_fn)
    assert timed.num_parameters() == MODELS["Llama-8B-wide"].build("meta").num_parameters()


def test_the_yardstick_is_large_enough_for_the_sparse_kernels():
    scale = settings.YARDSTICK
    assert scale.batch * scale.length * scale.width >= SIZE_RULE


def test_token_efficiency_is_read_off_the_dense_curve():
    curve = efficiency.DenseCurve.through([1.99, 2.01], 2 - 0.4 * math.log(efficiency.SHORTER))
    assert curve.efficiency(2.0) == pytest.approx(1)
    assert curve.efficiency(2 - 0.4 * math.log(0.7)) == pytest.approx(0.7)
    with pytest.raises(ValueError, match="does not gain"):
        efficiency.DenseCurve.through([2.0], 1.9)


def test_a_speed_at_equal_loss_allows_for_what_its_baseline_loses():
    efficiencies = {"dense": [1.0], "dense FP8": [0.9], "ours": [0.7, 0.9]}
    losses = {
        name: [{"token efficiency": value} for value in values]
        for name, values in efficiencies.items()
    }
    row = command.tabulate("", losses, {"ours": {"over dense": 2, "over dense FP8": 1.8}}).rows
    assert (row["ours"]["over dense"], row["ours"]["over dense FP8"]) == pytest.approx((1.6, 1.6))


def test_each_phase_counts_for_its_share_of_the_long_run():
    schedule = [{"start": 50}, {"start": 0.95, "enabled": False}]
    plan = phases.ShortRun.standing_for(settings.with_callback({"schedule": schedule}), 200)
    assert plan == (80, [(range(50), 0.25), (range(50, 76), 0.7), (range(76, 80), 0.05)])


def test_contenders_take_turns_and_weight_their_phases(corpus, monkeypatch):
    """On a clock by which a step takes a second, or half of one under masks."""
    take_step, order, clock = steps.take_step, [], [0.0]

    def timed_step(model, *others):
        take_step(model, *others)
        order.append(id(model))
        clock[0] += 0.5 if oracle.rows_are_24(model.model.layers[0].mlp.up_proj.weight) else 1

    monkeypatch.setattr(steps, "take_step", timed_step)
    monkeypatch.setattr(speed, "now", lambda _: clock[0])
    chosen = {"dense": settings.DENSE, "ours": settings.with_callback({"schedule": [{"start": 8}]})}
    times = dict(speed.measure(TIMED, chosen, total_steps=80))
    assert times["ours"]["step ms"] == pytest.approx(0.1 * 1000 + 0.9 * 500)
    assert times["ours"]["over dense"] == pytest.approx(1000 / 550)
    assert max(len(list(turn)) for _, turn in itertools.groupby(order)) <= 3 * speed.STEPS_A_TURN


@pytest.fixture
def run_command(corpus, tmp_path, monkeypatch, capsys):
    """The command at a tiny scale, as a function that returns what it printed."""
    for index in range(100):
        (tmp_path / f"{index}.py").write_text(f"value_{index} = {index:08}\n" * 4)
    monkeypatch.setattr(efficiency, "worker_pool", ThreadPoolExecutor)
    monkeypatch.setattr(command, "device_name", lambda: "CPU")
    monkeypatch.setattr(command, "YARDSTICK", SMALL._replace(steps=100))
    monkeypatch.setattr(race, "SCALE", SMALL)
    monkeypatch.setattr(phases, "SHORTEST_RUN", 10)
    monkeypatch.setitem(MODELS, "Arcee-8B-wide", TIMED)
    common = f"--architectures=relu2 --steps=20 --workers=1 --sources={tmp_path} --out={tmp_path}"

    def run(*arguments):
        command.main([*arguments, *common.split()])
        return capsys.readouterr().out

    return run


def test_the_command_trains_each_run_once_for_each_label(run_command):
    arguments = "sparse", "--seeds=1", "--rates", "1e-5", "3e-3"
    first = run_command(*arguments, "--only=loss")
    assert (first.count("steps, seed"), "rate 0.003" in first) == (4, True)
    timed = run_command(*arguments)
    assert (timed.count("steps, seed"), timed.count("| over dense")) == (0, 2)
    assert timed.endswith(run_command(*arguments, "--only=table"))
    assert run_command(*arguments, "--only=loss", "--label=other").count("steps, seed") == 1


def test_a_race_gives_each_setting_the_seconds_of_the_first(run_command, tmp_path, monkeypatch):
    """On a clock by which a step with the callback takes two seconds, and one without takes one."""
    clock, training_step = [0.0], runs.Learner.training_step

    def timed_step(self, batch):
        clock[0] += 1 if self.setting.options is None else 2
        return training_step(self, batch)

    monkeypatch.setattr(runs.Learner, "training_step", timed_step)
    monkeypatch.setattr(race, "now", lambda _: clock[0])
    arguments = '{"exclude": "*q_pro[j$^$]", "schedule": [{"start": 0}]}', "dense", "--race"
    printed = run_command(*arguments, "--seeds=2")
    assert re.search(r"\| dense +\| 40.0 +\| 0.0000 +\| 40.0 ", printed)
    assert (tmp_path / "race-relu2.png").stat().st_size > 0
    elapsed = clock[0]
    assert (run_command(*arguments, "--seeds=2"), clock[0]) == (printed, elapsed)


def test_the_corpus_has_no_file_twice_and_must_fill_a_run(tmp_path):
    for index in range(200):
        (tmp_path / f"{index}.py").write_text(f"value_{index % 100} = {index % 100:08}\n" * 2)
    assert len(sources.read_files([tmp_path])) == 100
    corpus = sources.load(sources.prepare([tmp_path], SMALL, tmp_path))
    assert (len(corpus.train), len(corpus.held_out)) == (SMALL.batch * SMALL.steps, 2)
    with pytest.raises(ValueError, match="A run takes 32,000 tokens"):
        sources.prepare([tmp_path], SMALL._replace(steps=1000), tmp_path)


def test_a_record_goes_with_its_text_wherever_that_lies(tmp_path):
    def corpus_of(folder, word):
        (folder := tmp_path / folder).mkdir()
        for index in range(100):
            (folder / f"{index}.py").write_text(f"{word}_{index} = {index:08}\n" * 2)
        return sources.prepare([folder], SMALL, tmp_path)

    record = Record(tmp_path / "record.json")
    record.check_corpus(corpus_of("here", "value"))
    record.check_corpus(corpus_of("there", "value"))
    with pytest.raises(ValueError, match="has runs on the corpus"):
        record.check_corpus(corpus_of("other", "count"))


def test_a_summary_has_the_mean_and_the_spread():
    table = runs.summarise("", {"a": [{"loss": 1.0}, {"loss": 2.0}, {"loss": 3.0}]})
    assert table.rows == {"a": {"loss": 2.0, "loss ±": 1.0}}


def test_the_fine_tuning_jobs_have_the_published_sizes_and_batches():
    for name, parameters in ("Llama-3.2-1B", 1_235_814_400), ("Qwen2.5-7B", 7_615_616_512):
        assert jobs.Model(name).instance("meta").num_parameters() == parameters
    batches = jobs.JOBS["lora-padded"].batches([0, 0.5, 1])
    shortest, median, longest = (batch["input_ids"].shape[1] for batch in batches)
    assert 512 <= shortest < 700 < median < 1000 < longest <= 1023
    assert all((batch["labels"] >= 0).equal(batch["attention_mask"] == 1) for batch in batches)


def test_fine_tuning_is_timed_in_mirrored_order_after_the_dense_start(tmp_path, monkeypatch):
    """On a clock by which a step takes a second, or half of one with 2:4 in backward alone."""
    clock, begin_batch, recipes = [0.0], Run.begin_batch, set()

    def timed_batch(run, *arguments):
        begin_batch(run, *arguments)
        recipes.add(run.setup.recipe.name)
        clock[0] -= 0.5 * (run.position.index == 0 and not run.is_sparse)

    def now(_):
        clock[0] += 1
        return clock[0]

    monkeypatch.setattr(Run, "begin_batch", timed_batch)
    monkeypatch.setattr(turns, "now", now)
    for module in ("turns", "comparison"):
        monkeypatch.setattr(f"benchmarks.finetuning.{module}.DEVICE", "cpu")
    (shape := tmp_path / "config.json").write_text(models.llama().config.to_json_string())
    options = f"--shape={shape} --layers=1 --rows=2 --length=16 --steps=7 --out={tmp_path}"
    finetuning.main(["sft-padded", "lora-packed", *options.split(), "--contenders", "default"])

    rows = list(map(json.loads, (tmp_path / "finetuning.jsonl").read_text().splitlines()))
    order = [row["contender"] for row in rows if "turn" in row]
    assert order == ["dense", "default", "default", "dense"] * 2
    assert recipes == {"speedup"}
    assert {(row["speed x"], row["longest ms"]) for row in rows} == {(1, 1000), (2, 500)}
    assert all("launches" in row for row in rows[-4:])
