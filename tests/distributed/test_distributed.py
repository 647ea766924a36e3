"""DDP and FSDP in two real processes, which play `scenarios.py` once for all of these tests."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests import models, oracle
from tests.callbacks import runs
from tests.callbacks.runs import small_llama
from tests.distributed import engines, launch, scenarios


@pytest.fixture(scope="module")
def pair(device, tmp_path_factory):
    return launch.play_once(scenarios.main, device, tmp_path_factory, most_shares=4)


def mlp_weights(outcome):
    found = outcome["weights"].items()
    return {name: weight for name, weight in found if ".mlp." in name and weight.dim() == 2}


@pytest.mark.parametrize("key", scenarios.EQUAL_TO_ONE_PROCESS, ids="-".join)
def test_two_ranks_agree_and_equal_one_process(pair, device, key, tmp_path):
    trainer, _, case = key
    first, second = pair.values(key)
    oracle.assert_same(first, second)
    alone = scenarios.FITS[trainer]("single", case, device, tmp_path)
    if case == "prune":  # whose solver lets rounding decide some of its many choices
        for name, weight in mlp_weights(first).items():
            alike = (weight == 0) == (alone["weights"][name] == 0)
            assert alike.float().mean() > (0.98 if device == "cpu" else 0.75), name
        return
    if device == "cpu":
        torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-5)
        return
    # In bf16 the ranks round their gradients apart, which decides a few near ties otherwise.
    assert first["stats"] == pytest.approx(alone["stats"], abs=5e-3)
    close = {
        name: torch.isclose(weight, alone["weights"][name], rtol=0.02, atol=2e-3).float()
        for name, weight in first["weights"].items()
    }
    # One entry of a bias is already 3% of it, so the vectors are judged together.
    vectors = torch.cat([close.pop(name) for name in list(close) if close[name].dim() == 1])
    for name, entries in (close | {"vectors": vectors}).items():
        assert entries.mean() > 0.97, name


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("trainer", scenarios.FITS)
def test_a_rowwise_checkpoint_keeps_its_zeros(pair, trainer, engine):
    start = engines.rowwise_llama().state_dict()
    for name, weight in mlp_weights(pair.values((trainer, engine, "keep"))[0]).items():
        assert torch.equal(weight == 0, start[name] == 0)
        assert not torch.equal(weight, start[name])


def test_ddp_distils_from_a_lightning_modules_own_forward(pair):
    first, second = pair.values("logits of the module")
    assert first == second > 0


@pytest.mark.parametrize("key", [*scenarios.RESUMED, "calibration", "teacher"], ids=str)
def test_resuming_is_exact(pair, key):
    for unbroken, resumed in pair.values(key):
        oracle.assert_same(resumed, unbroken)


@pytest.mark.parametrize("key", scenarios.RESUMED, ids=str)
def test_a_checkpoint_holds_the_masked_model(pair, key, tmp_path):
    trainer, engine, one_file = key
    folder, merged = scenarios.folder_for(pair.root, *key), tmp_path / "merged.pt"
    if trainer == "lightning":
        path = folder / f"step={engines.STEPS}.ckpt"
        if not one_file:
            dcp_to_torch_save(path, merged)
        entry = "model" if engine == "fsdp1" and not one_file else "state_dict"
        stored = torch.load(path if one_file else merged, "cpu")[entry]
        loaded = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    elif one_file:
        path = folder / f"checkpoint-{engines.STEPS}"
        loaded = runs.HuggingFaceRun.load_plainly(path).state_dict()
    else:
        dcp_to_torch_save(folder / f"checkpoint-{engines.STEPS}" / "pytorch_model_fsdp_0", merged)
        loaded = torch.load(merged)["model"]
    unbroken, _ = pair.values(key)[0]
    oracle.assert_same(dict(loaded), unbroken["weights"])
    assert all(map(oracle.is_24_both_ways, mlp_weights(unbroken).values()))


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
def test_a_sharded_run_saves_the_same_state_after_fit(pair, engine):
    folder = scenarios.folder_for(pair.root, "lightning", engine, True)
    paths = folder / "after.ckpt", folder / f"step={engines.STEPS}.ckpt"
    runs.assert_same_state(*map(runs.LightningRun.state, paths))


def test_the_best_model_is_loaded_under_fsdp2(pair):
    best = runs.HuggingFaceRun.load_plainly(pair.root / "best" / "checkpoint-2")
    for outcome in pair.values("best model in huggingface"):
        oracle.assert_same(outcome["weights"], dict(best.state_dict()))
        assert all(map(oracle.is_24_both_ways, mlp_weights(outcome).values()))


def test_ddp_all_reduces_only_the_kept_half_in_sparse_mode(pair):
    model = small_llama()
    whole = 4 * model.num_parameters()
    converted = 4 * sum(weight.numel() for weight in models.mlp_weights(model).values())
    by_step = [whole] * 3 + [whole - converted // 2] * 2
    assert pair.values("traffic") == [by_step] * 2
    assert pair.values("traffic in huggingface") == [sum(by_step)] * 2


def test_another_communication_hook_is_kept_with_a_warning(pair):
    pair.values("with_another_hook")
    assert "all-reduce whole gradients" in pair.ranks[0]["with_another_hook"]["warnings"]


def test_calibration_sums_over_the_ranks(pair, device, tmp_path):
    pair.values("calibration")
    engines.fit_lightning("single", "prune", device, tmp_path)
    both, alone = (
        runs.LightningRun.state(folder / "step=2.ckpt")["calibration"]["grams"]
        for folder in (pair.root / "calibration", tmp_path)
    )
    assert len(both) == len(alone) == 8
    for name, gram in alone.items():
        expected = 4 * gram if name.endswith(":outputs") else gram  # a rank's loss is a mean
        assert (both[name] - expected).norm() < (
            1e-4 if device == "cpu" else 0.05
        ) * expected.norm()


@pytest.mark.parametrize("engine", scenarios.REFITTING)
def test_rank_0_refits_whole_mlps_on_every_ranks_tokens(pair, device, engine):
    first, second = pair.values(("refit", engine))
    alone = scenarios.refitting("single", device)
    assert "given" not in second
    tolerance = 0.01 if device == "cpu" else 0.05
    torch.testing.assert_close(first["given"], alone["given"], rtol=tolerance, atol=tolerance)
    oracle.assert_same(first["weights"], second["weights"])
    for name, weight in first["found"].items():
        torch.testing.assert_close(
            second["weights"][f"{name.removeprefix('model.')}.weight"], weight
        )


def test_layers_that_only_one_rank_calls_are_calibrated(pair):
    first, second = pair.values("conditional calibration")
    oracle.assert_same(first, second)
    assert all((w == 0).float().mean() == 0.5 for w in first["weights"].values() if w.dim() == 2)
    assert "by magnitude" not in pair.ranks[0]["conditional calibration"]["warnings"]


def test_layers_that_only_one_rank_calls_stay_in_step(pair):
    first, second = pair.values("conditional_layers")
    oracle.assert_same(first, second)
    assert all(oracle.is_24_both_ways(w) for w in first["weights"].values() if w.dim() == 2)


def test_a_failure_under_fsdp2_leaves_a_24_model(pair):
    for steps, outcome in pair.values("failure"):
        assert steps == 2
        assert [oracle.is_24_both_ways(w) for w in mlp_weights(outcome).values()] == [True] * 3


def test_sharding_keeps_no_copy_of_a_weight_for_backward(pair):
    one_bit_per_weight = 3 * 128 * 512 // 8
    for held in pair.values("memory_held_for_backward"):
        assert held["sparse"] <= held["dense"] + one_bit_per_weight


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("flat parameters", "does not support FSDP1 with use_orig_params=False"),
        ("teacher under fsdp1", "distill=True cannot copy a model under FSDP1"),
        ("fsdp1 in huggingface", "does not support FSDP1 in the HuggingFace Trainer"),
    ],
)
def test_other_engines_are_refused_by_name(pair, key, message):
    for rank in pair.ranks:
        assert message in rank[key]["error"]


def test_the_estimates_noise_differs_between_ranks_and_steps(pair):
    first, second = pair.values("estimate_noise")
    assert len({*first, *second}) == 6


def test_a_branch_that_only_another_rank_calls_is_saved_24(pair):
    saved, _ = pair.values("branch of rank 1")
    matrices = [it for it in saved.values() if it.dim() == 2]
    assert list(map(oracle.is_24_both_ways, matrices)) == [True] * 4


def test_ranks_log_at_the_first_ranks_interval(pair):
    first, second = pair.values("differing_log_intervals")
    assert first == second
    assert first["sp24/sparsity"] == 0.5


def test_sharded_weights_that_are_loaded_get_their_own_masks(pair):
    for saved, final in pair.values(("rolled back", True)):
        oracle.assert_same(final, saved)


def test_a_write_that_cannot_reach_sharded_weights_is_an_error(pair):
    for rank in pair.ranks:
        assert "Pass the state dict to load_state_dict()" in rank["rolled back", False]["error"]
