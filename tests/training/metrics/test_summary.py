import re
import time
from statistics import mean

import pytest
import torch

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Session, Sparse24Warning
from tests import models
from tests.callbacks import runs
from tests.training.loops import inputs, loss_of, network, sgd, train


def run_with_step_times(monkeypatch, dense, sparse, steps):
    """On a clock that only the loop advances. Evaluation takes an hour."""
    now, model = [0.0], network()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    optimizer = sgd(model.parameters())
    with Sparse24Session(model, optimizer, schedule=[Phase(steps)]) as session:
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
    assert "Phase 0 (sparse): 200.0 ms a step" in str(summary)
    assert str(summary) in capsys.readouterr().out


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
    printed = re.findall(r"step (\d+): (\S+) before, (\S+) after", str(summary))
    first, second, third = map(mean, (losses[2:10], losses[10:13], losses[13:]))
    expected = [10, first, second, 13, second, third]
    assert [float(it) for line in printed for it in line] == pytest.approx(expected, rel=1e-3)
    assert (list(summary.step_seconds), summary.is_sparse) == ([-1, 0, 1], False)


def test_there_is_none_before_training():
    with pytest.raises(RuntimeError, match="until training has started"):
        Sparse24Callback().summary()
