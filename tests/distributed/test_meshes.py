"""Real processes, which play `mesh_scenarios.py` once for all of these tests."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests import oracle
from tests.distributed import launch, launchers, loop, mesh_scenarios, split_trainers
from tests.distributed.mesh_scenarios import matched, resumed
from tests.training import test_distillation as distillation


@pytest.fixture(scope="module")
def ranks(device, tmp_path_factory):
    return lambda count: launch.play_once(
        mesh_scenarios.main, device, tmp_path_factory, count, rounds=2
    )


def each(keys):
    cases = [(count, *key) for count in (2, 4) for key in (*keys(count), ("lightning", "sparse"))]
    return pytest.mark.parametrize(("count", "engine", "case"), cases)


@each(matched)
def test_it_equals_one_process(ranks, device, count, engine, case):
    outcomes = ranks(count).values((engine, case, False))
    loop.assert_matches(outcomes, loop.alone(case, device), case, device)
    assert outcomes[0]["masks"]


@pytest.mark.parametrize(("family", "case"), split_trainers.PLANNED)
def test_transformers_tp_plan_equals_one_process(ranks, device, family, case):
    expected = split_trainers.with_tp_plan(family, case, device)
    loop.assert_matches(ranks(2).values((family, case)), expected, case, device)


def test_the_huggingface_trainer_equals_one_process(ranks, device, tmp_path):
    expected = split_trainers.in_huggingface(device, tmp_path, is_split=False)
    loop.assert_matches(ranks(2).values("huggingface"), expected, "sparse", device)


def test_the_teachers_term_is_scaled_as_the_trainer_scales_a_split_models_loss(ranks, device):
    if device != "cpu":
        pytest.skip("its oracle and its tolerance are for fp32")
    model, batch = split_trainers.pretrained("llama"), distillation.whole_batch()
    expected = distillation.expected_gradients(model, distillation.llama(1), batch)
    model(**batch).loss.backward()
    for plain, distilled in ranks(2).values("distilled"):
        scale = plain[-1].norm() / model.lm_head.weight.grad.norm()
        distillation.assert_close([gradient / scale for gradient in distilled], expected)


@each(resumed)
def test_new_processes_resume_exactly(ranks, count, engine, case):
    again, unbroken = (ranks(count).values((engine, case, it)) for it in (True, False))
    oracle.assert_same(again, unbroken)


@pytest.mark.parametrize(("name", "case"), launchers.PLAYED)
def test_fabric_and_accelerate_equal_one_process_and_resume_exactly(ranks, device, name, case):
    if device != "cpu":
        pytest.skip("they are played on a CPU only")
    again, unbroken = (ranks(2).values((name, case, it)) for it in (True, False))
    loop.assert_matches(unbroken, loop.alone(case), case, device)
    assert unbroken[0]["masks"]
    oracle.assert_same(again, unbroken)


@pytest.mark.parametrize("count", [2, 4])
def test_a_checkpoint_resumes_at_another_degree(ranks, device, count):
    expected = loop.alone("sparse", device)
    loop.assert_matches(ranks(count).values("resharded"), expected, "sparse", device)


@pytest.mark.parametrize(("count", "engine"), [(2, "tp"), (4, "fsdp2 tp")])
def test_the_shards_are_saved_masked(ranks, device, count, engine, tmp_path):
    dcp_to_torch_save(ranks(count).root / f"{engine}-sparse", tmp_path / "whole")
    saved = torch.load(tmp_path / "whole")["model"]
    assert list(map(oracle.is_24_both_ways, loop.matrices(saved).values())) == [True] * 6


@pytest.mark.parametrize("engine", ["sp", "tp unfused"])
def test_a_step_fuses_its_mlps_and_adds_no_collective(ranks, engine):
    for step in ranks(2).values((engine, "one step")):
        assert (step["ours"], step["fused"]) == ([], 0 if "unfused" in engine else 2)
        assert step["extra"] <= 0


@pytest.mark.parametrize("count", [2, 4])
def test_layers_that_are_not_split_stay_equal_under_an_estimated_wgrad(ranks, count):
    first, *others = ranks(count).values("replicas")
    oracle.assert_same(others, [first] * len(others))


def test_fp8_differs_from_one_process_by_its_scales_only(ranks, device):
    def alone(fp8):
        model = loop.network(hidden=64)
        return loop.alone("speedup", device, model=model, fp8=fp8, layers="blocks.0.*")["weights"]

    split, start = ranks(2).values("fp8")[0]["weights"], loop.network(hidden=64).state_dict()
    rounded, exact = alone("all"), alone(False)
    name = "blocks.1.down.weight"  # which is dense throughout
    update = (rounded[name] - start[name]).norm()
    assert (split[name] - rounded[name]).norm() < 0.2 * update
    assert (split[name] - exact[name]).norm() > 0.005 * update


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("pipeline", "ranks that convert different layers"),
        ("cut tiles", "tensor parallelism for blocks.0.gate (its shards cut 4x4 tiles)"),
        ("activations", "tensor parallelism for blocks.0.down (its input is to be pruned)"),
    ],
)
def test_the_rest_is_refused_by_layer_name(ranks, key, message):
    for rank in ranks(2).ranks:
        assert message in rank[key]["error"]
