"""A run that a release saved goes on to the end that it had under that release."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lightning_sp24.backends import estimate, noise, reference
from lightning_sp24.core import plan
from tests import oracle
from tests.released import cases, runs
from tests.released.cases import FOLDER, assert_close

RUNS = [
    (release, name, trainer)
    for release, named in cases.CHECKPOINTS.items()
    for name, case in named.items()
    for trainer in case.trainers
]
CALIBRATING = [run for run in RUNS if run[1].endswith("calibrating")]
MASKED_MLPS = [
    (release, name)
    for release, named in cases.CHECKPOINTS.items()
    for name, case in named.items()
    if case.saved_after == 10 and case.build in (runs.Model, cases.trained, cases.pruned)
]


def resumed(release, name, trainer, output):
    """The model at the end of the run, and the weights that the release ended with."""
    folder, case = FOLDER / release / name, cases.CHECKPOINTS[release][name]
    torch.manual_seed(1)  # the checkpoint has to supply the run's own seed
    for parameter in (model := case.build()).parameters():
        parameter.data.mul_(0.5)  # so a run that starts afresh ends elsewhere
    runs.TRAINERS[trainer](model, case.options, output, resume=folder)
    return model, torch.load(folder / "final_weights.pt")[trainer]


@pytest.fixture
def released_estimate(monkeypatch):
    """The releases kept one of each two tokens of the gradient. With their estimate and their
    random numbers, all else about a run can be compared exactly.
    """

    def one_of_two(matrix):
        (rows, cols), key = matrix.shape, noise.key(matrix.device)
        inner = noise._scramble(key ^ noise._scramble(key >> 32))
        outer, indices = noise._scramble(inner + (key >> 32)), torch.arange((rows + 3) // 4 * cols)
        words = noise._scramble(noise._scramble(indices + inner) ^ outer).view(-1, cols)
        key += 1
        uniform = (torch.stack((words & 0xFFFF, words >> 16), 1).flatten(0, 1) + 0.5) / 65536
        pairs = F.pad(matrix, (0, 0, 0, -rows % 4)).reshape(-1, 2, cols)
        total = pairs.abs().sum(1)
        is_first = (pairs[:, 1] == 0) | (uniform * total < pairs[:, 0].abs())
        kept = total.unsqueeze(1).copysign(pairs) * torch.stack((is_first, ~is_first), 1)
        return kept.flatten(0, 1)[:rows]

    def unrounded(matrix, _, scale):
        return matrix.float() / (1 if scale is None else scale)

    monkeypatch.setattr(estimate, "along_columns", one_of_two)
    monkeypatch.setattr(reference, "_as_ranked", unrounded)
    monkeypatch.setattr(plan, "_with_sparse_hidden_values", list)
    plan.cached_plan.cache_clear()
    yield
    plan.cached_plan.cache_clear()


@pytest.mark.usefixtures("released_estimate")
@pytest.mark.parametrize("run", [run for run in RUNS if run not in CALIBRATING], ids="-".join)
def test_a_checkpoint_continues_to_where_its_release_ended(run, tmp_path):
    model, expected = resumed(*run, tmp_path)
    assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("run", CALIBRATING, ids="-".join)
def test_a_calibration_ends_no_worse_than_in_its_release(run, tmp_path):
    """The solver is free to improve, so the weights may differ."""
    model, expected = resumed(*run, tmp_path)
    assert all(map(oracle.rows_are_24, cases.mlp_matrices(model)))
    loss = runs.loss(model)
    model.load_state_dict(expected)
    assert loss < 1.05 * runs.loss(model)


@pytest.mark.parametrize(("release", "name"), MASKED_MLPS)
def test_a_checkpoint_loads_plainly_as_a_24_model(release, name):
    folder, model = FOLDER / release / name, runs.Model()
    model.load_state_dict(load_file(folder / "checkpoint-10/model.safetensors"))
    module = runs.Module.load_from_checkpoint(folder / "lightning.ckpt", weights_only=True)
    for loaded in (model, module.model):
        assert all(map(oracle.rows_are_24, cases.mlp_matrices(loaded)))
