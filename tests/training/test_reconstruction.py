import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24 import masks
from lightning_sp24.rules import Rule
from lightning_sp24.training import reconstruction
from tests import oracle


def correlated(tokens, features):
    mixing = torch.randn(features // 4 + 1, features)
    shared = torch.randn(tokens, len(mixing)) @ mixing / len(mixing) ** 0.5
    return (shared + 0.3 * torch.randn(tokens, features)) * torch.rand(features).add(0.2)


def prune(weight, inputs, widest, rule=Rule.ROWWISE_ABS):
    features = weight.shape[1]
    gram = torch.zeros(reconstruction.gram_shape(features, widest), device=weight.device)
    for batch in inputs.chunk(2):
        reconstruction.add_to_gram_(gram, batch)
    return reconstruction.pruner(gram, features)(weight, rule, "auto").cpu()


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


@pytest.mark.parametrize("rule", [Rule.ROWWISE_ABS, Rule.OPTIMAL])
def test_wider_blocks_lose_less(device, rule):
    weight, inputs = torch.randn(32, 128), correlated(1024, 128)
    results = (prune(weight.to(device), inputs.to(device), it, rule) for it in (128, 64, 1))
    whole, halves, wanda = (error(it, weight, inputs) for it in results)
    assert whole < halves < wanda / 2


def test_the_floor_is_wanda():
    weight, inputs = torch.randn(32, 64), correlated(256, 64)
    expected = weight * oracle.rowwise_mask(weight * inputs.norm(dim=0))
    assert (prune(weight, inputs, 1) == expected).float().mean() > 0.98  # but for the damping


@given(st.integers(1, 9), st.integers(1, 21), st.sampled_from([1, 8, 64]), st.booleans())
def test_any_shape_ends_24_from_few_tokens_and_dead_inputs(rows, features, widest, transposable):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, features).bfloat16(), torch.randn(2, features)
    inputs[:, 1::3] = 0
    pruned = prune(weight, inputs, widest, Rule.OPTIMAL if transposable else Rule.ROWWISE_ABS)
    kept = masks.compress(pruned != 0)
    assert pruned.shape == weight.shape
    assert pruned.norm() < 3 * weight.float().norm()
    assert masks.rows_fit(kept).all()
    assert masks.columns_fit(kept).all() or not transposable
