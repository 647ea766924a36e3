import pytest
import torch

from lightning_sp24.cli import main
from lightning_sp24.cli.estimate import layer_shapes
from tests import models


@pytest.fixture
def folder(tmp_path):
    models.llama().config.save_pretrained(tmp_path)
    return str(tmp_path)


def test_shapes_are_counted_for_each_selection():
    mlp = {(32, 128, True): 2, (128, 32, True): 2}
    attention = {(32, 96, True): 2, (32, 32, True): 2}
    assert layer_shapes(models.gpt2()) == {"auto": mlp, "all": mlp | attention}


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
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("layers=")]
    assert len(rows) == (8 if torch.cuda.get_device_capability()[0] == 9 else 4)
    assert all(row.endswith("x") for row in rows)
