"""`prune` takes batches in any form, and keeps its own copy of them."""

import collections
import copy
import dataclasses
import threading
import types

import pytest
import torch
import transformers
from torch import nn

from lightning_sp24 import prune
from tests import models, oracle
from tests.callbacks.test_prune import bart, t5
from tests.pruning.test_oneshot import token_batches
from tests.pruning.test_replay import family

pytestmark = pytest.mark.usefixtures("quick_solvers")
REAL = torch.arange(16) < torch.arange(4, 16).unsqueeze(1)


def pruned(model, batches, **options):
    report = prune(model := copy.deepcopy(model), batches, **options)
    return torch.tensor(report.loss_after or report.output_error), model.state_dict()


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


class Whole(nn.Module):
    """Takes its batch as one argument."""

    def __init__(self):
        super().__init__()
        self.embed, self.mlp = nn.Embedding(models.VOCABULARY, 16), models.mlp()

    def forward(self, batch):
        ids = batch["input_ids"] if isinstance(batch, dict) else batch.input_ids
        return types.SimpleNamespace(embedding=self.mlp(self.embed(ids)))


FORMS = {
    "dict": dict,
    "BatchEncoding": lambda **members: transformers.BatchEncoding(members),
    "dataclass": Record,
    "namedtuple": collections.namedtuple("Pair", ["input_ids", "attention_mask"]),
    "object": types.SimpleNamespace,
}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_loader_may_refill_a_batch_of_any_form(form, is_wrapped):
    model, batches = Whole(), token_batches()

    def refilling():
        batch = FORMS[form](input_ids=(buffer := batches[0].clone()), attention_mask=REAL)
        for ids in batches:
            buffer.copy_(ids)
            yield (batch,) if is_wrapped else batch
        buffer.zero_()

    expected = pruned(model, [(Record(ids, REAL),) for ids in batches])
    oracle.assert_same(pruned(model, refilling()), expected)


def test_a_dataclass_may_hold_the_models_arguments():
    model, batches = models.llama(num_hidden_layers=1), token_batches()
    expected = pruned(model, [{"input_ids": ids, "attention_mask": REAL} for ids in batches])
    oracle.assert_same(pruned(model, [Record(ids, REAL) for ids in batches]), expected)


class Buffered(nn.Module):
    """Writes to its batch, and returns it with a result that it overwrites at each call."""

    def __init__(self):
        super().__init__()
        self.mlp, self.result = models.mlp(), torch.zeros(40, 16)

    def forward(self, batch):
        output = self.mlp(batch["rows"].mul_(batch["factors"].pop()))
        return batch | {"result": output if output.requires_grad else self.result.copy_(output)}


def test_the_error_is_that_of_the_result_whatever_the_model_overwrites():
    model, rows = Buffered(), torch.randn(3, 40, 16)
    batches, dense = [{"rows": x.clone(), "factors": [2]} for x in rows], model.mlp(2 * rows[-1])
    error = prune(model, batches).output_error
    assert error == pytest.approx((model.mlp(2 * rows[-1]).dist(dense) / dense.norm()).item())
    assert batches[0]["rows"].equal(rows[0])


def test_a_batch_that_cannot_be_copied_is_refused():
    with pytest.raises(TypeError, match=r"Batch 0 cannot be copied: .*lock"):
        prune(Whole(), [{"input_ids": token_batches()[0], "lock": threading.Lock()}])


class Encode(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = family("bert", add_cross_attention=False)

    def forward(self, features):
        features["token_embeddings"] = self.model.forward(**features)[0]  # which runs no hook
        features["sentence_embedding"] = features["token_embeddings"][:, 0]
        return features


class Dense(nn.Module):
    def __init__(self, *sides):
        super().__init__()
        self.linear = nn.Linear(*sides)

    def forward(self, features):
        features["sentence_embedding"] = self.linear(features["sentence_embedding"])
        return features


@pytest.mark.parametrize("form", ["dict", "BatchEncoding"])
def test_a_model_that_is_built_as_a_sentence_transformer(form, device):
    dense, batches = nn.Sequential(Encode(), Dense(16, 24), Dense(24, 8)).eval(), token_batches()

    def batch(ids, pad=0):
        return FORMS[form](input_ids=ids.where(REAL, pad), attention_mask=REAL.long())

    options = {"layers": ["*.encoder", "*.linear"], "device": device}
    error, weights = pruned(dense, map(batch, batches), **options)
    other_padding = pruned(dense, [batch(ids, 9) for ids in batches], **options)
    torch.testing.assert_close(other_padding, (error, weights))
    (model := copy.deepcopy(dense)).load_state_dict(weights)
    assert oracle.rows_are_24(model[2].linear.weight)
    wanted, found = (net(batch(batches[-1]))["sentence_embedding"] for net in (dense, model))
    torch.testing.assert_close(error, found.dist(wanted) / wanted.norm())


@pytest.mark.parametrize("make", [t5, bart])
def test_a_decoder_that_is_given_nothing_reads_the_encoders_text(make):
    model = make()
    batches = [{"input_ids": ids, "attention_mask": REAL} for ids in token_batches()]
    labelled = [batch | {"labels": batch["input_ids"].where(REAL, -100)} for batch in batches]
    oracle.assert_same(pruned(model, batches), pruned(model, labelled))
