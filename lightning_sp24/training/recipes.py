"""Named sets of defaults."""

from dataclasses import dataclass

from lightning_sp24.training.schedule import Phase


@dataclass(frozen=True)
class Recipe:
    schedule: tuple[Phase, ...]
    pattern: str = "transposable"


DEFAULT_RECIPE = "sparse"
RECIPES = {
    "sparse": Recipe((Phase(0),)),
    "speedup": Recipe((Phase(0), Phase(0.8, enabled=False))),
    "keep": Recipe((Phase(0, "dense", mask_interval=None),)),
}
