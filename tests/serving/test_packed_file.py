"""`save_packed` and `load_packed`, against a reader that is written from the documented layout."""

import copy
import json
import zlib

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_sp24 import (
    Sparse24Warning,
    cli,
    convert,
    load_packed,
    pack_for_inference,
    restore,
    save_packed,
)
from lightning_sp24.serving import packed_format
from lightning_sp24.serving.packed import PackedLayer
from tests import models, oracle

IDS = torch.arange(12).view(2, 6)
EXACTLY = {"rtol": 0, "atol": 0, "check_device": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*padded to multiples of 64")


def pruned(model, dtype=torch.bfloat16):
    convert(model, "all", pattern="rowwise")
    restore(model)
    return model.to(dtype).eval()


def on_meta(make):
    with torch.device("meta"):
        return make()


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return transformers.BertForMaskedLM(config)


def packed_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, PackedLayer)}


def index_of(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["lightning_sp24"])


def read_by_the_manual(file, name):
    tensors, entry = load_file(file), index_of(file)["matrices"][name]
    values, positions = tensors[f"{name}:values"], tensors[f"{name}:positions"].tolist()
    matrix = values.new_zeros(entry["outputs"], 2 * values.shape[1])
    for n, value in enumerate(values.flatten()):
        matrix.view(-1)[n // 2 * 4 + (positions[n // 4] >> 2 * (n % 4) & 3)] = value
    return matrix[:, : entry["inputs"]]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.sp24.safetensors"


@pytest.mark.parametrize("make", [models.llama, models.gpt2, bert])
@pytest.mark.parametrize("is_meta", [False, True])
def test_a_loaded_model_is_the_saved_one_packed(make, is_meta, device, file):
    model = pruned(make()).to(device)
    save_packed(model, file)
    assert not packed_names(model)
    loaded = load_packed(on_meta(make) if is_meta else make().to(device), str(file)).to(device)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **EXACTLY)
    assert set(pack_for_inference(model).packed) == packed_names(loaded)
    assert loaded(IDS.to(device)).logits.equal(model(IDS.to(device)).logits)
    is_tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings

    saved = load_file(file)
    save_packed(loaded, file.with_name("again"))
    oracle.assert_same(load_file(file.with_name("again")), saved)


@given(
    st.integers(1, 9),
    st.integers(3, 21),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.floats(0, 1),
    st.integers(0, 999),
)
def test_every_number_returns_bit_for_bit(tmp_path_factory, rows, cols, dtype, density, seed):
    torch.manual_seed(seed)
    bits = torch.randint(-(2**15) + 1, 2**15, (rows, cols), dtype=torch.int16)
    bits *= ~bits.view(dtype).isnan()
    bits *= oracle.rowwise_mask(torch.rand(rows, cols)) & (torch.rand(rows, cols) < density)
    layer, file = nn.Linear(cols, rows, dtype=dtype), tmp_path_factory.getbasetemp() / "bits"
    layer.weight.data = bits.view(dtype)
    save_packed(layer, file)
    assert read_by_the_manual(file, "weight").view(torch.int16).equal(bits)
    loaded = load_packed(nn.Linear(cols, rows, device="meta"), file)
    assert loaded.state_dict()["weight"].view(torch.int16).equal(bits)


def test_a_file_that_is_written_by_the_manual_loads(file):
    """Version 1, for good."""
    tensors = {
        "weight:values": torch.tensor([[1.0, 2, 3, 4, 5, 0]], dtype=torch.float16),
        "weight:positions": torch.tensor([0b1001_1100, 0b0100], dtype=torch.uint8),
    }
    index = {
        "version": 1,
        "matrices": {"weight": {"outputs": 1, "inputs": 9, "transposed": False}},
        "aliases": {},
        "derived": [],
        "crc32": {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in tensors.items()},
    }
    save_file(tensors, file, {"lightning_sp24": json.dumps(index)})
    loaded = load_packed(nn.Linear(9, 1, bias=False), file)
    assert loaded.state_dict()["weight"].tolist() == [[1, 0, 0, 2, 0, 3, 4, 0, 5]]


def test_the_index_has_the_documented_checksum(file):
    save_packed(pruned(models.gpt2()), file)
    index, tensors = index_of(file), load_file(file)
    layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    stored = index.pop("index_crc32")
    assert stored == zlib.crc32(json.dumps([index, layout], sort_keys=True).encode())


def test_the_whole_file_takes_57_percent(file):
    model = pruned(models.mlp(256, 1000))
    save_packed(model, file)
    assert file.stat().st_size <= 0.57 * sum(weight.nbytes for weight in model.parameters())
    (plain := file.with_name("plain")).touch()
    assert file.stat().st_mode == plain.stat().st_mode


def test_loading_holds_one_dense_weight_at_a_time(file):
    def deep():
        return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(64)))

    model = deep().bfloat16()
    for layer in model:
        layer.weight.data[:, ::2] = 0
    save_packed(model, file)
    with torch.profiler.profile(profile_memory=True) as profile:
        load_packed(on_meta(deep), file)
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    held = torch.tensor(
        [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    )
    peak = held[held.abs() != file.stat().st_size].cumsum(0).max()  # without the mapped file
    assert 0.56 < peak / (64 * model[0].weight.nbytes) < 0.75


def test_fp32_is_stored_exactly_and_packed_only_on_request(file):
    model = pruned(models.llama(), torch.float32)
    save_packed(model, file)
    with pytest.warns(Sparse24Warning, match="loaded dense"):
        loaded = load_packed(on_meta(models.llama), file)
    oracle.assert_same(loaded.state_dict(), model.state_dict())
    loaded = load_packed(on_meta(models.llama).bfloat16(), file)
    assert len(packed_names(loaded)) == 14
    oracle.assert_same(loaded.state_dict(), model.bfloat16().state_dict())


def test_a_converted_model_is_saved_masked_and_left_alone(file):
    model = models.mlp().bfloat16()
    dense = copy.deepcopy(model.state_dict())
    convert(model, pattern="rowwise")
    save_packed(torch.compile(model, backend="eager"), file)
    assert model[0].weight.equal(dense["0.weight"])
    loaded = load_packed(models.mlp(), file).state_dict()["0.weight"]
    assert loaded.equal(dense["0.weight"] * oracle.rowwise_mask(dense["0.weight"]))


def test_layers_that_were_left_unpacked_stay_so(file):
    pack_for_inference(model := pruned(models.llama()), exclude="*.self_attn")
    save_packed(model, file)
    assert packed_names(load_packed(models.llama(), file)) == packed_names(model)


def test_a_layer_with_two_names_and_views_of_one_tensor(file):
    def make():
        model = nn.Sequential(layer := nn.Linear(8, 8), nn.BatchNorm1d(8), layer)
        model[1].running_mean, model[1].running_var = torch.rand(9).unfold(0, 8, 1)
        return model

    (model := make().bfloat16())[0].weight.data[:, ::2] = 0
    model[1].running_var = model[1].running_mean[:]
    save_packed(model, file)
    oracle.assert_same(load_packed(on_meta(make), file).state_dict(), model.state_dict())


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def edited(change):
    def edit(file):
        tensors, index = copy.deepcopy(load_file(file)), index_of(file)
        change(tensors, index)
        save_file(tensors, file, {"lightning_sp24": json.dumps(index)})

    return edit


def reinterpret_bias(tensors, index):
    tensors["0.bias"] = tensors["0.bias"].view(torch.float16)


def equal_positions(tensors, index):
    index["crc32"]["2.weight:positions"] = zlib.crc32(tensors["2.weight:positions"].zero_().numpy())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "damaged: .* fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged: it is cut short"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save({}, path), "is not safetensors"),
        (lambda path: save_file(models.mlp().state_dict(), path), "not written by save_packed"),
        (lambda path: save_file({}, path, {"lightning_sp24": "[1"}), "index cannot be read"),
        (edited(lambda _, index: index.update(version=4)), "version 4 .* Upgrade"),
        (edited(lambda _, index: index.pop("aliases")), "index cannot be read"),
        (edited(lambda _, index: index["aliases"].update(a="b")), "tied to"),
        (edited(lambda _, index: index["matrices"]["0.weight"].update(inputs=4)), "the shape"),
        (edited(lambda tensors, _: tensors.pop("0.bias")), "not those that its index lists"),
        (edited(equal_positions), "do not ascend"),
        (edited(lambda _, index: index["derived"].append("0.bias")), "index fails its checksum"),
        (edited(reinterpret_bias), "index fails its checksum"),
        (lambda path: save_packed(pruned(models.mlp(16, 48)), path), r"\(48,\) in the file"),
        (lambda path: save_packed(pruned(models.gpt2()), path), "another architecture"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(damage, message, file):
    save_packed(pruned(models.mlp()), file)
    damage(file)
    before = copy.deepcopy((model := models.mlp()).state_dict())
    with pytest.raises(ValueError, match=message):
        load_packed(model, file)
    oracle.assert_same(model.state_dict(), before)


def test_what_a_file_cannot_hold_is_refused(file):
    class Counting(nn.Module):
        def get_extra_state(self):
            return 1

    convert(mixed := models.mlp(), {"0": "weight", "2": "activation"})
    for model, message in [
        (models.mlp(), "No weight is 2:4"),
        (on_meta(models.mlp), "meta device"),
        (pruned(models.mlp()).append(Counting()), "other state: 3"),
        (mixed, "converted layers compute: 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_packed(model, file)
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        save_packed(pruned(models.mlp()), file / "inside")
    with pytest.raises(ValueError, match="only a transformers model"):
        save_packed(pruned(models.mlp()), file.parent)
    with pytest.raises(FileNotFoundError, match="not a file"):
        load_packed(models.mlp(), file)
    assert not [*file.parent.iterdir()]


def test_an_interrupted_save_keeps_the_earlier_file(file, monkeypatch):
    def interrupt(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    file.write_bytes(b"earlier")
    monkeypatch.setattr(packed_format, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_packed(pruned(models.mlp()), file)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [b"earlier"]


def test_inspect_reads_a_packed_file(file, capsys):
    save_packed(pruned(models.gpt2()), file)
    assert cli.main(["inspect", str(file.parent)]) == 0
    assert "8 of 10 matrices are 2:4" in capsys.readouterr().out
