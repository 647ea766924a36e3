"""DeepSpeed in two real processes, which play `zero_scenarios.py` once for all of these tests."""

import importlib.util
import re

import pytest
import torch

from tests import oracle
from tests.distributed import launch, loop, zero_scenarios
from tests.distributed.loop import CLIP, STOP
from tests.distributed.zero_scenarios import MATCHED, ODD_MODELS, ODD_OPTIONS, TRAINERS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
IN_BF16 = [("2", "bf16"), ("3", "bf16")]


@pytest.fixture(scope="module")
def pair(device, tmp_path_factory):
    return launch.play_once(zero_scenarios.main, device, tmp_path_factory, rounds=2)


@pytest.mark.parametrize(("engine", "case"), MATCHED)
def test_it_equals_one_process(pair, device, engine, case):
    outcomes = pair.values((engine, case, False))
    loop.assert_matches(outcomes, loop.alone(case, device, CLIP), case, device)
    assert outcomes[0]["masks"]


@pytest.mark.parametrize("key", TRAINERS, ids="-".join)
def test_each_trainer_equals_one_process(pair, device, key):
    loop.assert_matches(
        pair.values((*key, False)), loop.alone("sparse", device, CLIP), "sparse", device
    )


@pytest.mark.parametrize("name", ODD_MODELS)
@pytest.mark.parametrize("stage", "23")
def test_odd_weights_equal_one_process(pair, device, stage, name):
    expected = loop.alone("sparse", device, CLIP, zero_scenarios.odd_model(name), **ODD_OPTIONS)
    loop.assert_matches(pair.values((stage, name)), expected, "sparse", device)


@pytest.mark.parametrize("key", [*MATCHED, *IN_BF16, *TRAINERS], ids="-".join)
def test_new_processes_resume_exactly(pair, key):
    oracle.assert_same(pair.values((*key, True)), pair.values((*key, False)))


@pytest.mark.parametrize(
    "key", [*IN_BF16, *(it for it in MATCHED if it[1] == "sparse")], ids="-".join
)
def test_the_masters_and_the_gathered_model_are_saved_masked(pair, key):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as to_fp32

    folder, final = pair.root / "-".join(key), pair.values((*key, False))[0]["weights"]
    midway = torch.load(folder / "midway0.pt")
    dtype = midway["head.weight"].dtype
    for masters, gathered in ((to_fp32(folder), midway), (to_fp32(folder / "final"), final)):
        for name, weight in loop.matrices(masters).items():
            assert weight.dtype == torch.float32
            assert oracle.is_24_both_ways(weight)
            oracle.assert_same(weight.to(dtype).float(), gathered[name].float())


@pytest.mark.parametrize("stage", "23")
def test_the_trainers_own_file_is_the_masked_model(pair, stage):
    from safetensors.torch import load_file

    pair.values(("huggingface", stage, False))
    saved = load_file(pair.root / f"huggingface-{stage}/checkpoint-{STOP}/model.safetensors")
    assert list(map(oracle.is_24_both_ways, loop.matrices(saved).values())) == [True] * 6


@pytest.mark.parametrize("stage", "23")
def test_whole_mlps_are_refitted(pair, stage):
    (first, printed), (second, _) = pair.values((stage, "refit"))
    oracle.assert_same(first, second)
    assert all(map(oracle.rows_are_24, loop.matrices(first).values()))
    assert re.search("refitted [36] of them", printed), printed


def test_steps_that_overflow_count(pair):
    assert pair.values("overflow") == [(3, 3, 0.5)] * 2


@pytest.mark.parametrize("stage", "23")
def test_a_refresh_sends_the_masks_and_the_rows_that_ranks_share(pair, stage):
    one_bit_each = 6 * 48 * loop.WIDTH // 8
    four_rows = 4 * 48 * torch.float32.itemsize
    for sizes in pair.values((stage, "traffic")):
        assert one_bit_each <= sum(sizes) <= one_bit_each + four_rows * (stage == "2")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("stage 0", "does not support DeepSpeed at stage 0"),
        ("fp32 gradients", "does not support DeepSpeed with BF16_Optimizer"),
        ("no engine", "pass the engine as the model"),
        ("too early", "Start the session after sharding"),
    ],
)
def test_the_rest_is_refused_by_name(pair, key, message):
    for rank in pair.ranks:
        assert message in rank[key]["error"]
