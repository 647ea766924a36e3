"""What released versions stored still opens and continues, and what they offered is still there."""

import json
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from safetensors.torch import load_file

import lightning_sp24
from lightning_sp24.pruning.solve import layer_solver
from tests import oracle
from tests.released import interface, runs, solver

FOLDER = Path(__file__).parent
NEWEST = FOLDER / list(runs.CASES)[-1]
CASES = [(release, name) for release, cases in runs.CASES.items() for name in cases]
DID_NOT_REFIT = "a4a5908", "calibrating"


def assert_close(actual, expected):
    """Another CPU or another torch may round differently."""
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def matrices(model):
    return model.mlp[0].weight, model.mlp[2].weight.t()


def resumed(release, name, trainer, output):
    """The model at the end of the run, and the weights that the release ended with."""
    folder, (options, _) = FOLDER / release / name, runs.CASES[release][name]
    torch.manual_seed(1)  # the checkpoint has to supply the run's own seed
    model = runs.TRAINERS[trainer](options, output, resume=folder)
    return model, torch.load(folder / "final_weights.pt")[trainer]


@pytest.mark.parametrize("trainer", runs.TRAINERS)
@pytest.mark.parametrize("case", [it for it in CASES if it != DID_NOT_REFIT], ids="-".join)
def test_a_checkpoint_continues_to_where_its_release_ended(case, trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(layer_solver, "_compensate", solver.compensate)
    model, expected = resumed(*case, trainer, tmp_path)
    assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("trainer", runs.TRAINERS)
@pytest.mark.parametrize("case", [it for it in CASES if it[1] == "calibrating"], ids="-".join)
def test_todays_pruning_ends_no_worse_from_a_releases_calibration(case, trainer, tmp_path):
    model, expected = resumed(*case, trainer, tmp_path)
    assert all(map(oracle.rows_are_24, matrices(model)))
    (then := runs.Model()).load_state_dict(expected)
    rows = torch.stack([example["rows"] for example in runs.examples()])
    assert model(rows)["loss"] < 1.05 * then(rows)["loss"]


@pytest.mark.parametrize(("release", "name"), [it for it in CASES if it[1] != "calibrating"])
def test_a_checkpoint_loads_plainly_as_a_24_model(release, name):
    folder, model = FOLDER / release / name, runs.Model()
    model.load_state_dict(load_file(next(folder.glob("checkpoint-*/model.safetensors"))))
    module = runs.Module.load_from_checkpoint(folder / "lightning.ckpt", weights_only=True)
    assert all(map(oracle.rows_are_24, (*matrices(model), *matrices(module.model))))


@pytest.mark.parametrize("release", runs.CASES)
def test_saved_tensors(release):
    for tensor, dense, mask in torch.load(FOLDER / release / "tensors.pt", weights_only=True):
        assert isinstance(tensor, lightning_sp24.Sparse24Tensor)
        oracle.assert_same((tensor.to_dense(), tensor.mask()), (dense, mask))
        other = runs.values(dense.shape[-1], 3).bfloat16()
        torch.testing.assert_close(tensor @ other, dense @ other)


@pytest.mark.parametrize(
    "name",
    [
        "converted",
        "converted_fp8",
        "converted_activation",
        "switched_off",
        "calibrating",
        "mid_run",
    ],
)
def test_a_pickled_model_trains_on(name):
    model = torch.load(NEWEST / f"{name}.pt", weights_only=False)
    assert_close(runs.train_in_a_loop(model), torch.load(NEWEST / f"{name}.end"))
    assert lightning_sp24.restore(model) > 0


def test_a_pickled_packed_model_runs_and_unpacks():
    model, output, report, packing, phases = torch.load(NEWEST / "packed.pt", weights_only=False)
    torch.testing.assert_close(model.mlp(runs.values(5, 8).bfloat16()), output)
    assert lightning_sp24.restore(model) == 2
    assert all(map(oracle.is_24_both_ways, matrices(model)))
    assert "2 of 2 linear layers are 2:4" in repr(report)
    assert "2 of 2 linear layers are packed" in repr(packing)
    assert phases == runs.MOVING


def test_the_guard_in_a_pickled_peft_model_still_refuses_a_merge():
    guard = torch.load(NEWEST / "merge_guard.pt", weights_only=False)
    wrapper = torch.nn.ModuleDict({"base_layer": lightning_sp24.Sparse24Linear(8, 8)})
    with pytest.raises(RuntimeError, match="still 2:4"):
        guard(wrapper)


def test_a_lightning_cli_configuration(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.chdir(tmp_path)
    cli = LightningCLI(runs.Module, args=["fit", f"--config={NEWEST / 'config.yaml'}"])
    assert_close(cli.model.state_dict(), torch.load(NEWEST / "config.end"))


def test_the_interface_has_only_grown():
    then, now = json.loads((NEWEST / "interface.json").read_text()), interface.describe()
    for kind in ("names", "operators"):
        assert set(then[kind]) <= set(now[kind])
    for kind in ("members", "flags"):
        for name, entries in then[kind].items():
            assert set(entries) <= set(now[kind][name]), name
    for name in interface.CALLBACKS:  # their default has become the recipe's
        next(it for it in then["signatures"][name] if it[0] == "weight_grad")[2] = "None"
    for name, parameters in then["signatures"].items():
        added = [it for it in now["signatures"][name] if it not in parameters]
        assert [it for it in now["signatures"][name] if it not in added] == parameters, name
        assert all(kind == "KEYWORD_ONLY" and "_empty" not in it for _, kind, it in added), name


def test_a_layer_still_takes_its_options_in_their_released_form():
    from lightning_sp24.nn.products import Products

    layer, x = lightning_sp24.Sparse24Linear(32, 32), torch.randn(8, 32)
    layer.use_products(Products(fp8=True))
    assert layer(x).equal(lightning_sp24.Sparse24Linear.from_dense(layer.to_dense(), fp8=True)(x))
    with pytest.raises(ValueError, match="weight_grad"):
        layer.use_products(Products("approximate"))
