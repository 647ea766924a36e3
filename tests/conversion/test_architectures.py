"""Selection in transformers' architectures, at their real widths, against what each layer does."""

import pytest
import torch
import transformers

from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import Selection, with_attention
from tests.conversion.dataflow import Dataflow, without_weights

pytestmark = pytest.mark.filterwarnings("ignore::lightning_sp24.Sparse24Warning")

TEXT = {"input_ids": torch.full((1, 8), 5)}
IMAGE = {"pixel_values": torch.ones(1, 3, 224, 224)}
SOUND = {"input_values": torch.ones(1, 8000)}
ONE, TWO, FOUR = ({"num_hidden_layers": count} for count in (1, 2, 4))

# Each with the kind of layer that it stands for, which the run has to find in it.
ARCHITECTURES = {
    "AfmoeForCausalLM": ("chooses", TEXT, TWO),
    "DeepseekV32ForCausalLM": ("chooses", TEXT, ONE),
    "HunYuanMoEV1ForCausalLM": ("chooses", TEXT, ONE | {"head_dim": 128, "num_experts": 16}),
    "JetMoeForCausalLM": ("chooses", TEXT, ONE),
    "ZayaForCausalLM": ("chooses", TEXT, TWO),
    "BambaForCausalLM": ("mixes", TEXT, ONE),
    "Lfm2ForCausalLM": ("mixes", TEXT, TWO | {"full_attn_idxs": [1]}),
    "OlmoHybridForCausalLM": ("mixes", TEXT, FOUR),
    "Qwen3NextForCausalLM": ("mixes", TEXT, FOUR),
    "RecurrentGemmaForCausalLM": ("mixes", TEXT, FOUR),
    "Zamba2ForCausalLM": ("mixes", TEXT, TWO | {"layers_block_type": ["hybrid"] * 2}),
    "JambaForCausalLM": ("read", TEXT, TWO),
    "MambaForCausalLM": ("read", TEXT, ONE),
    "WavLMForCTC": ("read", SOUND, ONE),
    "Wav2Vec2ForXVector": ("read", SOUND, ONE),
    "BertForMaskedLM": ("predicts", TEXT, ONE),
    "CLIPModel": ("predicts", TEXT | IMAGE, {"text_config": ONE, "vision_config": ONE}),
    "DeiTForImageClassificationWithTeacher": ("predicts", IMAGE, ONE),
    "ViTMAEForPreTraining": ("predicts", IMAGE, ONE | {"decoder_num_hidden_layers": 1}),
    "YolosForObjectDetection": ("predicts", IMAGE, ONE),
}


def taken(decisions):
    return {decision.module for decision in decisions if decision.target}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_keyword_takes_a_layer_that_does_something_else(name):
    kind, inputs, changes = ARCHITECTURES[name]
    cls = getattr(transformers, name, None) or pytest.skip(f"transformers has no {name}")
    with torch.device("meta"):
        model = cls(cls.config_class(**changes, use_cache=False))
    auto, every = (Selection(keyword, None).decide(model) for keyword in ("auto", "all"))
    touched = taken(auto + every + with_attention(model, auto))
    converter = Converter("auto", None, "transposable", "auto", "exact", fp8="all")
    touched.update(converter.dense_fp8_layers(auto))
    try:
        mlp = taken(Selection("mlp", None).decide(model))
    except ValueError:  # it has none, or only tied ones
        mlp = set()

    flow = Dataflow(without_weights(model))
    output = flow.run(model, inputs)
    predictions = [output[key] for key in output if "logits" in key or key == "pred_boxes"]
    flow.predicts = flow.sources_of(predictions)
    assert getattr(flow, kind)

    def names(layers):
        return sorted(flow.layers[layer] for layer in layers)

    assert not names((flow.chooses | flow.read | flow.predicts) & touched)
    narrowing = {layer for layer in mlp & flow.called if layer.out_features < layer.in_features}
    assert not names(flow.mixes & mlp)
    assert not names(layer for layer in narrowing if flow.mixes & fed_by(flow, layer))
    assert not names((touched & flow.layers.keys()) - flow.called)
    # An MLP's first layers widen, and reach no layer but the one that narrows again.
    shapes = {layer: layer.weight.shape for layer in flow.layers}
    for first, (last, *others) in flow.feeds.items():
        is_mlp = not others and shapes.get(last, ())[::-1] == shapes[first]
        is_mlp = is_mlp and first.out_features > first.in_features
        if is_mlp and first in taken(every) and flow.mixes.isdisjoint(fed_by(flow, last)):
            assert not names({first, last} - taken(auto))


def fed_by(flow, layer):
    return {source for source, reached in flow.feeds.items() if layer in reached}
