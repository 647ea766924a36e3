"""`python -m lightning_sp24 prune`, from a model folder to a model folder."""

import json
import re

import pytest
import torch
import transformers

import lightning_sp24.huggingface  # noqa: F401
from lightning_sp24 import cli, load_packed, pack_for_inference, restore
from lightning_sp24.cli import _pretrained
from tests import models, oracle
from tests.callbacks.test_prune import t5
from tests.examples import samples
from tests.pruning.conftest import quick_solvers  # noqa: F401
from tests.recovery.test_recovery import interrupt_after

pytestmark = pytest.mark.usefixtures("quick_solvers")
TEXTS = [f"where is my card, number {n}" for n in range(40)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return samples.write_language_model(tmp_path_factory.mktemp("source"))


def run(model, out, *options):
    return cli.main(["prune", str(model), "--out", str(out), "--tokens=128", *map(str, options)])


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_a_model_is_pruned_on_its_own_text(source, device, tmp_path, capsys):
    out = tmp_path / "new/out"
    assert run(source, out, "--device", device) == 0
    assert "held-out loss" in capsys.readouterr().out
    dense, pruned = weights(source), weights(out)
    for name, weight in pruned.items():
        assert oracle.rows_are_24(weight) if ".mlp." in name else weight.equal(dense[name])
    assert transformers.AutoTokenizer.from_pretrained(out).encode("card")
    assert [*out.parent.iterdir()] == [out]


def test_a_packed_folder_loads_and_generates(source, tmp_path):
    assert run(source, tmp_path, "--packed", "--layers", "all") == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    load_packed(model, tmp_path / "model.sp24.safetensors")
    assert repr(model).count("2:4 packed") == 7
    ids = model.generate(torch.tensor([[1, 2]]), min_new_tokens=3, max_new_tokens=3)
    assert ids.shape == (1, 5)


def test_fp8_writes_what_packing_in_fp8_gives(source, tmp_path):
    assert run(source, tmp_path / "16", "--packed") == run(source, tmp_path / "8", "--fp8") == 0
    wanted, found = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / bits) for bits in ("16", "8")
    )
    restore(wanted)
    pack_for_inference(wanted, fp8=True)
    assert repr(found).count("2:4 packed in FP8") == 3
    oracle.assert_same(found.state_dict(), wanted.state_dict())


@pytest.mark.filterwarnings("ignore:Recovery has made")
@pytest.mark.parametrize("text", ["sampled", "given", "both"])
def test_recovery_goes_on_after_an_interruption(text, source, tmp_path, monkeypatch, capsys):
    (data := tmp_path / "data.txt").write_text("\n".join(TEXTS))
    options = ["--recover-tokens=600", *["--data", data] * (text != "sampled")]
    options += ["--sampled-tokens=64"] * (text == "both")
    interrupt_after(2, monkeypatch)
    assert run(source, tmp_path / "out", *options) == 130
    assert run(source, tmp_path / "out", *options) == 0
    printed = capsys.readouterr().out
    *_, loss, size = printed.splitlines()
    assert "from a checkpoint" in printed
    assert re.fullmatch(r"held-out loss: \S+ before, \S+ after recovering on 6\d\d .*", loss)
    assert re.fullmatch(r"size: \S+ MB before, \S+ MB after", size)
    assert oracle.rows_are_24(weights(tmp_path / "out")["model.layers.0.mlp.up_proj.weight"])
    assert {path.name for path in tmp_path.iterdir()} == {"data.txt", "out"}


def test_each_kind_of_data_file_gives_the_same_model(source, tmp_path):
    files = {
        "a.txt": ("\ufeff" + "\r\n".join(TEXTS)),
        "b.csv": "\n".join(["id;text", *(f"1;{text}" for text in TEXTS)]),
        "c.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
        assert run(source, tmp_path / name[0], "--data", tmp_path / name) == 0
        oracle.assert_same(weights(tmp_path / name[0]), weights(tmp_path / "a"))


def test_an_encoder_needs_data_and_gets_its_special_tokens(tmp_path, capsys):
    source, data = samples.write_encoder(tmp_path / "bert"), tmp_path / "data.txt"
    data.write_text("\n".join(TEXTS))
    assert run(source, tmp_path / "out") == 1
    assert "cannot sample its own text" in capsys.readouterr().err
    assert run(source, tmp_path / "out", "--data", data) == 0
    model = transformers.BertModel.from_pretrained(tmp_path / "out")
    assert oracle.rows_are_24(model.encoder.layer[0].output.dense.weight)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = _pretrained.encode(TEXTS, tokenizer, 128, 10)
    assert rows.shape == (16, 10)
    assert rows[:, [0, -1]].tolist() == 16 * [[tokenizer.cls_token_id, tokenizer.sep_token_id]]


def test_an_encoder_and_a_decoder_are_pruned_on_text(source, tmp_path):
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(source), tmp_path / "t5"
    (model := t5()).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    (data := tmp_path / "data.txt").write_text("\n".join(TEXTS))
    assert run(folder, tmp_path / "out", "--data", data) == 0
    pruned = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "out").state_dict()
    assert [oracle.rows_are_24(x) for name, x in pruned.items() if "Dense" in name] == [True] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "."], "not an empty folder"),
        (["--out", "short.txt/out"], "cannot be written"),
        (["--data", "absent.txt"], "is missing"),
        (["--data", "short.txt"], "Give more text"),
        (["--tokens", "10000000"], "must be between"),
        (["--sequence-length", "1000000"], "tokens at most"),
        (["--recover-tokens", "-1"], "0 or more"),
        (["--recover-tokens", "9", "--sequence-length", "1000000"], "tokens at most"),
        (["--device", "gpu"], "cannot be used"),
        (["--layers", "fc"], "matches no linear layer"),
    ],
)
def test_bad_options_are_refused(options, message, source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("card")
    assert run(source, "out", *options) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]


def test_bad_models_are_refused(tmp_path, capsys):
    def refusal(folder):
        assert run(folder, tmp_path / "out") == 1
        return capsys.readouterr().err

    folder = tmp_path / "model"
    assert "is not a folder" in refusal(folder)
    (model := models.llama()).save_pretrained(folder)
    model.config.num_hidden_layers = 3
    model.config.save_pretrained(folder)
    assert "lacks weights" in refusal(folder)
    (folder / "model.safetensors").write_bytes(b"damaged")
    assert "cannot be loaded" in refusal(folder)
    transformers.WhisperConfig(architectures=["WhisperModel"]).save_pretrained(folder)
    assert "more than text alone" in refusal(folder)


@pytest.mark.parametrize(
    ("error", "status"), [(OSError("No space left"), 1), (KeyboardInterrupt, 130)]
)
def test_a_failed_write_leaves_no_folder(error, status, source, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fail)
    assert run(source, tmp_path / "out") == status
    assert not [*tmp_path.iterdir()]
