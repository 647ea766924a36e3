"""A program or a configuration that follows the newest release's docs still runs."""

import json
import sys

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from tests.released import interface, runs
from tests.released.cases import FOLDER, NEWEST, assert_close

RELEASED = json.loads((FOLDER / NEWEST / "interface.json").read_text())


def positional(signature):
    return [name for name, form in signature.items() if form.startswith("POSITIONAL")]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_has_gained_only_optional_parameters(name):
    then, now = RELEASED["signatures"][name], interface.signature(name)
    assert then.items() <= now.items()
    assert positional(now)[: len(positional(then))] == positional(then)
    added = [form for parameter, form in now.items() if parameter not in then]
    assert all("=" in form or form.startswith("VAR") for form in added)


def test_the_constants_and_classes_are_still_there():
    assert all(interface.find(name) is not None for name in interface.OTHER_NAMES)


def test_new_reports_have_the_fields_of_released_ones():
    _, then = torch.load(FOLDER / NEWEST / "reports.pt", weights_only=False)
    now = {kind: interface.read(kind, report) for kind, report in interface.reports().items()}
    assert now["conversion"] == then["conversion"]
    assert now["run"] == then["run"]
    assert now["summary"]["is_sparse"]
    assert now["pruning"]["pruned"] == then["pruning"]["pruned"]
    assert now["packing"]["packed"] == then["packing"]["packed"]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) <= set(interface.flags(command))


def test_a_lightning_cli_configuration(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train"])
    monkeypatch.chdir(tmp_path)
    cli = LightningCLI(runs.Module, args=["fit", f"--config={FOLDER / '6c134ae/config.yaml'}"])
    assert_close(cli.model.state_dict(), torch.load(FOLDER / "6c134ae/config.end"))
