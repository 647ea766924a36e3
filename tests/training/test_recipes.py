import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sp24 import Phase, Sparse24Warning
from lightning_sp24.training.recipes import RECIPES, Recipe
from lightning_sp24.training.schedule import Timeline, parse_schedule

EVERY_STRETCH = Recipe(0.1, 0.6, 0.8, lambda steps: max(steps // 100, 1), lambda steps: 1 / steps)


def test_a_recipe_scales_with_the_run():
    assert EVERY_STRETCH.phases(1000) == (
        Phase(100, mask_interval=10, masked_decay=0.001),
        Phase(600, "dense", mask_interval=None),
        Phase(800, enabled=False),
    )


@given(st.sampled_from([*RECIPES.values(), EVERY_STRETCH]), st.integers(1, 40))
def test_every_phase_runs_however_short_the_run(recipe, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("error", Sparse24Warning)
        timeline = Timeline.resolve(parse_schedule(recipe.phases(steps)), steps)
    assert timeline.phase_at(steps - 1).enabled == (recipe.dense_from is None or steps == 1)


def test_the_warm_up_of_a_very_long_run_is_capped():
    assert [RECIPES["sparse"].phases(steps)[0].start for steps in (1000, 10**7)] == [150, 1000]


def test_masked_decay_grows_with_the_run():
    decays = [RECIPES["sparse"].phases(steps)[0].masked_decay for steps in (2000, 6000, 10**6)]
    assert decays == [0, 1e-4, 2e-4]


def test_a_run_of_unknown_length_stays_in_its_first_sparse_stretch():
    assert Recipe(0.1, 0.9).phases(None) == (Phase(0),)
    assert Recipe(0.1, 0.1).phases(None) == (Phase(0, "dense", mask_interval=None),)
    with pytest.raises(ValueError, match="length is unknown"):
        RECIPES["speedup"].phases(None)
