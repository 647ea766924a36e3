"""Packed model folders, and loading them with transformers."""

import copy
import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.quantizers import auto

import lightning_sp24.huggingface  # noqa: F401
from lightning_sp24 import (
    Sparse24Warning,
    cli,
    load_packed,
    pack_for_inference,
    restore,
    save_packed,
)
from lightning_sp24.serving import packed_folder, packed_format
from tests import models, oracle
from tests.examples import samples
from tests.mixtures import pruned_by_magnitude, wide_mixture
from tests.serving.test_packed import t5
from tests.serving.test_packed_file import IDS, bert, on_meta, packed_names, pruned

pytestmark = pytest.mark.filterwarnings("ignore:.*padded to multiples of 64")
BUILDERS = {
    "llama": lambda: pruned(models.llama(mlp_bias=True)),
    "gpt2": lambda: pruned(models.gpt2()),
    "bert": lambda: pruned(bert()),
    "t5": lambda: pruned(t5()),
    "mixtral": lambda: pruned_by_magnitude(wide_mixture("mixtral").bfloat16()).eval(),
    "gpt_oss": lambda: pruned_by_magnitude(wide_mixture("gpt_oss").bfloat16()).eval(),
}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def saved(tmp_path):
    """An ordinary 2:4 model, of which `tmp_path` is the packed folder."""
    save_packed(model := pruned(models.llama()), tmp_path)
    return model


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(packed_folder, "SHARD_BYTES", 8000)


@pytest.mark.parametrize("family", BUILDERS)
@pytest.mark.usefixtures("small_shards")
def test_from_pretrained_gives_the_saved_model_packed(family, device, tmp_path):
    model = BUILDERS[family]()
    model.save_pretrained(tmp_path / "plain")
    wanted = type(model).from_pretrained(tmp_path / "plain", device_map=device)
    (folder := tmp_path / "packed").mkdir()
    save_packed(model, folder)
    found, report = type(model).from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(report.values())
    pack_for_inference(packed := copy.deepcopy(wanted))
    assert packed_names(found) == packed_names(packed)
    inputs = dict.fromkeys(["input_ids", "labels"], IDS.to(device))
    assert found(**inputs).logits.equal(packed(**inputs).logits)
    restore(found)
    oracle.assert_same(list(found.parameters()), list(wanted.parameters()))


def test_the_dense_model_is_never_built(tmp_path):
    model = pruned(models.llama(hidden_size=128, intermediate_size=128, num_hidden_layers=6))
    save_packed(model, tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        AutoModelForCausalLM.from_pretrained(tmp_path)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    mapped = (tmp_path / packed_format.FILE_NAME).stat().st_size
    peak = held[held.abs() != mapped].cumsum(0).max()
    assert 0.5 < peak / sum(weight.nbytes for weight in model.parameters()) < 0.8


def test_without_the_import_loading_fails_and_names_it(saved, tmp_path, monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "lightning_sp24")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "lightning_sp24")
    with pytest.raises(ValueError, match=r"import lightning_sp24\.huggingface"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_head_may_be_dropped_or_added(saved, tmp_path):
    body = transformers.AutoModel.from_pretrained(tmp_path)
    oracle.assert_same(body.state_dict(), saved.model.state_dict())
    save_packed(body, tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    oracle.assert_same(classifier.model.state_dict(), saved.model.state_dict())
    assert len(packed_names(classifier)) == 14


def test_ties_that_the_configuration_lacks_keep_their_values(tmp_path):
    model = pruned(models.llama(tie_word_embeddings=False))
    model.lm_head.weight = model.model.embed_tokens.weight
    save_packed(model, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    oracle.assert_same(loaded.state_dict(), model.state_dict())


def test_other_dtypes(saved, tmp_path):
    halved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    oracle.assert_same(halved.state_dict(), copy.deepcopy(saved).half().state_dict())
    assert len(packed_names(halved)) == 14
    with pytest.warns(Sparse24Warning, match="loaded dense"):
        wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    oracle.assert_same(wide.state_dict(), saved.float().state_dict())


def test_t5_keeps_its_fp32_layers_in_fp16(tmp_path):
    (model := pruned(t5(), torch.float32)).save_pretrained(tmp_path / "plain")
    save_packed(model, tmp_path)
    wanted = type(model).from_pretrained(tmp_path / "plain", dtype=torch.float16)
    with pytest.warns(Sparse24Warning, match=r"wo \(torch.float32"):
        found = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    oracle.assert_same(found.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_model_that_is_spread_over_devices(family, tmp_path):
    """Two spellings of the CPU are enough for accelerate to hook every module."""
    save_packed(BUILDERS[family](), tmp_path)
    places = {"model": torch.device("cpu"), "lm_head": "cpu"}
    spread = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places)
    assert any("_hf_hook" in vars(module) for module in spread.model.layers[0].mlp.children())
    whole = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    assert spread(IDS).logits.equal(whole.cpu()(IDS).logits)


def test_what_cannot_be_loaded_is_refused(saved, tmp_path):
    for options, message in [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "cannot be offloaded"),
        ({"device_map": "auto", "max_memory": {"cpu": 10_000}}, "cannot be offloaded"),
        ({"intermediate_size": 8}, "configuration that it was saved with"),
    ]:
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    file = tmp_path / packed_format.FILE_NAME
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="fails its checksum"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_save_pretrained_then_writes_an_ordinary_model(saved, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    blank = on_meta(lambda: AutoModelForCausalLM.from_config(config))
    for model in (AutoModelForCausalLM.from_pretrained(tmp_path), load_packed(blank, tmp_path)):
        model.save_pretrained(tmp_path / "plain")
        assert "sp24" not in (tmp_path / "plain/config.json").read_text()
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
        oracle.assert_same(plain.state_dict(), saved.state_dict())
    with pytest.raises(FileExistsError, match=r"holds model\.safetensors"):
        save_packed(saved, tmp_path / "plain")


def test_pipeline(tmp_path):
    source = samples.write_language_model(tmp_path / "source")
    model = pruned(AutoModelForCausalLM.from_pretrained(source))
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    save_packed(model, tmp_path)
    generator = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    assert len(packed_names(generator.model)) == 7
    options = {"max_new_tokens": 3, "do_sample": False}
    (answer,) = generator("where is", return_tensors=True, **options)
    prompt = torch.tensor([answer["generated_token_ids"][:-3]])
    assert answer["generated_token_ids"] == model.generate(prompt, **options)[0].tolist()


def test_an_adapter_trains_on_it_and_loads_with_it(saved, tmp_path_factory, tmp_path):
    base, out = AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path_factory.mktemp("adapter")
    before = base(IDS).logits
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    models.hf_trainer(adapted, [], out, max_steps=2, learning_rate=0.1).train()
    adapted.save_pretrained(out)
    wanted = adapted.eval()(IDS).logits
    assert (wanted - before).norm() > 0.2 * before.norm()
    for load in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert (load.from_pretrained(out)(IDS).logits - wanted).norm() < 0.03 * wanted.norm()
    with pytest.raises(ValueError, match="cannot hold adapters"):
        save_packed(base, out)


def test_shards_replace_a_file_and_open_by_its_name(saved, tmp_path, request, capsys):
    (tmp_path / "README.md").write_text("Edited.")
    request.getfixturevalue("small_shards")
    save_packed(model := pruned(models.llama()), tmp_path)
    assert "model.sp24-00002.safetensors" in names_in(tmp_path)
    assert packed_format.FILE_NAME not in names_in(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Edited."
    for path in (tmp_path, tmp_path / packed_format.FILE_NAME):
        loaded = load_packed(on_meta(models.llama), path)
        oracle.assert_same(loaded.state_dict(), model.state_dict())
    assert cli.main(["inspect", str(tmp_path)]) == 0
    assert "14 of 16 matrices are 2:4" in capsys.readouterr().out


@pytest.mark.usefixtures("small_shards")
def test_shards_of_two_saves_do_not_mix(saved, tmp_path):
    earlier = (shard := tmp_path / "model.sp24-00002.safetensors").read_bytes()
    save_packed(pruned(models.llama()), tmp_path)
    shard.write_bytes(earlier)
    with pytest.raises(ValueError, match=r"00002.* from another save"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_save_that_fails_leaves_the_folder_as_it_was(saved, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="No weight is 2:4"):
        save_packed(models.llama(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_model_cards_code_loads_it(saved, tmp_path):
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    code = (tmp_path / "README.md").read_text().split("```")[1].removeprefix("python")
    exec(code.replace("path/to/this/folder", str(tmp_path)), variables := {})
    oracle.assert_same(variables["model"].cpu().state_dict(), saved.state_dict())
