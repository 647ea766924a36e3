import sys
from multiprocessing import spawn

import pytest
import torch
import transformers

from lightning_sp24 import backends, cli


def test_help_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "inspect Say which tensors" in text
    assert "info Show the GPU" in text
    assert "_weights" not in text


@pytest.mark.filterwarnings("error:The state dict")
def test_info_passes_its_self_check(capsys):
    assert cli.main(["info"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    has_kernels = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    assert f"backend {'native' if has_kernels else 'reference, no speed-up'}" in text
    assert "self-check passed" in text


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_info_notices_a_wrong_gemm(factor, capsys, monkeypatch):
    for backend in backends.BACKENDS.values():
        monkeypatch.setattr(backend, "matmul", lambda *a, right=backend.matmul: right(*a) * factor)
    assert cli.main(["info"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_run_starts_another_packages_command_with_packed_folders_known(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", "accelerate", "launch", "--help"])
    assert "--num_processes" in capsys.readouterr().out
    assert "lightning_sp24" in transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING
    assert spawn.get_preparation_data("")["init_main_from_name"] == "lightning_sp24.huggingface"
    assert cli.main(["run", "absent"]) == 1
    assert "has the command absent" in capsys.readouterr().err
