"""Training a mixture whose experts are ordinary MLPs in a ModuleList."""

import copy

import pytest
import torch
from torch import nn

from lightning_sp24 import Sparse24Session, Sparse24Warning, convert, restore
from tests import models, oracle
from tests.training import loops

STEPS = 8
strict = pytest.mark.filterwarnings(
    "error::lightning_sp24.Sparse24Warning", "ignore:.*but no speed-up"
)


class Mixture(nn.Module):
    """Only the first `reached` experts get tokens, and the others are not called."""

    def __init__(self, reached=2):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.reached = nn.Linear(16, 3), reached
        self.experts = nn.ModuleList(models.mlp() for _ in range(3))

    def forward(self, x):
        scores, routing = self.gate(x).softmax(1)[:, : self.reached].max(1)
        output = torch.zeros_like(x)
        for index in routing.unique().tolist():
            output[routing == index] = self.experts[index](x[routing == index])
        return output * scores[:, None]


def are_24(mixture):
    return [all(oracle.rows_are_24(it.weight) for it in mlp[::2]) for mlp in mixture.experts]


def start(model, **options):
    optimizer = loops.sgd(model.parameters())
    return Sparse24Session(model, optimizer, total_steps=STEPS, **options), optimizer


@strict
def test_an_expert_that_gets_no_token_ends_24_and_the_router_dense(device):
    model = Mixture().to(device)
    idle = model.experts[2][0].weight.detach().cpu().clone()
    session, optimizer = start(model)
    with session:
        loops.train(model, [optimizer], range(STEPS))
        saved = model.state_dict()["experts.2.0.weight"].cpu()
    assert are_24(model) == [True] * 3
    assert saved.equal(idle * oracle.optimal_mask(idle))
    assert model.gate.weight.all()
    assert session.summary().is_sparse


@strict
def test_an_expert_that_is_first_reached_in_evaluation_is_masked_there():
    session, optimizer = start(model := Mixture(reached=1))
    with session:
        loops.train(model, [optimizer], range(STEPS))
        model.reached = 3
        with torch.no_grad():
            during = model(loops.inputs(0, rows=64))
    torch.testing.assert_close(during, model(loops.inputs(0, rows=64)))
    assert are_24(model) == [True] * 3


def test_calibration_names_the_expert_that_it_never_saw():
    session, optimizer = start(model := Mixture(), recipe="prune")
    with (
        pytest.warns(Sparse24Warning, match=r"by magnitude: .*experts\.2 \(0 tokens\)"),
        session,
    ):
        loops.train(model, [optimizer], range(STEPS))
    assert are_24(model) == [True] * 3


@pytest.mark.parametrize("recipe", ["sparse", "prune"])
@pytest.mark.parametrize("stop", [1, 4])
def test_a_run_resumes_exactly_before_an_expert_is_first_reached(recipe, stop):
    def train(model, optimizer, steps):
        for step in steps:
            model.reached = 1 if step < 6 else 3
            loops.train(model, [optimizer], [step])

    session, optimizer = start(whole := Mixture(), recipe=recipe)
    with session:
        train(whole, optimizer, range(stop))
        saved = copy.deepcopy([it.state_dict() for it in (whole, optimizer, session)])
        train(whole, optimizer, range(stop, STEPS))
    session, optimizer = start(resumed := Mixture(), recipe=recipe)
    with session:
        for it, state in zip((resumed, optimizer, session), saved, strict=True):
            it.load_state_dict(state)
        train(resumed, optimizer, range(stop, STEPS))
    oracle.assert_same(resumed.state_dict(), whole.state_dict())


def test_a_frozen_expert_and_a_mixture_that_is_never_called_stay_dense():
    model = nn.ModuleDict({"trained": Mixture(), "spare": Mixture()})
    model.trained.experts[2].requires_grad_(False)
    session, optimizer = start(model)
    with pytest.warns(Sparse24Warning, match="stay dense"), session:
        loops.train(
            model, [optimizer], range(STEPS), call=lambda it, x: loops.loss_of(it.trained, x)
        )
    assert are_24(model.trained) + are_24(model.spare) == [True, True] + [False] * 4


@strict
def test_restoring_prunes_the_expert_that_was_never_called():
    convert(model := Mixture())
    model(loops.inputs(0))
    restore(model)
    assert are_24(model) == [True] * 3


def test_with_no_mlp_to_find_auto_still_leaves_the_router():
    model = nn.Sequential(Mixture(), nn.Linear(16, 16))
    model[0].experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    assert [it.name for it in convert(model).skipped] == ["0.gate"]
