import re
import time
from statistics import mean

import pytest
import torch

from lightning_sp24 import (
    Phase,
    Sparse24Callback,
    Sparse24Session,
    Sparse24TrainerCallback,
    Sparse24Warning,
)
from tests import models
from tests.callbacks import runs
from tests.training.loops import inputs, loss_of, network, sgd, train


def table(summary):
    """The cells of each phase, by its name."""
    rows = [re.split("  +", line) for line in str(summary).splitlines()[2:]]
    return {name: cells for name, *cells in rows if cells}


def run_with_step_times(monkeypatch, dense, sparse, steps, gemms=None):
    """On a clock that only the loop advances. Evaluation takes an hour."""
    now, model = [0.0], network()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(steps, gemms=gemms)]) as session:
        for step in range(2 * steps):
            loss_of(model, inputs(step)).backward()
            now[0] += (dense if step < steps else sparse) + 60 * (step % steps == 0)  # compiling
            optimizer.step()
            optimizer.zero_grad()
            now[0] += 3600
    return session.summary()


@pytest.mark.filterwarnings("error:Sparse steps take")
def test_it_gives_each_phases_median_and_the_speedup(monkeypatch, capsys):
    summary = run_with_step_times(monkeypatch, 0.3, 0.2, 20)
    assert summary.step_seconds == pytest.approx({-1: 0.3, 0: 0.2})
    assert (summary.speedup, summary.is_sparse) == (pytest.approx(1.5), True)
    assert table(summary)["2:4 weights"] == ["20 to 40", "200.0 ms", "1.50x", "-", "-"]
    assert str(summary) in capsys.readouterr().out


def test_a_run_that_leaves_the_model_dense_ends_with_the_time_that_it_saved(monkeypatch):
    """Each phase's first step takes a minute more."""
    text = str(run_with_step_times(monkeypatch, 30, 15, 20, "dgrad+wgrad"))
    assert "dense, as planned" in text
    assert "not 2:4" not in text
    assert text.splitlines()[-2:] == [
        "Time saved: 4.0 min. The 20 steps with 2:4 took 6.0 min, start-up included.",
        "At the median of 19 of this run's dense steps, they would take 10.0 min.",
    ]


def test_faster_steps_that_do_not_repay_their_start_are_a_loss(monkeypatch):
    assert "Time lost: 58.00 s." in str(run_with_step_times(monkeypatch, 0.3, 0.2, 20))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"schedule": [Phase(0)]}, "too few dense steps"),
        ({"schedule": [Phase(5)]}, "too few steps have run with 2:4"),
        ({"recipe": "prune"}, "also calibrated"),
    ],
)
def test_it_says_why_it_cannot_know_the_time_saved(options, reason):
    model = network()
    optimizer = sgd(model.parameters())
    steps = 20 if "recipe" in options else 6
    with Sparse24Session(model, optimizer, total_steps=steps, **options) as session:
        train(model, [optimizer], range(steps))
    assert re.search(f"Time saved: unknown, as .*{reason}", str(session.summary()))
    assert session.summary().speedup is None


@pytest.mark.filterwarnings("ignore:Phase 1 of the schedule will never run")
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"recipe": "sparse"}, ["dense warm-up", "2:4 weights"]),
        (
            {"schedule": [Phase(0), Phase(3, masked_decay=0.1), Phase(6, mask_interval=None)]},
            ["2:4 weights (phase 0)", "2:4 weights (phase 1)", "2:4 weights under fixed masks"],
        ),
        (
            {"schedule": [Phase(0, gemms={"0": "forward+dgrad"}), Phase(4, enabled=False)]},
            ["2:4 weights in 1 of 2 layers", "dense"],
        ),
        ({"schedule": [Phase(0), Phase(50, enabled=False)]}, ["2:4 weights"]),
        ({"schedule": [Phase(0)], "layers": {"2": "activation"}}, ["2:4 activations"]),
        ({"recipe": "prune"}, ["dense warm-up", "2:4 weights under fixed masks"]),
    ],
)
def test_the_plan_and_the_summary_name_the_same_phases(options, names, capsys):
    model = network()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, total_steps=10, **options) as session:
        opening = capsys.readouterr().out
        train(model, [optimizer], range(10))
    rows = table(session.summary())
    stops = {name.removesuffix(", calibrating"): row[0].split()[-1] for name, row in rows.items()}
    assert list(stops) == names
    ahead = "".join(f"{name} until step {stops[name]}, then " for name in names[:-1])
    assert f"The plan: {ahead}{names[-1]} to the end." in opening
    assert "are 2:4" not in opening


def test_a_run_that_stops_short_does_not_claim_to_have_followed_its_plan():
    model = network()
    optimizer = sgd(model.parameters())
    session = Sparse24Session(model, optimizer, schedule=[Phase(3), Phase(5, enabled=False)])
    with pytest.warns(Sparse24Warning, match="not 2:4"), session:
        train(model, [optimizer], range(2))
    assert "are not 2:4" in str(session.summary())


def test_a_phases_first_step_is_no_baseline(monkeypatch):
    assert run_with_step_times(monkeypatch, 0.3, 0.2, 2).speedup == pytest.approx(1.5)
    assert run_with_step_times(monkeypatch, 0.3, 0.2, 1).speedup is None


def test_slower_sparse_steps_are_warned_of_once(monkeypatch):
    with pytest.warns(Sparse24Warning, match="take 300.0 ms.*dense ones 200.0 ms") as caught:
        run_with_step_times(monkeypatch, 0.2, 0.3, 66)
    assert sum("Sparse steps" in str(it.message) for it in caught) == 1


def test_without_dense_steps_there_is_no_speedup(device):
    model = network().to(device)
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(0)]) as session:
        train(model, [optimizer], range(3))
        assert session.summary().is_sparse
    assert session.summary().speedup is None
    assert 0 < session.summary().step_seconds[0] < 10


@pytest.mark.gpu
def test_timing_does_not_wait_for_the_gpu():
    model, x = network().cuda().bfloat16(), inputs(0).cuda().bfloat16()
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(0)]) as session:
        for step in range(12):
            if step == 4:
                torch.cuda._sleep(2_000_000_000)
                (slept := torch.cuda.Event()).record()
            loss_of(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not slept.query()
    assert session.summary().step_seconds.keys() == {0}


@pytest.mark.parametrize("trainer", [*runs.RUNS, "session"])
def test_it_gives_the_loss_around_each_switch(trainer, tmp_path):
    model, losses, schedule = runs.small_llama(), [], [Phase(10), Phase(13, enabled=False)]
    model.register_forward_hook(lambda _, args, output: losses.append(output.loss.item()))
    if trainer == "session":
        optimizer = models.adamw(model.parameters())
        with Sparse24Session(model, optimizer, schedule=schedule) as driver:
            train(model, [optimizer], range(15), call=lambda *_: model(**runs.probe()).loss)
    else:
        run = runs.RUNS[trainer](model, tmp_path, 15, save_every=15, schedule=schedule)
        driver = run.fit().callback
    summary = driver.summary()
    printed = [float(cell) for row in table(summary).values() for cell in row[-2:]]
    ends = losses[:5], losses[5:10], losses[10:11], losses[12:13], losses[13:14], losses[14:]
    assert printed == pytest.approx(list(map(mean, ends)), rel=1e-3)
    assert (list(summary.step_seconds), summary.is_sparse) == ([-1, 0, 1], False)


def test_under_accumulation_the_loss_is_the_one_that_the_trainer_logs(tmp_path):
    callback = Sparse24TrainerCallback(schedule=[Phase(0)])
    options = {"max_steps": 2, "logging_steps": 1, "gradient_accumulation_steps": 2}
    trainer = models.hf_trainer(runs.small_llama(), [callback], tmp_path, **options)
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    printed = table(callback.summary())["2:4 weights"][-2:]
    assert list(map(float, printed)) == pytest.approx(logged, rel=1e-3)


def test_there_is_none_before_training():
    with pytest.raises(RuntimeError, match="until training has started"):
        Sparse24Callback().summary()
