from types import SimpleNamespace

import pytest
import torch
import transformers

from lightning_sp24 import Sparse24Warning
from lightning_sp24.backends import devices
from lightning_sp24.cli import _sample, estimate, main
from lightning_sp24.cli.estimate import Cost, Setting, Stretch, describe
from tests import models
from tests.backends.test_kernels import needs_hopper
from tests.mixtures import mixture, wide_mixture

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    models.llama().config.save_pretrained(tmp_path)
    return str(tmp_path)


def counted(model, *reason):
    """How many of each part there are, by the last word of its name."""
    parts = _sample.find_parts(model, *reason)
    return {part.name.rpartition(".")[2]: (part.kind, part.copies) for part in parts}


def test_the_parts_are_counted():
    layers = dict.fromkeys(("c_attn", "c_proj", "mlp"), ("layers", 2))
    norms = {"ln_1": ("norms", 2), "ln_2": ("norms", 2), "ln_f": ("norms", 1)}
    assert counted(models.gpt2()) == layers | norms | {"lm_head": ("head", 1)}


def last_row(dense, sparse, step_ms):
    """Of a run whose layers change halfway, and that has neither norms nor a head."""

    def stretch(layers, share):
        return Stretch({"layers": Cost(*layers), "norms": Cost(0, 0), "head": Cost(0, 0)}, share)

    runs = [stretch(dense, 1)], [stretch(dense, 0.5), stretch(sparse, 0.5)]
    text = describe([Setting({}, 1), Setting({"recipe": "sparse"}, 0.9)], runs, step_ms)
    return next(line for line in text.splitlines() if line.startswith("recipe")).split()[-5:]


def test_a_gpu_bound_step_gains_what_its_layers_save_in_each_phase():
    assert last_row((80, 8), (60, 12), 100) == ["70.0", "10.0", "1.14x", "1.11x", "1.00x"]


def test_a_cpu_bound_step_pays_for_the_launches():
    assert last_row((4, 8), (3, 12), 18) == ["3.5", "10.0", "0.80x", "0.90x", "0.81x"]


@pytest.mark.parametrize("step_ms", [80, 0, float("nan")])
def test_a_step_cannot_be_shorter_than_its_layers(step_ms):
    with pytest.raises(ValueError, match=r"less than the 80\.0 ms"):
        last_row((80, 8), (60, 12), step_ms)


def test_each_gpu_gets_the_settings_that_it_runs():
    def names(gpu, has_adapters=False):
        settings = estimate.settings_for(gpu, has_adapters)
        return [" ".join(options.values()) for options, _ in settings]

    assert names(devices.AMPERE) == ["", "speedup", "sparse"]
    assert names(devices.ADA) == ["", "dense all", "speedup all", "speedup", "sparse"]
    assert names(devices.HOPPER, True) == ["", "dense all", "speedup all", "speedup"]


def test_bad_arguments_are_named(tmp_path, capsys):
    assert main(["estimate", str(tmp_path), "--tokens", "64"]) == 1
    assert "Cannot read a model's configuration" in capsys.readouterr().err
    assert main(["estimate", str(tmp_path), "--tokens", "64", "--lora-rank", "0"]) == 1
    assert "--lora-rank must be positive" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(folder, capsys):
    assert main(["estimate", folder, "--tokens", "64"]) == 1
    assert "no speed-up to measure" in capsys.readouterr().err


@pytest.fixture
def nodes(monkeypatch):
    """Replaces the GPU by the CPU, and collects the names of the last call's autograd nodes."""
    names, backward = [], torch.autograd.backward

    def noting(outputs, upstream):
        names[:], pending = [], [outputs[0].grad_fn]
        while pending:
            names.append((node := pending.pop()).name())
            pending += [source for source, _ in node.next_functions if source]
        backward(outputs, upstream)

    monkeypatch.setattr(torch.autograd, "backward", noting)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    monkeypatch.setattr(estimate, "backends", SimpleNamespace(device_obstacle=lambda device: ""))
    monkeypatch.setattr(devices, "architecture", lambda device: devices.HOPPER)
    return names


@pytest.mark.parametrize("lora", [[], ["--lora-rank", "4"]], ids=["full", "lora"])
def test_it_times_the_blocks_that_a_run_installs(lora, folder, nodes, capsys, monkeypatch):
    def one_if_fused(part, call):
        call()
        is_one_block = nodes.count("_EagerBackward") == 1 and "MmBackward0" not in nodes
        is_fused = is_one_block or "_LossBackward" in nodes
        return Cost(1 if is_fused and part.kind != "norms" else 2, 0.01)

    monkeypatch.setattr(estimate, "_time", one_if_fused)
    assert main(["estimate", folder, "--tokens", "16", *lora]) == 0
    rows = [line.split()[:5] for line in capsys.readouterr().out.splitlines()]
    # Two blocks have four projections, an MLP and two norms each. 20 steps of 3,000 are dense.
    assert ["dense", "20.0", "10.0", "2.0", "32.0"] in rows
    assert ['recipe="speedup"', "10.1", "10.0", "1.0", "21.1"] in rows


@pytest.mark.parametrize("family", ["bert", "vit", "t5"])
def test_the_whole_command_on_models_without_a_causal_head(
    family, tmp_path, nodes, capsys, monkeypatch
):
    def device_times(calls, seconds):
        return {part: call() or 0.001 for part, call in calls.items()}

    sizes = {"hidden_size": 16, "intermediate_size": 32, "d_ff": 32, "d_kv": 8, "vocab_size": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(estimate, "device_times", device_times)
    monkeypatch.setattr(estimate, "_SETTINGS", estimate._SETTINGS[::3])
    monkeypatch.setattr(estimate, "_ROUNDS", 1)
    monkeypatch.setattr(estimate, "_CPU_CALLS", 2)
    assert main(["estimate", str(tmp_path), "--tokens", "8"]) == 0
    _, layers, norms, head = capsys.readouterr().out.splitlines()[4].split()[:4]
    assert (float(layers) >= 10, float(norms) >= 5, head) == (True, True, "0.0")


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [[], ["--lora-rank", "8"]], ids=["full", "lora"])
def test_every_setting_gets_a_row(lora, folder, capsys, monkeypatch):
    quickly(monkeypatch)
    assert main(["estimate", folder, "--tokens", "256", "--step-ms", "1000", *lora]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("recipe=")]
    gpu = devices.architecture(torch.device("cuda"))
    assert len(rows) == len(estimate.settings_for(gpu, bool(lora))) - 1
    assert all(row.count("x") >= 2 for row in rows)


def quickly(monkeypatch):
    device_times = estimate.device_times
    monkeypatch.setattr(estimate, "device_times", lambda calls, seconds: device_times(calls, 1e-3))
    monkeypatch.setattr(estimate, "_ROUNDS", 1)


def test_a_module_of_experts_counts_as_one_layer():
    assert counted(mixture(num_hidden_layers=3))["experts"] == ("layers", 3)


def test_it_says_why_it_leaves_stacked_experts_out():
    with pytest.warns(Sparse24Warning) as caught:
        assert "experts" not in counted(mixture(), "a reason")
    assert any("(a reason), as exclude='*.experts'" in str(warning.message) for warning in caught)


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_are_timed(family, tmp_path, capsys, recwarn, monkeypatch):
    quickly(monkeypatch)
    wide_mixture(family, num_hidden_layers=2).config.save_pretrained(tmp_path)
    assert main(["estimate", str(tmp_path), "--tokens", "256"]) == 0
    assert capsys.readouterr().out.count("recipe=") == 5
    assert not any("stacked experts" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_run_forward_and_backward_in_a_run(family, nodes, monkeypatch):
    skeleton = mixture(family).to("meta")
    parts = [part for part in _sample.find_parts(skeleton) if part.name.endswith(".experts")]
    monkeypatch.setattr(
        estimate, "_time", lambda _, call: call() or Cost("_EagerBackward" in nodes, 0)
    )
    model = _sample.materialise(skeleton, CPU, None)
    dense, sparse = estimate._measure(model, parts, {"recipe": "sparse"}, 8)
    assert (dense.costs["layers"].gpu, sparse.costs["layers"].gpu) == (0, parts[0].copies)
