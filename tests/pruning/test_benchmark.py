"""The one-shot benchmark, at sizes that say nothing about accuracy."""

import argparse

import pytest
import torch

from benchmarks import baselines, busy, generation, oneshot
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


@pytest.mark.usefixtures("quick_solvers")
def test_the_tables_are_printed(tmp_path, capsys):
    model = samples.write_language_model(tmp_path / "model")
    (text := tmp_path / "test.txt").write_text(30 * "where is my card\n")
    options = ["--only=accuracy", "--sequences=4", "--length=8", "--windows=2", "--device=cpu"]
    options += ["--recover-tokens=96", "--sampled-tokens=32", f"--recover-on={text}"]
    oneshot.main([*options, f"--model={model}", f"--test={text}", f"--calibration={text}"])
    printed = capsys.readouterr().out
    assert f"distilled on {text} and {text}" in printed
    lines = [it.split("|") for it in printed.splitlines() if it.startswith("|")]
    ratios = {cells[1].strip(): float(cells[3]) for cells in lines if "." in cells[3]}
    assert ratios == pytest.approx(
        dict.fromkeys(["dense", *baselines.METHODS, "lightning_sp24", "96 tokens"], 1), abs=0.3
    )

    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 9}
    sizes = argparse.Namespace(length=8, sequences=1, blocks=2)
    table = oneshot.cost(sizes, torch.device("cpu"), shape)
    assert list(table.rows) == ["depth 1", "depth 2", "depth 32, extrapolated"]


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


def test_fine_tuning_with_lora_trains_fp32_adapters_on_a_bf16_base(tmp_path, monkeypatch):
    monkeypatch.setattr(finetuning, "STEPS", 2)
    monkeypatch.setattr(Corpus, "losses", lambda _, model: model)
    monkeypatch.setattr(finetuning, "load", lambda *_: Corpus(*torch.randint(50, (3, 32, 8))))
    models.llama().save_pretrained(tmp_path)
    study = finetuning.study(tmp_path, tmp_path, str(tmp_path), lora_rank=4)
    parameters = dict(study.score(study.settings["speedup, FP8"], 0).named_parameters())
    for name, weight in parameters.items():
        assert weight.dtype == (torch.float32 if "lora_" in name else torch.bfloat16)
    learnt = [weight for name, weight in parameters.items() if "lora_B" in name and weight.any()]
    assert [weight.shape[1] for weight in learnt] == [4] * 14
