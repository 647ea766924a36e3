"""Which layers `layers="auto"` stands for under each recipe."""

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import Phase, Sparse24Session, convert, restore
from lightning_sp24.conversion.structure import find_attention_projections, find_first_blocks
from tests import models, oracle
from tests.callbacks import runs
from tests.training import loops

MLPS = {f"{i}.mlp" for i in (0, 1)}
BLOCKS = MLPS | {f"{i}.self_attn" for i in (0, 1)}


def parts(report):
    return {".".join(it.name.split(".")[-3:-1]) for it in report.converted}


def report_of(model, **options):
    optimizer = loops.sgd(model.parameters())
    with Sparse24Session(model, optimizer, total_steps=4, **options) as session:
        loops.train(model, [optimizer], range(4), call=lambda it, _: it(**runs.probe()).loss)
    return session.report()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"recipe": "speedup"}, BLOCKS),
        ({"recipe": "dense", "fp8": "all"}, BLOCKS),
        ({"recipe": "speedup", "exclude": "*.self_attn"}, MLPS),
        ({"recipe": "speedup", "exclude": "*.layers.1"}, {"0.mlp", "0.self_attn"}),
        ({"recipe": "speedup", "layers": "mlp"}, MLPS),
        ({"recipe": "speedup", "layers": "all"}, BLOCKS),
        ({"recipe": "speedup", "schedule": [Phase(0)]}, MLPS),
        ({"recipe": "sparse", "fp8": "all"}, MLPS),
    ],
)
def test_the_recipe_has_a_say_only_where_the_user_leaves_the_choice(options, expected):
    assert parts(report_of(models.llama(), **options)) == expected


def test_a_model_that_the_user_has_converted_ends_dense_throughout():
    convert(model := models.llama())
    assert parts(report_of(model, recipe="speedup")) == MLPS
    restore(model)
    assert not any(map(oracle.rows_are_24, models.mlp_weights(model).values()))


@pytest.mark.parametrize("began_with", ["auto", "mlp"])
@pytest.mark.parametrize("make_run", runs.RUNS.values())
def test_a_run_resumes_exactly_with_the_layers_that_it_had(make_run, began_with, device, tmp_path):
    def run(layers, folder):
        torch.manual_seed(0)
        return make_run(
            models.llama(), tmp_path / folder, 6, device, recipe="speedup", layers=layers
        )

    whole = run(began_with, "whole").fit()
    resumed = run("auto", "resumed").fit(whole.checkpoint(2))
    assert parts(resumed.callback.report()) == (BLOCKS if began_with == "auto" else MLPS)
    oracle.assert_same(runs.weights(resumed.model), runs.weights(whole.model))


def test_a_first_block_is_neither_a_whole_stack_nor_an_expert():
    def stack():
        return nn.Sequential(models.mlp(), models.mlp())

    model = nn.Sequential(stack(), stack())
    assert find_first_blocks(model) == {it[0][i] for it in model for i in (0, 2)}
    assert not find_first_blocks(nn.ModuleDict({"experts": stack()}))
    assert not find_first_blocks(models.mlp())


@pytest.mark.parametrize("family", ["mamba", "bamba"])
def test_mambas_projections_are_not_attention(family):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
        assert not find_attention_projections(transformers.AutoModel.from_config(config))
