import argparse
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from lightning_sp24 import Sparse24Callback, cli, convert, restore
from lightning_sp24.cli import _weights
from tests import models, oracle


@pytest.fixture
def patterns(capsys):
    """Runs the command, and returns each tensor's pattern."""

    def run(path):
        capsys.readouterr()
        assert cli.main(["inspect", "--all", str(path)]) == 0
        rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[2:]]
        return {row[0]: row[3] for row in rows}

    return run


@pytest.fixture
def error(capsys):
    def run(path):
        assert cli.main(["inspect", str(path)]) == 1
        return capsys.readouterr().err

    return run


def pruned(model, layers="auto", pattern="transposable"):
    names = [f"{layer.name}.weight" for layer in convert(model, layers, pattern=pattern).converted]
    restore(model)
    return dict.fromkeys(names, "row-wise" if pattern == "rowwise" else pattern)


def not_dense(found):
    return {name: pattern for name, pattern in found.items() if pattern != "dense"}


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_each_pattern_is_told_apart(name, tmp_path, patterns, monkeypatch):
    monkeypatch.setattr("lightning_sp24.cli.inspect._ENTRIES_AT_ONCE", 200)  # several strips
    w = torch.randn(22, 38)
    both, rows = w * oracle.optimal_mask(w), w * oracle.rowwise_mask(w)
    spoiled = both.clone()
    spoiled[16:20, 32:36] = torch.nan
    cases = {
        "both": (both.bfloat16(), "transposable"),
        "rows": (rows, "row-wise"),
        "fp8": (rows.to(torch.float8_e4m3fn), "row-wise"),
        "int8": (rows.sign().to(torch.int8), "row-wise"),
        "experts": (torch.stack((both, rows)), "row-wise"),
        "columns": (rows.t().contiguous(), "column-wise only"),
        "half_zeros": (w * (torch.rand_like(w) < 0.5), "dense"),
        "one_bad_tile": (spoiled, "dense"),
        "two_classes": (torch.randn(2, 16), "dense"),
        "two_inputs": (torch.randn(16, 2), "dense"),
        "zeros": (torch.zeros(8, 8), "all zeros"),
        "packed": (torch.zeros(8, 8, dtype=torch.int32), "not examined: torch.int32"),
    }
    tensors = {key: tensor for key, (tensor, _) in cases.items()} | {"vector": torch.zeros(8)}
    (torch.save if name == "w.pt" else save_file)(tensors, tmp_path / name)
    assert patterns(tmp_path / name) == {key: pattern for key, (_, pattern) in cases.items()}


@pytest.mark.parametrize("make", [models.llama, models.gpt2])
@pytest.mark.parametrize("pattern", ["transposable", "rowwise"])
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_model_folders(make, pattern, shard_size, tmp_path, patterns):
    model = make()
    expected = pruned(model, "all", pattern)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == "20KB")
    assert not_dense(patterns(tmp_path)) == expected


def test_conv1d_pruned_along_its_stored_rows_does_not_count(tmp_path, patterns):
    model = models.gpt2()
    square = model.transformer.h[0].attn.c_proj.weight
    square.data *= oracle.rowwise_mask(square)
    model.save_pretrained(tmp_path)
    assert patterns(tmp_path)["transformer.h.0.attn.c_proj.weight"] == "column-wise only"


def test_the_summary_and_grouped_rows(tmp_path, capsys):
    model = models.llama()
    pruned(model)
    model.save_pretrained(tmp_path)
    cli.main(["inspect", str(tmp_path)])
    summary, *rows = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert (
        f"6 of 16 matrices are 2:4, holding {6 * 32 * 80 / model.num_parameters():.1%}" in summary
    )
    assert "model.layers.*.mlp.up_proj.weight 2 80 x 32 transposable 50.0%" in rows


def test_a_lightning_checkpoint_with_objects_among_its_hyperparameters(tmp_path, patterns):
    module = models.LanguageModule(models.llama())
    module.hparams.update(folder=Path("data"), options=argparse.Namespace(rate=0.1))
    trainer = models.lightning_trainer([Sparse24Callback()], max_steps=2)
    trainer.fit(module, models.loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(tmp_path / "last.ckpt", weights_only=True)
    expected = {f"{name}.weight": "transposable" for name in models.mlp_weights(module)}
    assert not_dense(patterns(tmp_path / "last.ckpt")) == expected


def test_a_hand_written_checkpoint_is_read_without_its_optimizer(tmp_path, patterns):
    model = models.mlp()
    optimizer = models.adamw(model.parameters())
    model(torch.randn(2, 16)).sum().backward()
    optimizer.step()
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run.pth")
    assert list(patterns(tmp_path / "run.pth")) == ["net.0.weight", "net.2.weight"]


@pytest.mark.parametrize(("function", "status"), [(shutil.copy, 0), (Path.rename, 1)])
def test_code_in_a_checkpoint_is_skipped_or_refused_but_not_run(function, status, tmp_path):
    source, marker, file = tmp_path / "source", tmp_path / "marker", tmp_path / "w.pt"
    source.touch()

    class MakesMarker:
        def __reduce__(self):
            return function, (source, marker)

    torch.save({"weight": torch.ones(4, 4), "extra": MakesMarker()}, file)
    assert cli.main(["inspect", str(file)]) == status
    assert not marker.exists()
    torch.load(file, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("length", [0, 5, -40])
def test_a_truncated_file(name, length, tmp_path, error):
    file = tmp_path / name
    (torch.save if file.suffix == ".pt" else save_file)({"weight": torch.ones(8, 8)}, file)
    file.write_bytes(file.read_bytes()[:length])
    assert f"{file} is damaged" in error(file)


def test_the_old_torch_format_is_refused(tmp_path, error):
    torch.save(torch.ones(4, 4), tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    assert "before torch 1.6" in error(tmp_path / "w.pt")


def test_paths_that_hold_no_weights(tmp_path, error):
    assert "does not exist" in error(tmp_path / "absent")
    assert "Is it a model folder?" in error(tmp_path)
    torch.save(models.mlp(), tmp_path / "whole.pt")
    assert "Name one of its files: whole.pt" in error(tmp_path)
    assert "state_dict()" in error(tmp_path / "whole.pt")


def test_a_missing_shard(tmp_path, error):
    models.llama().save_pretrained(tmp_path, max_shard_size="20KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert f"missing: {shard.name}" in error(tmp_path)


@pytest.fixture
def openings(monkeypatch):
    """Grows by one whenever a safetensors header is parsed."""
    files = []
    monkeypatch.setattr(_weights, "safe_open", lambda *a: files.append(a[0]) or safe_open(*a))
    return files


def test_a_header_is_not_parsed_for_every_tensor(tmp_path, patterns, openings):
    for shard in (0, 1):  # whose names interleave
        tensors = {f"{index}.weight": torch.ones(4, 4) for index in range(shard, 200, 2)}
        save_file(tensors, tmp_path / f"{shard}.safetensors")
    assert list(patterns(tmp_path)) == [f"{index}.weight" for index in range(200)]
    assert len(openings) == 2


def test_a_large_file_is_let_go_of_as_it_is_read(tmp_path, patterns, openings, monkeypatch):
    monkeypatch.setattr(_weights, "_BYTES_PER_OPENING", 10 * 64 - 1)
    save_file({str(index): torch.ones(4, 4) for index in range(50)}, tmp_path / "w.safetensors")
    assert len(patterns(tmp_path)) == 50
    assert len(openings) == 5


@pytest.mark.parametrize("depth", [1000, 100_000])
def test_a_deeply_nested_index(depth, tmp_path, error):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map":' * depth + "{}" + "}" * depth)
    assert f"{index} is damaged" in error(tmp_path)


def wrapped(times, keys):
    content = {"weight": torch.ones(4, 4)}
    for _ in range(times):
        content = dict.fromkeys(keys, content)
    return content


def cyclic():
    content = wrapped(1, "a")
    content["a"]["back"] = content
    return content


@pytest.mark.parametrize(
    "make",
    [cyclic, lambda: wrapped(150, "a"), lambda: wrapped(60, "ab")],
    ids=["cycle", "deep", "doubling"],
)
def test_a_torch_file_without_end(make, tmp_path, error):
    torch.save(make(), tmp_path / "w.pt")
    assert "nest or recur without end" in error(tmp_path / "w.pt")


def test_a_state_dict_saved_under_two_names(tmp_path, patterns):
    torch.save(wrapped(1, ["best", "last"]), tmp_path / "w.pt")
    assert list(patterns(tmp_path / "w.pt")) == ["best.weight", "last.weight"]
