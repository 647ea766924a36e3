import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import baselines
from lightning_sp24 import masks
from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.rules import Rule
from tests import oracle


def correlated(tokens, features):
    mixing = torch.randn(features // 4 + 1, features)
    shared = torch.randn(tokens, len(mixing)) @ mixing / len(mixing) ** 0.5
    return (shared + 0.3 * torch.randn(tokens, features)) * torch.rand(features).add(0.2)


def curvature(rows, widest, damping):
    gram = torch.zeros(layer_solver.gram_shape(rows.shape[1], widest), device=rows.device)
    for batch in rows.chunk(2):
        layer_solver.add_to_gram_(gram, batch)
    return Curvature.of(gram, rows.shape[1], damping)


def prune(weight, inputs, widest, rule=Rule.ROWWISE_ABS, gradients=None):
    outputs = Curvature.flat(len(weight), weight.device)
    if gradients is not None and widest > 1:
        outputs = curvature(gradients, widest, layer_solver.OUTPUT_DAMPING)
    inputs = curvature(inputs, widest, layer_solver.INPUT_DAMPING)
    return layer_solver.prune(weight, inputs, outputs, rule, "auto").cpu()


def error(pruned, weight, inputs):
    return (inputs @ (pruned - weight).T).square().sum().item()


def test_the_kept_values_are_the_least_squares_fit(device):
    weight, inputs = torch.randn(8, 64), correlated(512, 64)
    pruned = prune(weight.to(device), inputs.to(device), 64)
    best = torch.zeros_like(weight)
    for row, kept in enumerate(pruned != 0):
        target = (inputs @ weight[row]).unsqueeze(1)
        best[row, kept] = torch.linalg.lstsq(inputs[:, kept], target).solution[:, 0]
    assert error(pruned, weight, inputs) == pytest.approx(error(best, weight, inputs), rel=0.05)


def test_it_loses_far_less_than_sparsegpt_on_correlated_inputs(device):
    weight, inputs = torch.randn(64, 128), correlated(1024, 128)
    ours = prune(weight.to(device), inputs.to(device), 128)
    theirs = baselines.sparsegpt(weight, inputs.T @ inputs)
    assert error(ours, weight, inputs) < 0.39 * error(theirs, weight, inputs)


@pytest.mark.parametrize("rule", [Rule.ROWWISE_ABS, Rule.OPTIMAL])
def test_wider_blocks_lose_less(device, rule):
    weight, inputs = torch.randn(32, 128), correlated(1024, 128)
    results = (prune(weight.to(device), inputs.to(device), it, rule) for it in (128, 64, 1))
    whole, halves, wanda = (error(it, weight, inputs) for it in results)
    assert whole < halves < wanda / 2


@pytest.mark.parametrize("widest", [64, 32])
def test_errors_go_where_the_gradients_do_not_look(device, widest):
    weight, inputs, gradients = torch.randn(64, 64), correlated(512, 64), correlated(512, 64)
    problem = weight.to(device), inputs.to(device), widest
    blind, guided = prune(*problem), prune(*problem, gradients=gradients.to(device))
    blind, guided = (error(gradients @ it, gradients @ weight, inputs) for it in (blind, guided))
    assert guided < 0.8 * blind


def test_the_floor_is_wanda():
    weight, inputs = torch.randn(32, 64), correlated(256, 64)
    pruned, expected = prune(weight, inputs, 1), oracle.rowwise_mask(weight * inputs.norm(dim=0))
    assert ((pruned != 0) == expected).float().mean() > 0.98  # but for the damping
    torch.testing.assert_close(pruned, weight * (pruned != 0))


@given(st.integers(1, 9), st.integers(1, 21), st.sampled_from([1, 8, 64]), st.booleans())
def test_any_shape_ends_24_from_few_tokens_and_dead_inputs(rows, features, widest, transposable):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, features).bfloat16(), torch.randn(2, features)
    inputs[:, 1::3] = 0
    rule = Rule.OPTIMAL if transposable else Rule.ROWWISE_ABS
    pruned = prune(weight, inputs, widest, rule, 1e-9 * torch.randn(2, rows))
    kept = masks.compress(pruned != 0)
    assert pruned.shape == weight.shape
    assert pruned.norm() < 3 * weight.float().norm()
    assert masks.rows_fit(kept).all()
    assert masks.columns_fit(kept).all() or not transposable
