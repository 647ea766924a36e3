from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import convert, set_sparsity
from tests import models
from tests.conversion.test_families import DECODER, encoder
from tests.mixtures import without_layout


def rows(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def mixtral():
    config = transformers.MixtralConfig(**DECODER, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def test_a_stack_of_experts_has_a_row_and_counts_as_covered():
    report = convert(model := mixtral())
    row = "model.layers.*.mlp.experts.gate_up_proj 2 4 x 32 -> 160 selected: weight - 0"
    assert row in rows(report)
    assert report.coverage == 2 * 4 * 3 * 80 * 32 / model.num_parameters()


def test_experts_of_an_unknown_layout_are_named_as_not_covered():
    model = without_layout(mixtral())
    report = convert(model)
    fraction = 2 * 4 * 160 * 32 / model.num_parameters()
    expected = (
        f"model.layers.*.mlp.experts.gate_up_proj 2 4 x 160 x 32 MixtralExperts {fraction:.1%}"
    )
    assert expected in rows(report)
    assert report.coverage < 0.1


def test_multihead_attention_is_named_as_not_covered():
    report = convert(encoder())
    assert [(weight.name, weight.owner) for weight in report.other_weights] == [
        (f"layers.{index}.self_attn.in_proj_weight", "MultiheadAttention") for index in (0, 1)
    ]


@pytest.mark.parametrize("make", [mixtral, encoder, models.llama])
def test_every_matrix_is_accounted_for_once(make):
    model = make()
    report = convert(model)
    listed = sum(layer.in_features * layer.out_features * max(layer.experts, 1) for layer in report)
    listed += sum(weight.parameters for weight in report.other_weights)
    assert listed == sum(p.numel() for p in model.parameters() if p.dim() > 1)


def test_layers_that_are_switched_off_are_not_said_to_be_24():
    report = convert(model := models.llama(intermediate_size=64), fp8="all")
    set_sparsity(model, False)
    model(torch.zeros(1, 16, dtype=torch.long))
    assert "are 2:4" not in str(report)
    row = "model.layers.*.mlp.up_proj 2 32 -> 64 selected: weight, has run dense FP8 - 0"
    assert row in rows(report)


def test_a_lazy_layer_is_skipped():
    report = convert(nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyLinear(16), models.mlp()))
    assert [layer.converted for layer in report] == [False, True, True]


def test_a_notebook_shows_the_same_cells_as_a_terminal():
    model = nn.ModuleDict({"<b>&": models.llama()})
    report = convert(model)
    model["<b>&"](torch.zeros(1, 4, dtype=torch.long))
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    lines = [page.findtext("p"), *(" ".join(row.itertext()) for row in page.iter("tr"))]
    assert lines == list(filter(None, rows(report)))
