"""Attention is refitted as a whole, for as long as that helps."""

import copy

import pytest
import torch
import transformers

from lightning_sp24 import Sparse24Warning, prune
from lightning_sp24.pruning.oneshot import attention
from lightning_sp24.pruning.solve import descent
from tests import models, oracle
from tests.pruning.test_oneshot import quick

ATTENTION = ["*.self_attn.*", "*.attn.*"]


def batches_of(count, padding=None):
    ids = torch.randint(3, 64, (count, 8, 24), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(24) < 18).expand(8, -1)
    if padding is None:
        return [{"input_ids": rows} for rows in ids]
    return [{"input_ids": rows.where(mask, padding), "attention_mask": mask} for rows in ids]


def pruned(dense, batches, **options):
    layers = ATTENTION[dense.config.model_type == "gpt2"]
    prune(model := copy.deepcopy(dense), batches, layers=layers, **options)
    return model


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.float32), ("gpt2", torch.float16)])
def test_it_brings_unseen_outputs_nearer_under_the_same_masks(family, dtype, device, monkeypatch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.2)
    config.intermediate_size = 32
    dense = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    *batches, unseen = batches_of(11)
    refitted = pruned(dense, batches, device=device)
    monkeypatch.setattr(attention, "FEWEST_BATCHES", 99)
    plain = pruned(dense, batches, device=device)
    errors = [
        (it(**unseen).logits - dense(**unseen).logits).float().norm() for it in (refitted, plain)
    ]
    assert errors[0] < 0.97 * errors[1]
    for new, old in zip(refitted.parameters(), plain.parameters(), strict=True):
        assert (new == 0).equal(old == 0)


@quick
def test_padding_does_not_count(monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_GAIN", -9)
    dense = models.llama(num_hidden_layers=1).eval()
    first, second = (pruned(dense, batches_of(10, padding)).state_dict() for padding in (5, 9))
    torch.testing.assert_close(first, second)


@quick
@pytest.mark.parametrize("outcome", [-1.0, torch.nan, "raises"])
def test_a_fit_that_does_not_help_is_dropped_and_is_the_last(outcome, monkeypatch, recwarn):
    def ruined(start, *_):
        calls.append(start)
        return {name: weight * outcome for name, weight in start.items()}

    dense, calls = models.llama(num_hidden_layers=2).eval(), []
    monkeypatch.setattr(descent, "descend", ruined)
    found = pruned(dense, batches_of(10))
    warned = [caught for caught in recwarn if caught.category is Sparse24Warning]
    assert (len(calls), len(warned)) == (1, outcome == "raises")
    monkeypatch.setattr(attention, "FEWEST_BATCHES", 99)
    oracle.assert_same(found.state_dict(), pruned(dense, batches_of(10)).state_dict())
