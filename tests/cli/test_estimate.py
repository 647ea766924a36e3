from types import SimpleNamespace

import pytest
import torch

from lightning_sp24 import Sparse24Warning
from lightning_sp24.cli import estimate, main
from lightning_sp24.cli.estimate import describe, layer_shapes
from tests import models
from tests.backends.test_kernels import needs_hopper
from tests.mixtures import mixture, wide_mixture


@pytest.fixture
def folder(tmp_path):
    models.llama().config.save_pretrained(tmp_path)
    return str(tmp_path)


def by_weight(counts):
    return {shape.sizes[0]: count for shape, count in counts.items()}


def test_shapes_are_counted_for_each_selection():
    mlp, attention = {(32, 128): 2, (128, 32): 2}, {(32, 96): 2, (32, 32): 2}
    shapes = {key: by_weight(counts) for key, counts in layer_shapes(models.gpt2()).items()}
    assert (shapes["auto"], shapes["all"]) == (mlp, mlp | attention)
    assert (shapes["with attention"], shapes["first"]) == (mlp | attention, {(32, 128): 2})


def last_row(dense, sparse, step_ms):
    """Of four layers in attention and four in MLPs, of which only the latter change."""
    setting = {"schedule": [{"start": 0.5}]}, 0.9

    def cost_of(work):
        return estimate.Cost(*(sparse if work.enabled else dense))

    text = describe([setting], layer_shapes(models.gpt2()), cost_of, step_ms)
    return next(line for line in text.splitlines() if line.startswith("schedule")).split()[-5:]


def test_a_gpu_bound_step_gains_what_its_layers_save_in_each_phase():
    assert last_row((10, 1), (5, 2), 100) == ["70.0", "10.0", "1.14x", "1.11x", "1.00x"]


def test_a_cpu_bound_step_pays_for_the_launches():
    assert last_row((0.5, 1), (0.25, 2), 18) == ["3.5", "10.0", "0.80x", "0.90x", "0.81x"]


def test_dense_fp8_stands_beside_the_recipes():
    def cost_of(work):
        return estimate.Cost(5 if work.fp8 else 10, 1)

    lines = describe(estimate.SETTINGS, layer_shapes(models.gpt2()), cost_of, None).splitlines()
    assert lines[2].split() == ['recipe="dense",', 'fp8="all"', "40.0", "8.0", "2.00x", "-", "-"]
    assert [line.split()[-3] for line in lines[3:7]] == ["2.00x", "1.00x"] * 2
    assert "need --step-ms" in lines[-1]


@pytest.mark.parametrize("step_ms", [80, 0, float("nan")])
def test_a_step_cannot_be_shorter_than_its_layers(step_ms):
    with pytest.raises(ValueError, match=r"less than the 80\.0 ms"):
        last_row((10, 1), (5, 2), step_ms)


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    assert main(["estimate", str(tmp_path), "--tokens", "64"]) == 1
    assert "Cannot read a model's configuration" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(folder, capsys):
    assert main(["estimate", folder, "--tokens", "64"]) == 1
    assert "no speed-up to measure" in capsys.readouterr().err


def test_the_whole_command_with_the_gpu_replaced_by_the_cpu(folder, capsys, monkeypatch):
    def device_times(calls, seconds):
        return {work: 0.001 if work.enabled else 0.002 for work, call in calls.items() if call()}

    trial = estimate._trial
    monkeypatch.setattr(estimate, "_trial", lambda *sizes: trial(*sizes[:3], torch.device("cpu")))
    monkeypatch.setattr(estimate, "device_times", device_times)
    monkeypatch.setattr(estimate, "_cpu_seconds", lambda call: 1e-5)
    monkeypatch.setattr(estimate, "is_hopper", lambda device: True)
    monkeypatch.setattr(estimate, "backends", SimpleNamespace(device_obstacle=lambda device: ""))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    assert main(["estimate", folder, "--tokens", "16"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    # All 14 layers are sparse after 20 steps of 3,000.
    assert ["dense", "28.0", "0.1", "1.00x", "-", "-"] in rows
    assert ['recipe="speedup"', "14.1", "0.1", "1.99x", "-", "-"] in rows


@pytest.mark.gpu
def test_every_setting_gets_a_row(folder, capsys):
    assert main(["estimate", folder, "--tokens", "256", "--step-ms", "1000"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("recipe=")]
    assert len(rows) == (5 if torch.cuda.get_device_capability()[0] == 9 else 2)
    assert all(row.count("x") >= 2 for row in rows)


def test_a_module_of_experts_counts_as_one_layer():
    shapes = layer_shapes(mixture(num_hidden_layers=3))
    ((experts, count),) = shapes["auto"].items()
    assert (experts.sizes, count) == (((4, 32, 16), (4, 16, 16)), 3)
    assert by_weight(shapes["with attention"]) == {(4, 32, 16): 3, (16, 16): 12}


def test_it_says_why_it_leaves_stacked_experts_out():
    with pytest.warns(Sparse24Warning) as caught:
        shapes = layer_shapes(mixture(), "a reason")
    assert any("(a reason), as exclude='*.experts'" in str(warning.message) for warning in caught)
    assert by_weight(shapes["auto"]) == {(16, 16): 4}


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_are_timed(family, tmp_path, capsys, recwarn):
    wide_mixture(family, num_hidden_layers=2).config.save_pretrained(tmp_path)
    assert main(["estimate", str(tmp_path), "--tokens", "256"]) == 0
    assert capsys.readouterr().out.count("recipe=") == 5
    assert not any("stacked experts" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_trial_of_experts_runs_forward_and_backward(family):
    shapes = layer_shapes(mixture(family).to("meta"))
    (experts,) = (shape for shape in shapes["auto"] if len(shape.sizes[0]) == 3)
    trial = estimate._trial(experts.module, 8, 2, torch.device("cpu"))
    for enabled in (False, True):
        gradients = estimate._forward_and_backward(estimate.Work(experts, False, enabled), *trial)()
        assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
