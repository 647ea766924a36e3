import re

import peft
import pytest
import torch
import transformers

import classify
import demo
import finetune_huggingface
import finetune_lightning
import lora
import pretrain
from lightning_sp24 import Sparse24Warning
from tests import models
from tests.examples import samples

SCRIPTS = pytest.mark.parametrize(
    "script", [finetune_huggingface, finetune_lightning], ids=["huggingface", "lightning"]
)
RAN_SPARSE = r"selected: weight.* (native|reference|dense) +[1-9]"
SHORT = ["--steps=10", "--batch-size=8", "--sequence-length=32", "--learning-rate=3e-3"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return samples.write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def inputs(text):
    return [f"--model={samples.write_language_model(text.parent / 'model')}", f"--data={text}"]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    model, data = samples.write_encoder(folder / "model"), samples.write_labelled(folder / "a.csv")
    return [f"--model={model}", f"--data={data}", "--label-column=category"]


def held_out_scores(output):
    return [float(score) for score in re.findall(r"^ +(\d+\.\d+)  .*ing$", output, re.MULTILINE)]


def saved_weights(folder):
    return models.mlp_weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


def is_24(weight):
    return bool(((weight != 0).unflatten(1, (-1, 4)).sum(-1) <= 2).all())


def saved_patterns(folder):
    return set(map(is_24, saved_weights(folder).values()))


@SCRIPTS
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_finetuning(script, dense, inputs, tmp_path, capsys):
    script.main([*inputs, *SHORT, f"--output={tmp_path}", *["--dense"] * dense])
    output = capsys.readouterr().out
    before, after = held_out_scores(output)
    assert after < before - 0.1
    assert saved_patterns(tmp_path) == {not dense}
    assert ("sp24/kept_energy" in output) != dense
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a list")) == "a list"


@SCRIPTS
@pytest.mark.skipif(torch.cuda.is_available(), reason="the native backend can run here")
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


@pytest.mark.parametrize(("option", "ends_24"), [("--seed=1", False), ("--recipe=sparse", True)])
def test_pretraining(option, ends_24, text, tmp_path, capsys):
    sizes = ["--vocabulary=300", "--width=64", "--layers=1"]
    pretrain.main([f"--data={text}", f"--output={tmp_path}", *sizes, *SHORT, option])
    output = capsys.readouterr().out
    before, after = held_out_scores(output)
    assert after < before - 0.5
    assert re.search(RAN_SPARSE, output)
    assert saved_patterns(tmp_path) == {ends_24}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 300
    assert tokenizer.decode(tokenizer.encode("unseen: £5")) == "unseen: £5"


def test_classification(labelled, tmp_path, capsys):
    classify.main([*labelled, *SHORT, "--steps=60", f"--output={tmp_path}"])
    assert held_out_scores(capsys.readouterr().out) == [1.0]
    classifier = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    answers = classifier([f"where is my {word}" for word in samples.CLASSES])
    assert [answer["label"] for answer in answers] == list(samples.CLASSES.values())
    encoder = classifier.model.bert.encoder
    assert {is_24(weight) for weight in encoder.parameters() if weight.ndim == 2} == {True}
    assert not is_24(classifier.model.classifier.weight)


def test_a_language_model_without_a_padding_token_classifies(labelled, inputs, tmp_path, capsys):
    classify.main([*labelled, inputs[0], *SHORT, "--steps=30", f"--output={tmp_path}"])
    assert held_out_scores(capsys.readouterr().out) == [1.0]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--label-column=intent", "no header row.*'intent'"),
        ("--data=other.csv", "1 classes in 1 rows"),
        ("--validation=other.csv", r"labels that --data lacks: \['unheard of'\]"),
    ],
)
def test_unusable_labels_end_with_a_message(option, message, labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.csv").write_text("text,category\nmy card,unheard of\n")
    with pytest.raises(SystemExit, match=message):
        classify.main([*labelled, option])


def test_lora_on_a_finetuned_model(inputs, tmp_path, capsys):
    base, output = tmp_path / "base", tmp_path / "lora"
    finetune_huggingface.main([*inputs, *SHORT, f"--output={base}"])
    *_, finetuned = held_out_scores(capsys.readouterr().out)
    with pytest.warns(Sparse24Warning, match="dropped"):
        lora.main([*inputs, *SHORT, f"--model={base}", f"--output={output}"])
    printed = capsys.readouterr().out
    before, adapted, merged = held_out_scores(printed)
    assert before == finetuned
    assert max(adapted, merged) < before
    assert re.search(RAN_SPARSE, printed)
    for old, new in zip(saved_weights(base).values(), saved_weights(output).values(), strict=True):
        assert torch.equal(old == 0, new == 0)
        assert not torch.equal(old, new)
    assert peft.PeftConfig.from_pretrained(output / "adapters").base_model_name_or_path == str(base)


def test_lora_refuses_a_dense_base(inputs, tmp_path):
    with pytest.raises(SystemExit, match="needs weights that are already 2:4"):
        lora.main([*inputs, *SHORT, f"--output={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_the_demo_prunes_a_pretrained_model(tmp_path, capsys, monkeypatch):
    folder = samples.write_language_model(tmp_path / "pretrained")
    monkeypatch.setattr(demo, "download_pretrained", lambda: str(folder))
    demo.main(["--steps=4", f"--output={tmp_path}"])
    output = capsys.readouterr().out
    dense, _, trained = held_out_scores(output)
    assert trained < dense
    assert "3 of 8 linear layers are packed" in output
    assert re.search(rf"writes: .{demo.PROMPT}..", output)
    assert saved_patterns(tmp_path / "model") == {True}


def test_the_demo_trains_from_scratch_when_the_hub_is_out_of_reach(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    demo.main(["--steps=4", f"--output={tmp_path}"])
    output = capsys.readouterr().out
    assert "from scratch" in output
    dense, _, trained = held_out_scores(output)
    assert trained < dense
    assert re.search(RAN_SPARSE, output)
    assert saved_patterns(tmp_path / "model") == {True}
