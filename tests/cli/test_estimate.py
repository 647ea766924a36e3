import pytest
import torch

from lightning_sp24 import Phase, Sparse24Warning
from lightning_sp24.cli import _forecast as forecast
from lightning_sp24.cli import estimate, main
from lightning_sp24.cli.estimate import describe, layer_shapes
from tests import models
from tests.backends.test_kernels import needs_hopper
from tests.mixtures import mixture, wide_mixture


@pytest.fixture
def folder(tmp_path):
    models.llama().config.save_pretrained(tmp_path)
    return str(tmp_path)


def test_shapes_are_counted_for_each_selection():
    mlp = {(32, 128, True): 2, (128, 32, True): 2}
    attention = {(32, 96, True): 2, (32, 32, True): 2}
    shapes = layer_shapes(models.gpt2())
    assert (shapes["auto"], shapes["all"]) == (mlp, mlp | attention)
    assert shapes["later blocks"] == dict.fromkeys(mlp | attention, 1)


def last_row(dense, sparse, step_ms):
    """Of four layers in attention and four in MLPs, of which only the latter change."""
    setting = forecast.Setting({"schedule": [{"start": 0.5}]}, 0.9)

    def cost_of(work):
        return forecast.Cost(*(sparse if work.phase.enabled else dense))

    text = describe([setting], layer_shapes(models.gpt2()), cost_of, step_ms)
    return next(it for it in text.splitlines() if it.startswith("schedule")).split()[-5:]


def test_a_gpu_bound_step_gains_what_its_layers_save_in_each_phase():
    assert last_row((10, 1), (5, 2), 100) == ["70.0", "10.0", "1.14x", "1.11x", "1.00x"]


def test_a_cpu_bound_step_pays_for_the_launches():
    assert last_row((0.5, 1), (0.25, 2), 18) == ["3.5", "10.0", "0.80x", "0.90x", "0.81x"]


def test_dense_fp8_stands_beside_the_recipes():
    def cost_of(work):
        return forecast.Cost(5 if work.fp8 else 10, 1)

    lines = describe(forecast.SETTINGS, layer_shapes(models.gpt2()), cost_of, None).splitlines()
    assert lines[2].split() == ["dense", "FP8", "40.0", "8.0", "2.00x"]
    assert [it.split()[-1] for it in lines[3:7]] == ["2.00x", "1.00x"] * 2
    assert "Pass --step-ms" in lines[-1]


@pytest.mark.parametrize("step_ms", [80, 0, float("nan")])
def test_a_step_cannot_be_shorter_than_its_layers(step_ms):
    with pytest.raises(SystemExit, match=r"less than the 80\.0 ms"):
        last_row((10, 1), (5, 2), step_ms)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(SystemExit, match="Cannot read a model's configuration"):
        main(["estimate", str(tmp_path), "--tokens", "64"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(folder):
    with pytest.raises(SystemExit, match="no speed-up to measure"):
        main(["estimate", folder, "--tokens", "64"])


@pytest.mark.gpu
def test_every_setting_gets_a_row(folder, capsys):
    assert main(["estimate", folder, "--tokens", "256", "--step-ms", "1000"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("recipe=")]
    assert len(rows) == (4 if torch.cuda.get_device_capability()[0] == 9 else 2)
    assert all(row.count("x") >= 2 for row in rows)


def test_a_module_of_experts_counts_as_one_layer():
    shapes = layer_shapes(mixture(num_hidden_layers=3))
    ((experts, count),) = shapes["auto"].items()
    assert (experts.shapes, experts.active, count) == (((4, 32, 16), (4, 16, 16)), 2, 3)
    assert shapes["later blocks"] == {experts: 2, (16, 16, False): 8}


def test_it_says_why_it_leaves_stacked_experts_out():
    with pytest.warns(Sparse24Warning) as caught:
        shapes = layer_shapes(mixture(), "a reason")
    assert any("(a reason), as exclude='*.experts'" in str(it.message) for it in caught)
    assert shapes["auto"] == {(16, 16, False): 4}


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_are_timed(family, tmp_path, capsys, recwarn):
    wide_mixture(family, num_hidden_layers=2).config.save_pretrained(tmp_path)
    assert main(["estimate", str(tmp_path), "--tokens", "256"]) == 0
    assert capsys.readouterr().out.count("recipe=") == 4
    assert not any("stacked experts" in str(it.message) for it in recwarn)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_trial_of_experts_runs_forward_and_backward(family):
    shapes = layer_shapes(mixture(family).to("meta"))
    (experts,) = (it for it in shapes["auto"] if isinstance(it, forecast.Experts))
    trial = estimate._trial(experts, 8, torch.device("cpu"))
    for mode in (forecast.DENSE, Phase(0)):
        gradients = estimate._forward_and_backward(forecast.Work(experts, mode, False), *trial)()
        assert all(it.isfinite().all() and it.any() for it in gradients)
