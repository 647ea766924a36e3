"""`pack_for_inference`, and the other uses of a finished 2:4 model."""

import copy
import io
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_sp24 import (
    Sparse24Linear,
    Sparse24TrainerCallback,
    Sparse24Warning,
    convert,
    pack_for_inference,
    restore,
)
from lightning_sp24.backends import blocks
from lightning_sp24.serving import packed, packed_gemm
from tests import models, oracle
from tests.strategies import HALF_DTYPES, matrices

BF16 = torch.bfloat16

pytestmark = pytest.mark.filterwarnings("ignore:The packed weights take")


def pruned(model, layers="auto", device="cpu", dtype=BF16):
    """An ordinary model with 2:4 zeros."""
    convert(model, layers, pattern="rowwise", backend="reference")
    restore(model)
    return model.to(device, dtype).eval()


def pair(model, **options):
    """A packed model, and its dense twin."""
    dense = pruned(model, **options)
    model = copy.deepcopy(dense)
    pack_for_inference(model)
    return model, dense


def assert_close(result, expected):
    tolerance = 0.03 * expected.abs().max().item()
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=tolerance)


def assert_same_state(model, dense):
    ours, theirs = model.state_dict(), dense.state_dict()
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 1}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def test_storage_follows_the_documented_format():
    """Reads the bytes by the rules of csrc/format.cuh, under every 2:4 pattern."""
    patterns = torch.tensor([p for p in itertools.product((0, 1), repeat=4) if sum(p) <= 2])
    matrix = (torch.randn(128, 128) * patterns[torch.randint(11, (128, 32))].flatten(1)).to(BF16)
    storage = blocks.pack(matrix)
    values, words = storage.view(BF16).tolist(), storage[..., 4096:].view(torch.int32).tolist()
    decoded = [[0.0] * 128 for _ in range(128)]
    for i, j, row, group in itertools.product(range(2), range(2), range(64), range(16)):
        offset = row // 8 * 512 + group // 4 * 128 + row % 8 * 16 + group % 4 * 4
        word = words[i][j][row // 16 * 32 + row % 8 * 4 + group // 4]
        second, first = divmod(word >> (row // 8 % 2 * 16 + group % 4 * 4) & 15, 4)
        assert first < second
        for slot, position in enumerate((first, second)):
            decoded[64 * i + row][64 * j + 4 * group + position] = values[i][j][offset // 2 + slot]
    assert decoded == matrix.tolist()


@settings(max_examples=25)
@given(data=st.data())
def test_any_weight_comes_back_as_it_was(device, data):
    matrix = data.draw(matrices(device, dtypes=HALF_DTYPES).filter(lambda m: m.shape[1] > 2))
    matrix.masked_fill_(~oracle.rowwise_mask(torch.rand_like(matrix)), 0)
    layer = nn.Linear(*matrix.t().shape, bias=False)
    layer.weight = nn.Parameter(matrix)
    pack_for_inference(layer)
    assert restore(layer) == 1
    torch.testing.assert_close(layer.weight, matrix, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("sizes", [(128, 64), (70, 37)], ids=str)
def test_outputs_and_gradients(device, dtype, sizes):
    layer, dense = pair(nn.Linear(*sizes), device=device, dtype=dtype)
    dense.double()
    for batch in ((), (1,), (2, 9), (3, 50)):
        x = torch.randn(*batch, sizes[0], device=device, dtype=dtype, requires_grad=True)
        result, expected = layer(x), dense(x.double())
        assert (result.dtype, result.shape) == (dtype, expected.shape)
        assert_close(result, expected)
        with torch.inference_mode():
            assert torch.equal(layer(x), result)
            assert torch.equal(layer(torch.stack((x, x), -1)[..., 0]), result)
        upstream = torch.randn_like(result)
        ours = torch.autograd.grad(result, (x, layer.bias), upstream)
        theirs = torch.autograd.grad(expected, (x, dense.bias), upstream.double())
        for gradients in zip(ours, theirs, strict=True):
            assert_close(*gradients)
    assert layer(x[:, :0]).shape == (3, 0, sizes[1])


def test_only_the_packed_bytes_remain(device):
    model = pruned(models.llama(hidden_size=64, intermediate_size=128), device=device)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    report = pack_for_inference(model)
    assert weight() is None
    mlps = nn.ModuleList(layer.mlp for layer in model.model.layers)
    held = sum(tensor.nbytes for tensor in (*mlps.parameters(), *mlps.buffers()))
    assert held == report.packed_bytes == 0.5625 * report.dense_bytes == 0.5625 * 6 * 64 * 128 * 2
    assert len(report.packed) == 6
    assert report.skipped["model.layers.1.self_attn.q_proj"] == "not 2:4"
    assert "6 of 15 linear layers" in str(report)
    assert "model.layers.*.mlp.up_proj" in str(report)


def test_padding_that_costs_memory_is_reported():
    with pytest.warns(Sparse24Warning, match=r"take 92% .* padded .*: 0, 2\."):
        pack_for_inference(pruned(models.mlp(50, 100), "all"))


@pytest.mark.parametrize("build", [models.llama, models.gpt2, t5])
def test_generate(device, build):
    model, dense = pair(build(), layers="all", device=device)
    prompt = torch.randint(1, 64, (2, 5), device=device)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for cache in ("dynamic", "static"):
        result = model.generate(prompt, cache_implementation=cache, **options)
        tokens = result.sequences[:, :-1]
        inputs = (
            {"input_ids": prompt, "decoder_input_ids": tokens}
            if build is t5
            else {"input_ids": tokens}
        )
        assert_close(torch.stack(result.logits, 1), dense(**inputs).logits[:, -4:])


@pytest.mark.gpu
def test_generate_with_cuda_graphs():
    torch.compiler.reset()
    model, dense = pair(models.llama(num_hidden_layers=1), device="cuda")
    result = model.generate(
        torch.randint(1, 64, (2, 5), device="cuda"),
        max_new_tokens=6,
        min_new_tokens=6,
        cache_implementation="static",
        compile_config=transformers.CompileConfig(fullgraph=True, mode="reduce-overhead"),
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert_close(torch.stack(result.logits, 1), dense(result.sequences[:, :-1]).logits[:, -6:])


@pytest.mark.gpu
def test_a_captured_graph_follows_inputs_and_loaded_weights():
    (model, _), (_, other) = (pair(models.mlp(1024, 2048), device="cuda") for _ in range(2))
    x, graph = torch.randn(3, 1024, device="cuda", dtype=BF16), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        result = model(x)
    model.load_state_dict(other.state_dict())
    x.normal_()
    graph.replay()
    assert_close(result, other(x))


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = transformers.Conv1D(40, 16), nn.Linear(40, 16)

    def forward(self, x):
        return self.down(self.up(x.to(self.up.weight.device, self.up.weight.dtype)).relu())


@pytest.mark.parametrize("grad", [False, True])
def test_one_compiled_graph_serves_every_token_count(device, grad):
    torch.compiler.reset()
    model, dense = pair(ReadsItsWeight(), layers="all", device=device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(grad), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 70, 300):
            x = torch.randn(2, tokens, 16, device=device, requires_grad=grad)
            result = compiled(x)
            assert_close(result, dense(x))
            if grad:
                assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, model(x))))


def test_a_whole_language_model_compiles(device):
    torch.compiler.reset()
    model, dense = pair(models.llama(num_hidden_layers=1), device=device)
    tokens = torch.randint(64, (2, 7), device=device)
    with torch.no_grad():
        result = torch.compile(model, fullgraph=True, backend="eager")(tokens, use_cache=False)
        assert_close(result.logits, dense(tokens).logits)


def test_the_weight_can_be_described_but_not_used():
    model, dense = pair(ReadsItsWeight(), layers="all")
    for name in ("up", "down"):
        weight, expected = (getattr(network, name).weight for network in (model, dense))
        assert (weight.shape, weight.dtype, weight.device.type) == (expected.shape, BF16, "cpu")
        for use in (torch.sum, nn.init.zeros_, lambda w: w.data.add_(1)):
            with pytest.raises(RuntimeError, match=r"no dense weight.*restore"):
                use(weight)
    assert "2:4 packed" in repr(model)


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "an entry": lambda weight: weight.__setitem__(0, 1),
    "foreach": lambda weight: torch._foreach_zero_([weight]),
    "data": lambda weight: setattr(weight, "data", torch.ones(weight.shape, dtype=BF16)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_compiled_code_cannot_lose_a_write_to_the_weight(write):
    torch.compiler.reset()
    model, _ = pair(ReadsItsWeight(), layers="all")

    def written(x):
        write(model.down.weight)
        return model(x)

    with torch.no_grad(), pytest.raises(RuntimeError, match=r"no dense weight.*restore"):
        torch.compile(written, backend="aot_eager")(torch.ones(2, 16))


def test_a_converted_model_keeps_its_outputs(device):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).to(device, BF16)
    convert(model, {"[01]": "weight", "2": "activation"}, backend="reference")
    x, seen = torch.randn(5, 64, device=device, dtype=BF16), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    hidden = model[:2](x)
    report = pack_for_inference(model)
    assert (report.packed, report.skipped) == (
        ("0", "1"),
        {"2": "it prunes its input", "3": "not 2:4"},
    )
    assert_close(model[:2](x), hidden)
    assert len(seen) == 2


def test_layers_that_packing_would_change_are_left():
    class Doubling(Sparse24Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    kinds = Sparse24Linear, Sparse24Linear, Doubling, nn.Linear, nn.Linear
    model = nn.Sequential(*(kind(8, 8) for kind in kinds), nn.Linear(2, 8)).to(BF16)
    model[3].weight = model[4].weight = pruned(nn.Linear(8, 8)).weight
    model[0](torch.ones(8, dtype=BF16))
    assert list(pack_for_inference(model).skipped.values()) == [
        "never called",
        "Doubling has its own behaviour",
        "tied weight",
        "tied weight",
        "too narrow to be pruned",
    ]


def test_torchs_encoder_does_not_bypass_packed_layers(device):
    layer = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True)
    model, dense = pair(nn.TransformerEncoder(layer, 2), device=device)
    x = torch.randn(2, 5, 16, device=device, dtype=BF16)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.no_grad():
        assert_close(
            *(network(x, src_key_padding_mask=padding)[~padding] for network in (model, dense))
        )
    restore(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_refusals_change_nothing():
    model = pruned(models.mlp(), "0")
    before = copy.deepcopy(model)
    for call, message in (
        (lambda: pack_for_inference(model, "*"), r"not 2:4.*: 2\. "),
        (lambda: pack_for_inference(model, exclude="0"), r"No weight is 2:4.*: 2\. "),
        (lambda: pack_for_inference(model, {"0": "activation"}), "Only weights"),
        (lambda: pack_for_inference(copy.deepcopy(model).float()), r"float32: 0\. .*bfloat16"),
        (lambda: pack_for_inference(copy.deepcopy(model).to("meta")), "meta device"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
        assert type(model[0]) is nn.Linear
        assert_same_state(model, before)
    pack_for_inference(model)
    with pytest.raises(ValueError, match="packed already"):
        pack_for_inference(model)
    with pytest.raises(ValueError, match=r"0: packed for inference.*restore"):
        convert(model, "0")


def test_bad_inputs_and_autocast(device):
    layer, dense = pair(nn.Linear(16, 8), device=device)
    x = torch.randn(4, 16, device=device)
    with torch.autocast(device, BF16):
        assert_close(layer(x), dense(x))
    with torch.autocast(device, torch.float16), pytest.raises(RuntimeError, match="autocast"):
        layer(x)
    for bad, message in (
        (x, "float32"),
        (x.to(BF16).view(8, 8), "16 input features"),
        (x.to("meta", BF16), "on meta"),
    ):
        with pytest.raises(RuntimeError, match=message):
            layer(bad)


def test_a_cpu_says_once_that_it_is_slower(recwarn):
    packed_gemm.warn_of_unpacking.cache_clear()
    model, _ = pair(models.mlp())
    model(model(torch.ones(16, dtype=BF16)))
    assert sum("slower than dense" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_what_is_saved_is_the_ordinary_model(device, build, tmp_path):
    model, dense = pair(build(), device=device)
    assert_same_state(model, dense)
    model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), dense)
    assert restore(model) == (6 if build is models.llama else 4)
    assert [type(module) for module in model.modules()] == [
        type(module) for module in dense.modules()
    ]
    assert list(dict(model.named_parameters())) == list(dict(dense.named_parameters()))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_state(model, dense)


def test_loading_into_a_packed_model(device):
    (model, _), (_, other) = (pair(ReadsItsWeight(), layers="all", device=device) for _ in range(2))
    state = other.state_dict()
    model.load_state_dict({key: value.float().cpu() for key, value in state.items()})
    assert_same_state(model, other)
    for bad, message in (
        (state | {"up.weight": torch.ones(16, 40)}, r"up\.weight is not 2:4"),
        (state | {"up.weight": torch.zeros(40, 16)}, r"up\.weight has shape"),
        ({key: state[key] for key in state if key != "up.weight"}, r"Missing.*up\.weight"),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(bad)
        assert_same_state(model, other)
    model.to("meta").load_state_dict(state, assign=True)
    assert_same_state(model, other)


def test_copies_moves_and_casts(device):
    with torch.inference_mode():
        model, dense = pair(ReadsItsWeight(), layers="all")
    x, file = torch.randn(3, 16), io.BytesIO()
    torch.save(model, file)
    assert model.down.packed.numpy().tobytes() not in file.getvalue()
    file.seek(0)
    for clone in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert clone.up.packed.data_ptr() != model.up.packed.data_ptr()
        twin = copy.deepcopy(dense)
        for change in (
            lambda network: network.to(device),
            lambda network: network.half(),
            lambda network: network.type(BF16),
            lambda network: network.cpu(),
        ):
            assert_same_state(change(clone), change(twin))
            assert_close(clone(x), twin(x))
            assert isinstance(clone.up, packed.PackedLayer)
        with pytest.warns(Sparse24Warning, match="dense again"):
            clone.float()
        assert_same_state(clone, twin.float())
        assert torch.equal(clone(x), twin(x))


@pytest.fixture
def saved_model(tmp_path):
    """Trained with the callback, saved by the Trainer, and loaded without this package."""
    model = models.llama(hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    trainer = models.hf_trainer(model, [Sparse24TrainerCallback()], tmp_path, max_steps=2)
    trainer.train()
    trainer.save_model()
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.gpu
def test_a_saved_model_passes_torchs_own_sparse_tensor(saved_model):
    weights = models.mlp_weights(saved_model.to("cuda", BF16).requires_grad_(False))
    assert len(weights) == 3
    for weight in weights.values():
        x = torch.randn(32, weight.shape[1], device="cuda", dtype=BF16)
        sparse = torch.sparse.to_sparse_semi_structured(weight)
        assert_close(F.linear(x, sparse), x.double() @ weight.double().t())


def test_a_saved_model_exports_to_onnx_with_its_zeros(saved_model, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    mlp, x, path = saved_model.model.layers[0].mlp, torch.randn(5, 64), tmp_path / "mlp.onnx"
    torch.onnx.export(mlp, (x,), path, input_names=["x"], verbose=False)

    stored = [
        torch.tensor(onnx.numpy_helper.to_array(initializer))
        for initializer in onnx.load(path).graph.initializer
    ]
    for weight in mlp.parameters():
        assert (weight.unflatten(1, (-1, 4)).count_nonzero(-1) == 2).all()
        assert any(
            torch.equal(tensor, weight) or torch.equal(tensor.t(), weight) for tensor in stored
        )
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.tensor(result), mlp(x))
