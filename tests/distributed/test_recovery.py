"""Two processes recover, and distil beside a fused loss, as one does."""

import pytest
import torch

from tests import oracle
from tests.distributed import launch, recovery_scenarios
from tests.training.teachers import assert_close, llama, whole_batch
from tests.training.test_distillation_without_logits import expected_gradients


@pytest.fixture(scope="module")
def results(device, tmp_path_factory):
    return launch.play_once(recovery_scenarios.main, device, tmp_path_factory)


@pytest.mark.filterwarnings("ignore:Recovery has made")
def test_each_rank_ends_with_the_model_that_one_process_would(results, device):
    first, second = results.values("recovered")
    oracle.assert_same(first, second)
    alone = recovery_scenarios.recovered(device)
    tolerance = 1e-5 if device == "cpu" else 5e-3
    torch.testing.assert_close(first, alone, rtol=0, atol=tolerance)


def test_a_sharded_recovery_goes_on_from_its_checkpoint(results, device):
    for saved, resumed, unbroken in results.values("resumed"):
        assert saved == ["after-24"]
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=5e-3 * (device == "cuda"))


def test_ranks_with_different_batches_are_refused(results):
    assert all("same model" in message for message in results.values("other batches"))


def test_a_sharded_head_takes_the_estimates_unless_its_weight_is_freed(results):
    for kept, freed in zip(*map(results.values, ("frees=False", "frees=True")), strict=True):
        assert 0.01 < min(kept) < max(kept) < 0.6
        assert freed[1] < 1e-3


@pytest.mark.parametrize("layout", recovery_scenarios.LAYOUTS)
def test_the_term_beside_a_fused_loss_is_the_whole_batchs(results, layout):
    pytest.importorskip("trl")
    (model := llama())(**whole_batch()).loss.backward()
    pairs = zip(expected_gradients(llama(), llama(1)), model.parameters(), strict=True)
    expected = [mixed - weight.grad / 3 for mixed, weight in pairs]
    for seen in results.values(layout):
        assert_close(seen, expected)
