"""Real processes, which play `mixture_scenarios.py` once for all of these tests."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests import mixtures, oracle
from tests.distributed import launch, loop, mixture_scenarios
from tests.distributed.mixture_scenarios import FAMILIES, MATCHED, RESUMED


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch.play_once(mixture_scenarios.main, "cpu", tmp_path_factory, rounds=2)


@pytest.mark.parametrize(("engine", "family", "case"), MATCHED)
def test_it_equals_one_process(ranks, engine, family, case):
    outcomes = ranks.values((engine, family, case, False))
    loop.assert_matches(
        outcomes,
        mixture_scenarios.train(mixture_scenarios.mixture(family, case), case),
        case,
        "cpu",
    )
    assert "layers.0.mlp.experts.down_proj" in outcomes[0]["masks"]


@pytest.mark.parametrize("key", RESUMED, ids=" ".join)
def test_new_processes_resume_exactly(ranks, key):
    oracle.assert_same(*(ranks.values((*key, it)) for it in (True, False)))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shards_are_saved_masked(ranks, family, tmp_path):
    dcp_to_torch_save(ranks.root / f"fsdp2-{family}-sparse", tmp_path / "whole")
    model = mixture_scenarios.mixture(family, "sparse")
    model.load_state_dict(torch.load(tmp_path / "whole")["model"])
    assert mixtures.are_24(model) == [True, True]


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_fused_heads_estimate_is_averaged_over_the_ranks(ranks, engine):
    first, second = ranks.values(("head", engine))
    exact = mixture_scenarios.head_gradient(None, "cpu")
    assert first.equal(second)
    assert 0.002 < (first - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("key", ["ep", "cut"])
def test_experts_that_are_split_are_refused_by_name(ranks, key):
    for rank in ranks.ranks:
        assert "stacked experts for model.layers.0.mlp.experts.gate_up_proj" in rank[key]["error"]
    assert ranks.values("excluded") == [["self_attn"]] * 2


def test_tensor_parallelism_trains_the_experts_that_it_leaves_whole(ranks):
    if "stacked experts for" in ranks.ranks[0]["tp"].get("error", ""):
        pytest.skip("this transformers splits them")
    expected = mixture_scenarios.train(mixture_scenarios.mixture("mixtral", "sparse", 4), "sparse")
    loop.assert_matches(ranks.values("tp"), expected, "sparse", "cpu")


@pytest.mark.parametrize("key", ["fsdp1", "converted first", "zero2", "zero3"])
def test_other_engines_leave_them_dense_and_say_so(ranks, key):
    if "zero" in key:
        pytest.importorskip("deepspeed")
    assert ranks.values(key) == [["self_attn"]] * 2
    assert "These experts stay dense (" in ranks.ranks[0][key]["warnings"]
