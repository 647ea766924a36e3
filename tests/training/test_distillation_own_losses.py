"""The teacher's term beside a loss that the user computes from the logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import models
from tests.training.teachers import (
    assert_close,
    expected_gradients,
    gradients,
    llama,
    mixture,
    points,
    step_in_session,
    whole_batch,
)

OWN_LOSSES = {
    "classes second": lambda logits, labels: F.cross_entropy(logits.mT, labels),
    "selected": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
    "gathered": lambda logits, labels: (
        -(logits.log_softmax(2).gather(2, labels.clamp(min=0)[..., None])[labels >= 0].mean())
    ),
    "in chunks": lambda logits, labels: sum(
        F.cross_entropy(part.mT, own, reduction="sum") / (labels >= 0).sum()
        for part, own in zip(logits.split(4, 1), labels.split(4, 1), strict=True)
    ),
}


@pytest.mark.parametrize("own", OWN_LOSSES)
def test_the_term_counts_and_scales_tokens_as_a_loss_that_the_model_never_sees(own):
    expected, batch = expected_gradients(llama(), llama(1), whole_batch()), whole_batch()
    labels = batch.pop("labels")[:, 1:]

    def loss_of(session, output):
        return session.distilled(OWN_LOSSES[own](output.logits[:, :-1], labels) / 4) * 2

    seen = step_in_session(llama(), batch, loss_of, distill=llama(1))[0]
    assert_close(seen[0], [gradient / 2 for gradient in expected])


OTHER_TERMS = {
    "entropy": lambda logits: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean(),
    "a divergence": lambda logits: F.kl_div(
        (logits / 3).log_softmax(-1), torch.full_like(logits, 1 / 64), reduction="batchmean"
    ),
    "a head on the logits": lambda logits: F.cross_entropy(
        logits.mean(1)[:, :3], torch.arange(8) % 3
    ),
}


@pytest.mark.parametrize("other", OTHER_TERMS.values(), ids=OTHER_TERMS)
def test_a_second_log_softmax_leaves_the_teachers_term_as_it_is(other):
    model, batch = llama(), whole_batch()
    labels = batch.pop("labels")[:, 1:]
    logits, targets = (network(**batch).logits for network in (model, llama(1)))
    (mixture(logits[:, :-1], targets[:, :-1], labels) + other(logits) / 3).backward()

    def loss_of(session, output):
        own = F.cross_entropy(output.logits[:, :-1].mT, labels)
        return session.distilled(own + other(output.logits))

    seen = step_in_session(llama(), batch, loss_of, distill=llama(1))[0]
    assert_close(seen[0], gradients(model.parameters()))


def test_cross_entropies_of_other_tokens_each_scale_their_own():
    model, batch = llama(), {"input_ids": (ids := whole_batch()["input_ids"])}
    early, late = ids.where(torch.arange(16) < 4, -100), ids.where(torch.arange(16) >= 4, -100)
    logits = model(ids).logits, llama(1)(ids).logits
    (mixture(*logits, early) / 10 + mixture(*logits, late)).backward()

    def loss_of(session, output):
        first, second = (F.cross_entropy(output.logits.mT, labels) for labels in (early, late))
        return session.distilled(first / 10 + second)

    seen = step_in_session(llama(), batch, loss_of, distill=llama(1))[0]
    assert_close(seen[0], gradients(model.parameters()))


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (lambda logs, ids: F.nll_loss(logs, ids) + (logs.exp() * logs).sum(), "both use one"),
        (lambda logs, ids: F.nll_loss(logs, ids) + F.kl_div(logs, logs.detach().exp()), "both use"),
        (
            lambda logs, ids: F.nll_loss(logs, ids) + F.cross_entropy(logs, ids.roll(1, 1)),
            "two cover the same",
        ),
    ],
)
def test_terms_that_cannot_be_told_apart_are_refused(own, cause):
    batch = {"input_ids": (ids := whole_batch()["input_ids"])}

    def loss_of(session, output):
        return session.distilled(own(output.logits.mT.log_softmax(1), ids))

    with pytest.raises(ValueError, match=cause):
        step_in_session(llama(), batch, loss_of, distill=llama(1))


class TwoHeads(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.auxiliary, self.head = models.mlp(), nn.Linear(16, 3), nn.Linear(16, 3)

    def forward(self, x):
        return self.auxiliary(hidden := self.body(x)), self.head(hidden)


def test_of_unnamed_heads_the_one_with_the_cross_entropy_is_taught():
    batch = next(iter(points()))
    labels, model = batch.pop("labels"), TwoHeads(0)
    mixture(model(**batch)[1], TwoHeads(1)(**batch)[1], labels).backward()

    def step(heads):
        def loss_of(session, output):
            return session.distilled(sum(F.cross_entropy(head, labels) for head in output[heads]))

        return step_in_session(TwoHeads(0), batch, loss_of, distill=TwoHeads(1))[0][0]

    assert_close(step(slice(1, 2)), gradients(model.parameters()))
    with pytest.raises(ValueError, match="several outputs of TwoHeads"):
        step(slice(2))
