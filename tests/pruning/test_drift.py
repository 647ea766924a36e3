"""Each layer is fitted to what the dense model computes, from what the pruned one gives it."""

import copy

import pytest
import torch
from torch import nn

from lightning_sp24 import prune
from lightning_sp24.pruning.oneshot import job
from lightning_sp24.pruning.oneshot.replay import Replay
from lightning_sp24.pruning.solve import layer_solver, mlp_solver
from tests import models
from tests.pruning.test_oneshot import quick, token_batches
from tests.pruning.test_replay import GEMMA, family, ids


class Residual(nn.Module):
    """It writes to its input and to its first layer's output."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 24), nn.ReLU(inplace=True), nn.Linear(24, 8))

    def forward(self, x):
        return x.add_(self.mlp(x))


def regressed(layer, inputs, targets):
    inputs, missing = inputs.double(), (targets - layer(inputs)).double()
    gram, (tokens, width) = inputs.T @ inputs, inputs.shape
    ridge = (0.01 + width / tokens) * gram.trace() / width * torch.eye(width)
    return (layer.weight + torch.linalg.solve(gram + ridge, inputs.T @ missing).T).float()


@quick
@torch.no_grad()
def test_the_solvers_are_given_the_regression_on_the_dense_models_values(device, monkeypatch):
    dense, batches = nn.Sequential(Residual(), Residual()), torch.randn(4, 100, 8)
    model, given, samples, solve = copy.deepcopy(dense), [], [], layer_solver.prune
    monkeypatch.setattr(layer_solver, "prune", lambda w, *a: given.append(w.cpu()) or solve(w, *a))
    monkeypatch.setattr(mlp_solver, "refit", lambda *arguments: samples.append(arguments[3]))
    monkeypatch.setattr(layer_solver, "gemm_dtype", lambda _: torch.float32)
    prune(model, [*batches], device=device)

    wanted = dense[0](batches[:-1].flatten(0, 1).clone())
    stream = model[0](batches[:-1].flatten(0, 1).clone())
    (up, _, down), hidden = dense[1].mlp, model[1].mlp[:2](stream)
    to_add = dense[1](wanted.clone()) - stream
    assert given[0].equal(dense[0].mlp[0].weight)
    torch.testing.assert_close(given[2], regressed(up, stream, up(wanted)))
    fitted = 300 - 300 // 16  # the rest judge the refit
    torch.testing.assert_close(given[3], regressed(down, hidden[:fitted], to_add[:fitted]))
    pairs = torch.cat((stream, to_add), 1)
    torch.testing.assert_close(samples[1].float().cpu(), pairs, rtol=2**-7, atol=1e-5)


def test_following_the_dense_model_beats_pruning_each_block_by_itself(monkeypatch):
    monkeypatch.setattr("lightning_sp24.pruning.budget.REFIT_STEPS", 40)
    dense = models.llama(num_hidden_layers=3, initializer_range=0.1).eval()
    *batches, unseen = token_batches(5, 48)

    def error():
        prune(model := copy.deepcopy(dense), batches, layers="all")
        return (model(unseen).logits - dense(unseen).logits).square().sum()

    followed = error()
    monkeypatch.setattr(job, "find_stages", lambda *_: None)
    assert followed < 0.95 * error()


@quick
def test_blocks_without_stages_cost_no_pass_of_the_dense_model(monkeypatch):
    advanced, advance = [], Replay.advance
    monkeypatch.setattr(Replay, "advance", lambda *it: advanced.append(it[0]) or advance(*it))
    prune(family("bert"), [ids() for _ in range(3)], layers="all")
    assert len(set(advanced)) == 1


LLAMA = "q_proj+k_proj+v_proj o_proj gate_proj+up_proj down_proj", "o_proj down_proj"
NEOX = "query_key_value dense dense_h_to_4h dense_4h_to_h", "dense dense_4h_to_h"
OPT = "q_proj+k_proj+v_proj out_proj fc1 fc2", "out_proj fc2"
CASES = {
    "llama": (models.llama, "all", LLAMA),
    "bf16": (lambda: models.llama(initializer_range=0.1).bfloat16(), "all", LLAMA),
    "a dense writer": (models.llama, "auto", ("gate_proj+up_proj down_proj", "#3 down_proj")),
    "parallel": (lambda: family("gpt_neox"), "all", NEOX),
    "flattened": (lambda: family("opt", ffn_dim=24, word_embed_proj_dim=16), "all", OPT),
    "a norm after the sum": (lambda: family("bert"), "all", None),
    "a norm before the sum": (lambda: family("gemma2", **GEMMA), "all", None),
}


@quick
@pytest.mark.parametrize("case", CASES)
def test_the_stages_and_the_writers_are_found_by_their_values(case, monkeypatch):
    (make, layers, expected), found, find = CASES[case], [], job.find_stages
    monkeypatch.setattr(job, "find_stages", lambda *it: found.append(find(*it)) or found[-1])
    prune(make(), [ids() for _ in range(3)], layers=layers)

    def short(names, separator):
        return separator.join(it.rpartition(".")[2] for it in names)

    for it in found[:2]:
        groups = it and " ".join(short(group, "+") for group in it.groups)
        assert (it and (groups, short(it.writers, " "))) == expected
    assert len(found) >= 2
