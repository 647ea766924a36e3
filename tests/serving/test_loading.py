"""`load_packed` against `load_state_dict` and `from_pretrained`."""

import copy

import accelerate
import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import Sparse24Warning, load_packed, pack_for_inference, save_packed
from tests import models, oracle
from tests.serving.test_packed import t5
from tests.serving.test_packed_file import IDS, on_meta, packed_names, pruned

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

pytestmark = pytest.mark.filterwarnings("ignore:.*padded to multiples of 64")


@pytest.fixture
def reload(tmp_path):
    def run(saved, blank):
        save_packed(saved, tmp_path / "file")
        return load_packed(blank, tmp_path / "file")

    return run


def tensors(model):
    buffers = {name: buffer for name, buffer in model.named_buffers() if "packed" not in name}
    return model.state_dict() | buffers


def loaded_plainly(saved, blank):
    blank.load_state_dict(saved.state_dict())
    return blank.eval()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_rotary_frequencies_follow_the_new_configuration(device, is_wrapped, reload):
    def wrap(model):
        return nn.Sequential(model) if is_wrapped else model

    rope = {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0}
    config, saved = models.llama(rope_parameters=rope).config, wrap(pruned(models.llama()))
    blank = wrap(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))
    wanted = loaded_plainly(saved, copy.deepcopy(blank))
    oracle.assert_same(tensors(reload(saved, blank.to(device))), tensors(wanted))


class Shifted(nn.Linear):
    def __init__(self, shift):
        super().__init__(8, 8)
        self.register_buffer("shift", torch.full((8,), shift), persistent=False)


def test_a_computed_buffer_never_comes_from_the_file(reload):
    def make(shift):
        return nn.Sequential(nn.Linear(8, 8), Shifted(shift))

    saved = pruned(make(1.0))
    assert reload(saved, make(2.0))[1].shift.equal(torch.full((8,), 2, dtype=BF16))
    with pytest.raises(ValueError, match=r"compute them: 1\.shift.*init_empty_weights"):
        reload(saved, make(2.0).to("meta"))
    with accelerate.init_empty_weights():
        blank = make(2.0)
    assert reload(saved, blank)[1].shift.equal(torch.full((8,), 2, dtype=BF16))


@pytest.mark.parametrize(("stored", "own"), [(BF16, BF16), (FP16, BF16), (FP32, FP16)], ids=str)
def test_a_16_bit_model_keeps_its_dtypes_and_its_parameters(stored, own, reload):
    saved, blank = pruned(models.gpt2(), stored), models.gpt2().to(own)
    blank.transformer.ln_f.float()
    wanted, embedding = loaded_plainly(saved, copy.deepcopy(blank)), blank.lm_head.weight
    address = embedding.data_ptr()
    oracle.assert_same(tensors(reload(saved, blank)), tensors(wanted))
    assert len(packed_names(blank)) == 8
    assert blank.transformer.wte.weight is embedding
    assert embedding.data_ptr() == address


@pytest.mark.parametrize("stored", [FP16, FP32], ids=str)
def test_t5_keeps_its_fp32_layers(stored, reload, tmp_path):
    pruned(t5(), FP32).save_pretrained(tmp_path)
    kind = transformers.AutoModelForSeq2SeqLM
    saved, wanted = (kind.from_pretrained(tmp_path, dtype=dtype) for dtype in (stored, FP16))
    for blank in (on_meta(lambda: kind.from_config(wanted.config)), copy.deepcopy(wanted)):
        with pytest.warns(Sparse24Warning, match=r"wo \(torch.float32"):
            reload(saved, blank)
        oracle.assert_same(tensors(blank), tensors(wanted))
        assert len(packed_names(blank)) == 14


@pytest.mark.parametrize("saved_tied", [False, True])
def test_the_models_ties_hold(saved_tied, reload):
    saved = pruned(models.llama(tie_word_embeddings=saved_tied))
    blank = models.llama(tie_word_embeddings=not saved_tied)
    if not saved_tied:
        with pytest.raises(ValueError, match=r"lm_head\.weight is tied to .*differs"):
            reload(saved, blank)
        saved.lm_head.weight.data.copy_(saved.model.embed_tokens.weight)
    oracle.assert_same(reload(saved, blank).state_dict(), saved.state_dict())
    assert (blank.lm_head.weight is blank.model.embed_tokens.weight) != saved_tied


class Hooked(nn.Sequential):
    """It saves its first bias doubled, and derives a buffer from a weight after each load."""

    def __init__(self):
        super().__init__(*models.mlp())
        self.register_buffer("sums", torch.zeros(len(self[0].weight)), persistent=False)
        self.register_state_dict_post_hook(lambda _, state, prefix, __: scale(state, prefix, 2))
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: scale(state, prefix, 0.5)
        )
        self.register_load_state_dict_post_hook(Hooked.derive)

    def derive(self, keys):
        self.sums = self[0].weight.detach().sum(1)


def scale(state, prefix, factor):
    state[f"{prefix}0.bias"] = state[f"{prefix}0.bias"] * factor


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_hooks_run(device, reload):
    saved = pruned(nn.Sequential(Hooked()))
    blank = nn.Sequential(Hooked()).to(device)
    blank[0].sums = torch.zeros(blank[0].sums.shape)
    loaded = reload(saved, blank)
    wanted = loaded_plainly(saved, nn.Sequential(Hooked()).bfloat16())
    oracle.assert_same(tensors(loaded), tensors(wanted))
    assert packed_names(loaded) == {"0.0", "0.2"}


def test_state_that_no_file_holds_is_refused(reload):
    class Counting(nn.Module):
        def set_extra_state(self, state):
            self.count = state

    with pytest.raises(ValueError, match="other state: 3"):
        reload(pruned(models.mlp()), models.mlp().append(Counting()))
    (blank := on_meta(models.mlp)).table = torch.empty(4, device="meta")
    with pytest.raises(ValueError, match="can compute them: table"):
        reload(pruned(models.mlp()), blank)


@torch.no_grad()
def test_rwkv_which_rescales_weights_as_it_first_evaluates(reload):
    def make():
        sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}
        return transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes))

    def assert_computes(model, wanted):
        assert (model(IDS).logits - wanted).norm() < 0.02 * wanted.norm()

    saved, used = pruned(make()), make().bfloat16().eval()
    unscaled = copy.deepcopy(saved)
    wanted, _ = saved(IDS).logits, used(IDS)
    oracle.assert_same(reload(saved, on_meta(make)).state_dict(), unscaled.state_dict())
    assert_computes(reload(saved, on_meta(make)), wanted)
    assert_computes(reload(saved, used), wanted)
    assert set(pack_for_inference(unscaled).packed) == packed_names(used)
    assert_computes(unscaled, wanted)
