"""Packing in FP8, against rounding that is done in float64 by a table of e4m3's values."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn

import lightning_sp24.huggingface  # noqa: F401
from lightning_sp24 import load_packed, pack_for_inference, restore, save_packed
from lightning_sp24.backends import blocks
from tests import models, oracle
from tests.mixtures import experts_of, pruned_by_magnitude, stacks, wide_mixture
from tests.serving.test_packed import pruned
from tests.serving.test_packed_file import edited, index_of, on_meta
from tests.strategies import HALF_DTYPES

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# Those with an even last bit come first, so that the first nearest one is the tie's winner.
CODES = [*range(0, 127, 2), *range(1, 127, 2)]
GRID = torch.tensor([(8 * (c > 7) + c % 8) * 2.0 ** (max(c // 8, 1) - 10) for c in CODES]).double()

pytestmark = pytest.mark.filterwarnings("ignore:The packed weights take")


def nearest(matrix):
    distinct, places = matrix.double().cpu().abs().unique(return_inverse=True)
    values = GRID[(distinct.unsqueeze(1) - GRID).abs().argmin(1)]
    return values[places].to(matrix.device) * matrix.sign()


def rounded(weight):
    """Each row, scaled by the least power of two that fits it into 448, at the nearest value."""
    device, weight = weight.device, weight.detach().double().cpu()
    scales = (weight.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448).log2().ceil().exp2()
    return (nearest(weight / scales) * scales).to(device)


def rounded_tokens(x):
    """Each row's largest magnitude is scaled to 448. That is in fp32, which decides the ties."""
    scales = x.detach().float().abs().amax(-1, keepdim=True).clamp(min=1e-24) * (1 / 448)
    return nearest(x.detach() * (1 / scales)) * scales


def uneven(rows, cols, device="cpu", dtype=BF16):
    """Rows whose sizes differ by more than FP8's range, so that no one scale would do."""
    sizes = 2.0 ** torch.randint(-9, 5, (rows, 1), device=device)
    return (torch.randn(rows, cols, device=device) * sizes).to(dtype)


def fp8_layer(inputs, outputs, device="cpu", dtype=BF16, bias=True):
    """A packed layer, and the weight that it should compute with."""
    layer = nn.Linear(inputs, outputs, bias, device, dtype)
    weight = uneven(outputs, inputs, device, dtype) / 16
    layer.weight.data = weight * oracle.rowwise_mask(weight)
    wanted = rounded(layer.weight)
    pack_for_inference(layer, fp8=True)
    return layer, wanted


def assert_product(found, x, weight, bias=None):
    """Within the result's own rounding and FP8's short sums, for each token and each output."""
    x, bias = rounded_tokens(x), None if bias is None else bias.detach().double()
    wanted = F.linear(x, weight, bias)
    typical = F.linear(x.square(), weight.square()).sqrt()
    assert found.shape == wanted.shape
    assert ((found - wanted).abs() <= 2**-7 * (wanted.abs() + typical) + 2**-24).all()


def test_storage_follows_the_documented_format():
    """Reads the bytes by the rules of csrc/format.cuh."""
    matrix = torch.randn(64, 192)
    matrix = (matrix * oracle.rowwise_mask(torch.rand(64, 192)) * (matrix > -1)).to(E4M3)
    storage = blocks.pack(matrix)
    assert storage.shape == (1, 4, 2560)
    values = storage.view(E4M3).float()[0].tolist()
    words = storage[0, :, 2048:].view(torch.int32).tolist()
    decoded = torch.zeros(64, 256)
    for block, row, group in itertools.product(range(4), range(64), range(16)):
        offset = row // 8 * 256 + group // 8 * 128 + row % 8 * 16 + group % 8 * 2
        word = words[block][row // 16 * 32 + row % 8 * 4 + group // 8 * 2 + row // 8 % 2]
        second, first = divmod(word >> group % 8 * 4 & 15, 4)
        assert first < second
        for slot, position in enumerate((first, second)):
            decoded[row, 64 * block + 4 * group + position] = values[block][offset + slot]
    assert decoded.equal(F.pad(matrix.float(), (0, 64)))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("sizes", [(256, 64), (70, 37)], ids=str)
def test_outputs_and_gradients(device, dtype, sizes):
    layer, weight = fp8_layer(*sizes, device, dtype)
    for tokens in (1, 9, 150):
        x = uneven(tokens, sizes[0], device, dtype).requires_grad_()
        assert_product(y := layer(x), x, weight, layer.bias)
        with torch.inference_mode():
            assert layer(x.unsqueeze(0))[0].equal(y)
        (grad,) = torch.autograd.grad(y, x, upstream := torch.randn_like(y))
        wanted = upstream.double() @ weight
        assert (grad - wanted).norm() < 0.01 * wanted.norm()
    assert layer(x[:0]).shape == (0, sizes[1])
    assert restore(layer) == 1
    assert layer.weight.double().equal(weight)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_tokens_outlier_is_not_rounded(device, tokens):
    layer = nn.Linear(128, 128, False, device, BF16)
    nn.init.eye_(layer.weight)
    pack_for_inference(layer, "all", fp8=True)
    x = torch.randn(tokens, 128, device=device, dtype=BF16)
    x[:, 7] = 1000 * (1 + torch.rand(tokens))
    assert layer(x)[:, 7].equal(x[:, 7])


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_token_does_not_depend_on_its_batch(device, tokens):
    layer, _ = fp8_layer(128, 64, device, bias=False)
    x = uneven(tokens, 128, device)
    with torch.no_grad():
        before = layer(x)
        x[1], x[2, 5] = x[1] * 2**40, torch.inf
        after = layer(x)
    assert after[[0, *range(3, tokens)]].equal(before[[0, *range(3, tokens)]])
    assert after[1].equal(before[1] * 2**40)
    assert not after[2].isfinite().any()


def test_five_bits_a_weight_in_memory_and_in_the_file(tmp_path):
    model = pruned(nn.Linear(2048, 256, bias=False), "all")
    report = pack_for_inference(model, fp8=True)
    held = sum(buffer.nbytes for buffer in model.buffers())
    assert held == report.packed_bytes == 2048 * 256 * 5 // 8 + 256 * 4
    save_packed(model, tmp_path / "file")
    assert 0 < (tmp_path / "file").stat().st_size - held < 1000


def test_copies_casts_and_loads_keep_the_rounded_weight(device):
    (layer, weight), (other, other_weight) = (fp8_layer(72, 40, device) for _ in range(2))
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    x = uneven(5, 72, device)
    for clone in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert clone.type(BF16).cpu().to(device)(x).equal(layer(x))
        assert clone.state_dict()["weight"].double().equal(weight.cpu())
        for assign in (False, True):
            clone.load_state_dict(other.state_dict(), assign=assign)
            assert_product(clone.to(device)(x), x, other_weight, other.bias)
        assert "in FP8" in repr(clone.half())


def test_it_compiles(device):
    torch.compiler.reset()
    layer, weight = fp8_layer(128, 40, device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 70):
            assert_product(compiled(x := uneven(tokens, 128, device)), x, weight, layer.bias)


def test_what_fp8_cannot_take_is_refused():
    model = pruned(models.mlp())
    with pytest.raises(TypeError, match="True or False"):
        pack_for_inference(model, fp8="all")
    model[2].weight.data[0] *= torch.tensor(1e30) ** (model[2].weight[0] != 0).mul(2)
    with pytest.raises(ValueError, match=r"inf or NaN.*: 2\."):
        pack_for_inference(model, fp8=True)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("tokens", [1, 3, 150])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts(family, tokens, device):
    model = pruned_by_magnitude(wide_mixture(family).to(device, BF16))
    first, last = map(rounded, stacks(model).values())
    plain = copy.deepcopy(experts_of(model))
    pack_for_inference(model, fp8=True)
    x, scores = uneven(tokens, 128, device), torch.rand(tokens, 2, device=device)
    chosen = torch.rand(tokens, 4, device=device).argsort(1)[:, :2]

    def project(name, stack, rows):
        is_on_kernels = device == "cuda" and not torch.is_grad_enabled()
        rows = rounded_tokens(rows).to(torch.float64 if is_on_kernels else BF16).double()
        y = (stack[chosen] @ rows.unsqueeze(-1)).squeeze(-1).to(BF16)
        return y + getattr(plain, f"{name}_bias")[chosen] if plain.has_bias else y

    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            hidden = plain._apply_gate(project("gate_up_proj", first, x.unsqueeze(1)))
            wanted = (project("down_proj", last, hidden) * scores.unsqueeze(2)).sum(1)
            found = experts_of(model)(x.requires_grad_(), chosen, scores)
        # On a GPU, a hidden value now and then falls on the other side of an FP8 step.
        errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert errors.median() < (0.03 if device == "cuda" else 0.01)
        assert errors.max() < (0.15 if device == "cuda" else 0.01)
    found_grad, wanted_grad = (
        torch.autograd.grad(y.sum(), x)[0] for y in (found, plain(x, chosen, scores.to(BF16)))
    )
    # In a large token, rounding moves some values across GPT-OSS's clamp.
    assert ((found_grad - wanted_grad).norm(dim=1) / wanted_grad.norm(dim=1)).median() < 0.2
    restore(model)
    oracle.assert_same([stack.double() for stack in stacks(model).values()], [first, last])


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_files_and_folders_load_in_fp8(family, tmp_path):
    is_gpt2 = family == "gpt2"
    model = pruned(models.gpt2()) if is_gpt2 else pruned_by_magnitude(wide_mixture(family))
    pack_for_inference(model.to(BF16), fp8=True)
    save_packed(model, tmp_path)
    assert index_of(tmp_path / "model.sp24.safetensors")["version"] == 3
    kind = transformers.AutoModelForCausalLM
    blank = on_meta(lambda: kind.from_config(model.config))
    for loaded in (kind.from_pretrained(tmp_path), load_packed(blank, tmp_path)):
        oracle.assert_same(loaded.state_dict(), model.state_dict())
        assert repr(loaded).count("in FP8") == repr(model).count("in FP8") > 1


def test_the_file_follows_the_manual(tmp_path):
    layer, weight = fp8_layer(12, 3)
    save_packed(layer, file := tmp_path / "file")
    tensors = load_file(file)
    assert index_of(file)["matrices"]["weight"]["fp8_of"] == "torch.bfloat16"
    assert tensors["weight:values"].dtype == E4M3
    values = tensors["weight:values"].double() * tensors["weight:scales"].unsqueeze(1)
    assert values[values != 0].equal(weight[weight != 0])
    edited(lambda _, index: index["matrices"]["weight"].update(fp8_of="int"))(file)
    with pytest.raises(ValueError, match="damaged"):
        load_packed(nn.Linear(12, 3), file)
