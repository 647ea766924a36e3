"""Selection and training on tiny real models, against the same model with masked dense weights."""

import copy
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import timm
import torch
import transformers
from torch import nn

from lightning_sp24 import Sparse24Callback, convert
from lightning_sp24.conversion.selection import Selection, with_attention
from tests import models, oracle

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 64, "intermediate_size": 80, "pad_token_id": 0, "eos_token_id": 1}
DECODER = TEXT | {"num_key_value_heads": 2, "bos_token_id": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 4, "num_labels": 5}
T5 = {"vocab_size": 64, "d_model": 32, "d_ff": 80, "d_kv": 16, "num_layers": 1, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
WHISPER = {"vocab_size": 64, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 12}
WHISPER |= {f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 80}


def hf(name, config, **overrides):
    cls = getattr(transformers, name)
    return lambda: cls(cls.config_class(**config | overrides))


def tokens():
    ids = torch.randint(3, 64, (4, 12))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.arange(4)}


def speech():
    return {"input_features": torch.randn(4, 8, 24), "labels": tokens()["labels"]}


def plain(argument, *shape):
    return lambda: {argument: torch.randn(shape)}


def timm_vit():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 80, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def classifier():
    first, second, head = nn.Linear(48, 32), nn.Linear(32, 32), nn.Linear(32, 5)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), head)


class Family(NamedTuple):
    make: Callable[[], nn.Module]
    batch: Callable[[], dict]
    head: str | None
    mlp: str = r"\.mlp\.\w+$"
    """Matches the names of the layers that "auto" has to select."""


FAMILIES = {
    "llama": Family(models.llama, tokens, "lm_head"),
    "qwen2": Family(hf("Qwen2ForCausalLM", DECODER), tokens, "lm_head"),
    # Its attention is wider than the model, as an MLP is.
    "qwen3": Family(hf("Qwen3ForCausalLM", DECODER, head_dim=16), tokens, "lm_head"),
    "phi3": Family(hf("Phi3ForCausalLM", DECODER), tokens, "lm_head"),
    "falcon": Family(hf("FalconForCausalLM", SIZES, vocab_size=64), tokens, "lm_head"),
    "gpt2": Family(models.gpt2, tokens, "lm_head"),
    "gpt-neox": Family(hf("GPTNeoXForCausalLM", TEXT), tokens, "embed_out|lm_head"),
    "bert": Family(
        hf("BertForMaskedLM", TEXT), tokens, r"cls\..*", r"\d\.(intermediate|output)\.dense"
    ),
    "t5": Family(hf("T5ForConditionalGeneration", T5), tokens, "lm_head", r"\.w[io]$"),
    "t5-gated": Family(
        hf("T5ForConditionalGeneration", T5, feed_forward_proj="gated-gelu"),
        tokens,
        "lm_head",
        r"\.(wi_[01]|wo)$",
    ),
    "vit": Family(
        hf("ViTForImageClassification", VISION, intermediate_size=80), images, "classifier"
    ),
    "dinov2": Family(hf("Dinov2ForImageClassification", VISION), images, "classifier"),
    "dinov2-swiglu": Family(
        hf("Dinov2ForImageClassification", VISION, use_swiglu_ffn=True), images, "classifier"
    ),
    "whisper": Family(hf("WhisperForConditionalGeneration", WHISPER), speech, "proj_out", r"fc\d"),
    "timm-vit": Family(timm_vit, plain("x", 4, 3, 16, 16), "head"),
    "transformer-encoder": Family(encoder, plain("src", 4, 12, 32), None, r"linear\d"),
    "mlp": Family(models.mlp, plain("input", 8, 16), None, ""),
    "mlp-classifier": Family(classifier, plain("input", 8, 48), "4", "[02]"),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def linear_weights(model, pattern=""):
    """Each as [out, in]."""
    return {
        name: module.weight if isinstance(module, nn.Linear) else module.weight.t()
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | transformers.Conv1D) and re.search(pattern, name)
    }


def loss_of(model, batch):
    output = model(**batch)
    return output.float().square().mean() if isinstance(output, torch.Tensor) else output.loss


@pytest.mark.filterwarnings("error::lightning_sp24.Sparse24Warning")
def test_auto_selects_exactly_the_mlps(family):
    model = family.make()
    expected = linear_weights(model, family.mlp)
    report = convert(model)
    assert [layer.name for layer in report.converted] == list(expected)
    covered = sum(weight.numel() for weight in expected.values())
    assert report.coverage == covered / sum(p.numel() for p in model.parameters())


def test_speedup_takes_every_layer_of_the_blocks(family):
    model = family.make()
    in_blocks = linear_weights(model, r"\.\d\.").keys()
    decisions = with_attention(model, Selection("auto", None).decide(model))
    bypassed = {decision.name for decision in decisions if "never calls it" in decision.reason}
    expected = in_blocks - bypassed or linear_weights(model, family.mlp).keys()
    assert {decision.name for decision in decisions if decision.target} == expected


HEADS = {"attention_head_dim": 8, "num_attention_heads": 4, "in_channels": 4, "num_layers": 2}
JOINT = HEADS | {"joint_attention_dim": 16, "pooled_projection_dim": 16}
DIFFUSERS = {
    "FluxTransformer2DModel": JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
    "SD3Transformer2DModel": JOINT | {"caption_projection_dim": 32, "out_channels": 4},
    "DiTTransformer2DModel": HEADS,
    "PixArtTransformer2DModel": HEADS
    | {"cross_attention_dim": 32, "caption_channels": 16, "out_channels": 4},
    "UNet2DConditionModel": {"use_linear_projection": True},
}


@pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")
@pytest.mark.parametrize("name", DIFFUSERS)
def test_auto_selects_exactly_the_feed_forward_layers_of_diffusers(name):
    with torch.device("meta"):
        model = getattr(pytest.importorskip("diffusers"), name)(**DIFFUSERS[name])
    expected = linear_weights(model, r"\.ff(_context)?\.|^single_\w+\.\d\.proj_(mlp|out)$")
    assert [layer.name for layer in convert(model).converted] == list(expected)
    head = linear_weights(model, r"^proj_out(_2)?$")
    assert [layer.name for layer in convert(model, "all").skipped] == list(head)


def test_flux_computes_with_its_masked_weights():
    name = "FluxTransformer2DModel"
    model = getattr(pytest.importorskip("diffusers"), name)(**DIFFUSERS[name])
    masked = copy.deepcopy(model)
    report, weights = convert(model), linear_weights(masked)
    for layer in report.converted:
        weights[layer.name].data *= oracle.optimal_mask(weights[layer.name])
    inputs = torch.randn(2, 8, 4), torch.randn(2, 5, 16), torch.randn(2, 16), torch.rand(2)
    positions = torch.rand(8, 3), torch.rand(5, 3)
    torch.testing.assert_close(
        *(network(*inputs, *positions).sample for network in (model, masked))
    )
    assert {layer.calls for layer in report.converted} == {1}


def test_all_leaves_only_the_heads(family):
    model = family.make()
    dense = linear_weights(model, rf"^({family.head})$" if family.head else r"\.out_proj$")
    assert [layer.name for layer in convert(model, "all").skipped] == list(dense)


@pytest.mark.parametrize("layers", ["auto", "all"])
def test_loss_and_gradients_are_those_of_the_masked_model(family, layers, device):
    model = family.make().to(device).eval()  # without dropout
    batch = {name: value.to(device) for name, value in family.batch().items()}
    masked = copy.deepcopy(model)
    report = convert(model, layers)
    weights = linear_weights(masked)
    for layer in report.converted:
        weights[layer.name].data *= oracle.optimal_mask(weights[layer.name])

    def loss_and_gradients(model):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(model, batch)
        loss.backward()
        return loss, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    tolerance = 3e-2 if device == "cuda" else 1e-5
    for actual, expected in zip(loss_and_gradients(model), loss_and_gradients(masked), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()
    backend = "native" if device == "cuda" else "reference"
    assert {(layer.backend, layer.calls) for layer in report.converted} == {(backend, 1)}


class AnyModel(models.LanguageModule):
    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        self.losses.append(loss.item())
        return loss


def test_the_callback_trains_it_and_leaves_it_24(family, device):
    module = AnyModel(family.make())
    batches = torch.utils.data.DataLoader([family.batch()], batch_size=None)
    models.lightning_trainer([Sparse24Callback()], device, max_steps=4).fit(module, batches)
    assert module.losses[-1] < module.losses[0]
    weights = linear_weights(module.model)
    sparse = [name for name, weight in weights.items() if oracle.is_24_both_ways(weight)]
    assert sparse == list(linear_weights(module.model, family.mlp))
