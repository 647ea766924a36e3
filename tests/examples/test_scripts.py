import re

import pytest
import torch
import transformers

import demo
import finetune_huggingface
import finetune_lightning
from tests import models, oracle

SCRIPTS = pytest.mark.parametrize(
    "script", [finetune_huggingface, finetune_lightning], ids=["huggingface", "lightning"]
)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    text = folder / "text.txt"
    demo.write_documentation(text)
    text.write_text(text.read_text("utf-8")[:20_000], "utf-8")
    return [f"--model={demo.write_untrained(folder / 'model', text)}", f"--data={text}"]


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"^ +(\d+\.\d+)  .*training$", output, re.MULTILINE)]


def saved_patterns(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {oracle.is_24_both_ways(weight) for weight in models.mlp_weights(model).values()}


@SCRIPTS
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_finetuning(script, dense, inputs, tmp_path, capsys):
    short = ["--steps=10", "--sequence-length=32", "--learning-rate=3e-3", f"--output={tmp_path}"]
    script.main([*inputs, *short, *["--dense"] * dense])
    output = capsys.readouterr().out
    before, after = held_out_losses(output)
    assert after < before - 0.1
    assert saved_patterns(tmp_path) == {not dense}
    assert ("sp24/kept_energy" in output) != dense
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a list")) == "a list"


@SCRIPTS
@pytest.mark.skipif(torch.cuda.is_available(), reason="the native back end can run here")
def test_the_backend_switch_reaches_the_callback(script, inputs, tmp_path):
    with pytest.raises(RuntimeError, match="backend='native' cannot run"):
        script.main([*inputs, "--backend=native", "--sequence-length=32", f"--output={tmp_path}"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data=absent.txt", "absent.txt is missing"),
        ("--model=./absent", "absent is not a folder"),
        ("--model=weights-only", "has no tokenizer"),
        ("--sequence-length=100000", "takes 2048 tokens at most"),
        ("--validation=short.txt", "0 validation sequences"),
    ],
)
def test_unusable_input_ends_with_a_message(option, message, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("One line.")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=2048)
    transformers.GPT2LMHeadModel(config).save_pretrained("weights-only")
    with pytest.raises(SystemExit, match=message):
        finetune_huggingface.main([*inputs, "--sequence-length=2048", option])


def test_the_demo_trains_from_scratch_when_the_hub_is_out_of_reach(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    demo.main(["--steps=4", f"--output={tmp_path}"])
    output = capsys.readouterr().out
    assert "from scratch" in output
    dense, _, trained = held_out_losses(output)
    assert trained < dense
    assert re.search(r"2:4 weight +(native|reference|dense) +[1-9]", output)
    assert saved_patterns(tmp_path / "model") == {True}
