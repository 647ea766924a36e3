"""The one-shot benchmark, at sizes that say nothing about accuracy."""

import argparse
import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers

from benchmarks import baselines, busy, clock, generation, oneshot, recovery, sampling
from benchmarks.recipes import finetuning
from benchmarks.recipes.runs import Setting
from benchmarks.recipes.text import Corpus
from tests import models, oracle
from tests.examples import samples


def test_sparsegpt_is_optimal_brain_surgeon_column_by_column(monkeypatch):
    monkeypatch.setattr(baselines, "_LAZY_COLUMNS", 8)
    weight, rows = torch.randn(3, 12).double(), (torch.randn(40, 12) @ torch.randn(12, 12)).double()
    gram = rows.T @ rows
    found = baselines.sparsegpt(weight, gram)
    gram += 0.01 * gram.diagonal().mean() * torch.eye(12)
    inverses = [gram[column:, column:].inverse()[0] for column in range(12)]
    for row in weight:
        for group in torch.arange(12).view(3, 4).tolist():
            for column in sorted(sorted(group, key=lambda c: row[c] ** 2 / inverses[c][0])[:2]):
                row[column:] -= row[column] / inverses[column][0] * inverses[column]
    torch.testing.assert_close(found, weight)
    assert oracle.rows_are_24(found)


@pytest.fixture
def counted_seconds(monkeypatch):
    """A look at the clock takes a second, so a budget buys the same steps on any machine."""
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


@pytest.mark.usefixtures("quick_solvers", "counted_seconds")
def test_the_tables_are_printed(tmp_path, capsys):
    model = samples.write_language_model(tmp_path / "model")
    (text := tmp_path / "test.txt").write_text(30 * "where is my card\n")
    options = ["--only=accuracy", "--sequences=4", "--length=8", "--windows=2", "--device=cpu"]
    options += ["--recovery-seconds=65", "--recovery-text=32", "--batch=2", f"--recover-on={text}"]
    oneshot.main([*options, f"--model={model}", f"--test={text}", f"--calibration={text}"])
    printed = capsys.readouterr().out
    in_file = len(transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text()))
    assert f"on {32 + in_file // 8 * 8} distinct tokens of {text} and of {text}" in printed
    lines = [it.split("|") for it in printed.splitlines() if it.startswith("|")]
    ratios = {cells[1].strip(): float(cells[3]) for cells in lines if "." in cells[3]}
    # The text takes one second, a step one, and each pause two.
    curve = [f"{16 * steps} tokens" for steps in (0, 3, 5, 11, 25, 55)]
    assert ratios == pytest.approx(
        dict.fromkeys(["dense", *baselines.METHODS, "lightning_sp24", *curve], 1), abs=0.3
    )

    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 9}
    sizes = argparse.Namespace(length=8, sequences=1, blocks=2)
    table = oneshot.cost(sizes, torch.device("cpu"), shape)
    assert list(table.rows) == ["depth 1", "depth 2", "depth 32, extrapolated"]


@pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")
@pytest.mark.usefixtures("counted_seconds")
def test_recovery_nears_the_teacher_in_its_time_and_stays_2_4(device):
    teacher = models.llama().to(device).eval()
    rows = torch.randint(50, (16, 8), device=device)
    baselines.prune_with(baselines.magnitude, model := copy.deepcopy(teacher), [rows])

    def distance():
        with torch.compiler.set_stance("force_eager"):
            return (model(rows).logits - teacher(rows).logits).norm()

    before = distance()
    curve = list(recovery.recover(model, teacher, rows, recovery.Training(64, 4, 1e-3)))
    tokens, seconds = zip(*curve, strict=True)
    assert list(tokens) == sorted(set(tokens))
    assert seconds == pytest.approx([64 * it for it in recovery.POINTS], abs=2)
    assert distance() < 0.9 * before
    assert oracle.rows_are_24(model.model.layers[0].mlp.up_proj.weight)


def test_the_quick_sampler_draws_what_the_model_would_without_a_cache(device):
    model = models.llama(eos_token_id=2).to(device).eval()
    model.lm_head.weight.data *= 1e4  # so that the likeliest token is all but certain
    ids = sampling.sample(model, 2, 6)
    assert (ids[:, 0] == 2).all()
    assert ids[:, 1:].equal(model(ids).logits[:, :-1].argmax(2))


def test_kernels_that_overlap_keep_the_gpu_busy_once():
    spans = [(9, 10, "a"), (0, 4, "a"), (1, 2, "b"), (3, 6, "c")]
    assert busy.busy_time(spans) == {"a": 5, "b": 0, "c": 2}


@pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")
def test_generation_is_timed_packed_and_dense():
    rows = generation.run(models.llama().config, torch.device("cpu"), new_tokens=2).rows
    speeds = {name: row["generate tokens a second"] for name, row in rows.items()}
    assert rows["packed FP8"]["generate x"] == pytest.approx(speeds["packed FP8"] / speeds["dense"])


@pytest.mark.usefixtures("quick_solvers")
def test_fine_tuning_in_stages_ends_with_2_4_mlps(tmp_path, monkeypatch):
    monkeypatch.setattr(finetuning, "STEPS", 6)
    monkeypatch.setattr(Corpus, "losses", lambda _, model: model)
    models.llama().save_pretrained(tmp_path)
    corpus = Corpus(*torch.randint(50, (3, 6 * finetuning.BATCH, 8)))
    model = finetuning.score(str(tmp_path), corpus, (Setting(1e-3), Setting(1e-3)), seed=0)
    for name, weight in model.named_parameters():
        assert (weight.dim() == 2 and oracle.rows_are_24(weight)) == (".mlp." in name)
