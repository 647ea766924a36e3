import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24 import Phase, Sparse24Callback, Sparse24Warning
from lightning_sp24.pruning.budget import calibration_steps, refit_steps
from lightning_sp24.training.recipes import RECIPES
from lightning_sp24.training.schedule import Timeline, has_masks, parse_schedule

FROZEN = {"mask_interval": None, "gemms": "forward+auto+wgrad"}


def test_a_recipe_scales_with_the_run():
    assert RECIPES["speedup"].phases(100) == (Phase(10, gemms="auto+wgrad"),)
    assert RECIPES["speedup"].phases(1000) == (Phase(20, gemms="auto+wgrad"),)
    assert RECIPES["prune"].phases(1000) == (Phase(100, "dense", **FROZEN),)


@given(st.sampled_from(list(RECIPES.values())), st.integers(1, 40))
def test_every_phase_runs_however_short_the_run(recipe, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("error", Sparse24Warning)
        timeline = Timeline.resolve(parse_schedule(recipe.phases(steps)), steps)
    assert has_masks(timeline.position(steps - 1).phase) == (
        recipe.name not in ("speedup", "dense")
    )


@pytest.mark.parametrize(
    ("options", "gemms"),
    [
        ({"recipe": "sparse", "fp8": True}, [None]),
        ({"recipe": "sparse", "fp8": "all"}, ["forward+dgrad+wgrad"]),
        ({"fp8": "all", "weight_grad": "exact"}, ["forward+dgrad"]),
        ({"recipe": "speedup", "weight_grad": "exact"}, ["auto"]),
        ({"recipe": "keep", "weight_grad": "exact"}, ["forward+auto"]),
        ({"recipe": "speedup", "backend": "cusparselt"}, ["auto"]),
        ({"recipe": "speedup", "layers": {"mlp": "activation"}}, ["auto", None]),
    ],
    ids=str,
)
def test_a_recipe_estimates_wgrad_only_where_the_options_allow(options, gemms):
    checked = Sparse24Callback(**options)._options
    assert [it.gemms for it in checked.phases(checked.recipe_for(False), 100)] == gemms


def test_the_warm_up_of_a_very_long_run_is_capped():
    assert [RECIPES["sparse"].phases(steps)[0].start for steps in (1000, 10**7)] == [150, 1000]


def test_masked_decay_grows_with_the_run():
    decays = [RECIPES["sparse"].phases(steps)[0].masked_decay for steps in (2000, 6000, 10**6)]
    assert decays == [0, 1e-4, 2e-4]


def test_a_run_of_unknown_length_is_sparse_throughout():
    assert RECIPES["sparse"].phases(None) == (Phase(0, masked_decay=2e-4),)
    assert RECIPES["prune"].phases(None) == (Phase(0, "dense", **FROZEN),)
    assert RECIPES["speedup"].phases(None) == (Phase(0, gemms="auto+wgrad"),)


@pytest.mark.parametrize(
    ("total", "calibration", "with_refitting", "refitting"),
    [(1, 1, 1, 1), (20, 5, 5, 20), (300, 8, 30, 300), (9000, 8, 32, 400), (None, 8, 8, 400)],
)
def test_pruning_takes_steps_in_proportion_to_the_run(
    total, calibration, with_refitting, refitting
):
    assert calibration_steps(total, refits=False) == calibration
    assert calibration_steps(total, refits=True) == with_refitting
    assert refit_steps(total) == refitting
