"""Steps, saves, loads, copies and outside writes in any order, against a masked dense oracle."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from lightning_sp24 import Phase, Sparse24Callback
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.run import Run
from tests import oracle

SHAPE, RATE = (24, 16), 0.5


class Interleaving(RuleBasedStateMachine):
    """The oracle is `whole`, the unmasked weight, and `kept`, its mask."""

    @initialize(interval=st.sampled_from([1, 3, None]))
    def start(self, interval):
        torch.manual_seed(0)
        self.interval, self.stored, self.steps = interval, None, 0
        self.open(saved=None)
        self.whole = self.layer.weight.detach().clone()
        self.train()

    def open(self, saved, weights=None):
        self.layer = torch.nn.Linear(*SHAPE[::-1], bias=False, dtype=torch.float64)
        self.model = torch.nn.Sequential(self.layer)
        if weights:
            self.model.load_state_dict(weights)
        callback = Sparse24Callback(layers="all", schedule=[Phase(0, mask_interval=self.interval)])
        self.session = Run(callback._options, self.model, 1000, saved=saved)
        self.optimizer = torch.optim.SGD(self.model.parameters(), RATE)

    def expect(self, weight):
        torch.testing.assert_close(weight, self.whole * self.kept, rtol=1e-5, atol=1e-6)

    def computed_by(self, model):
        return model(torch.eye(SHAPE[1], dtype=torch.float64)).detach().t()

    @rule()
    def train(self):
        x, target = (torch.randn(8, size, dtype=torch.float64) for size in SHAPE[::-1])
        self.session.begin_batch(self.steps, ends_step=True, measured=False)
        F.mse_loss(self.model(x), target).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.session.end_batch(ends_step=True)

        if self.steps == 0 or (self.interval and self.steps % self.interval == 0):
            self.kept = oracle.optimal_mask(self.whole)
        masked = (self.whole * self.kept).requires_grad_()
        F.mse_loss(F.linear(x, masked), target).backward()
        self.whole, self.steps, self.is_written = (
            self.whole - RATE * masked.grad,
            self.steps + 1,
            False,
        )

    @rule()
    def evaluate(self):
        self.expect(self.computed_by(self.model))

    @precondition(lambda self: not self.is_written)
    @rule()
    def read(self):
        self.expect(self.layer.weight.detach())
        self.expect(copy.deepcopy(self.model).state_dict()["0.weight"])

    @precondition(lambda self: not self.is_written)
    @rule()
    def duplicate(self):
        self.expect(self.computed_by(copy.deepcopy(self.model)))

    @rule()
    def measure(self):
        assert self.session.measure()[0]["sp24/sparsity"] == 0.5

    @precondition(lambda self: not self.is_written)
    @rule()
    def save(self):
        weights = copy.deepcopy(self.model.state_dict())
        self.expect(weights["0.weight"])
        self.stored = weights, self.session.save().to_dict(), self.whole, self.kept, self.steps

    @precondition(lambda self: self.stored)
    @rule()
    def resume(self):
        weights, state, self.whole, self.kept, self.steps = self.stored
        self.session.finish(prune=False)
        self.open(SavedRun.from_dict(state, Sparse24Callback()._options), weights)
        self.is_written = False

    @precondition(lambda self: not self.is_written)
    @rule(how=st.sampled_from(["data", "state_dict", "load"]), is_24=st.booleans())
    def replace(self, how, is_24):
        new = torch.randn(SHAPE, dtype=torch.float64)
        self.kept = oracle.optimal_mask(new)
        # With no trace of the write, the held values stay where the new weight has zeros.
        is_24 = is_24 and (how != "data" or self.interval is None)
        self.whole, self.is_written = new * self.kept if is_24 else new, True
        if how == "load":
            self.model.load_state_dict({"0.weight": self.whole})
            self.expect(self.layer.weight.detach())
        else:
            entry = self.layer.weight.data if how == "data" else self.model.state_dict()["0.weight"]
            entry.copy_(self.whole)

    @precondition(lambda self: not self.is_written)
    @rule(how=st.sampled_from(["data", "load"]))
    def swap_in_and_out(self, how):
        own = self.layer.weight.detach().clone()
        for values in (torch.randn_like(own), own):
            if how == "load":
                self.model.load_state_dict({"0.weight": values})
            else:
                self.layer.weight.data.copy_(values)
            torch.testing.assert_close(
                self.computed_by(self.model), values * oracle.optimal_mask(values)
            )

    @precondition(lambda self: not self.is_written)
    @rule()
    def shrink(self):
        self.layer.weight.data.mul_(0.99)
        self.whole = self.whole.where(~self.kept, self.whole * 0.99)

    def teardown(self):
        if hasattr(self, "session"):
            self.session.finish(prune=True)
            self.expect(self.layer.weight.detach())


TestInterleaving = Interleaving.TestCase
TestInterleaving.settings = settings(max_examples=40, stateful_step_count=25)
