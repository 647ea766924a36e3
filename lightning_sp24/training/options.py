"""The options that both callbacks take."""

import copy
from typing import Self

from torch import nn

from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.core.config import Fp8
from lightning_sp24.errors import check_choice, is_positive_int, plain_number
from lightning_sp24.rules import rule_for_pattern
from lightning_sp24.training.modes import check_options
from lightning_sp24.training.recipes import (
    ASSUMED_STEPS,
    DEFAULT_RECIPE,
    OLDER_RECIPES,
    PRETRAINED_SPEEDUP,
    RECIPES,
    SPARSE_IN_FP8,
    Recipe,
)
from lightning_sp24.training.schedule import Phase, Schedule, has_masks, parse_schedule


class Options:
    """Checked on construction, with the recipe's defaults filled in."""

    def __init__(
        self,
        recipe: str | None,
        schedule: Schedule | None,
        layers: Layers,
        exclude: Patterns,
        pattern: str | None,
        weight_grad: str | None,
        fp8: Fp8,
        backend: str,
        log_every_n_steps: int | None,
        distill: bool | nn.Module,
    ) -> None:
        if not isinstance(distill, bool | nn.Module):
            raise TypeError(f"`distill` must be True, False or a teacher model, not {distill!r}.")
        if recipe is not None:
            check_choice("recipe", recipe, RECIPES)
        log_every_n_steps = plain_number(log_every_n_steps)
        if not (log_every_n_steps is None or is_positive_int(log_every_n_steps)):
            raise ValueError(
                "`log_every_n_steps` must be a positive int, or None for the trainer's own "
                f"interval, not {log_every_n_steps!r}."
            )
        self._schedule = phases = None if schedule is None else parse_schedule(schedule)
        if recipe == "keep" and phases and (phases[0].start or not all(p.enabled for p in phases)):
            raise ValueError(
                "The 'keep' recipe cannot have a dense phase, which would fill in the zeros. Start "
                "the schedule at step 0, and leave every phase enabled."
            )
        if recipe in ("keep", "prune"):
            _check_masks_everywhere(recipe, phases or ())
        self.recipe, self.pattern, self.distill = recipe, pattern, distill
        self.distills = distill is not False
        self.is_default = recipe is None and schedule is None
        self.follows_weights = schedule is None and recipe in (None, "speedup")
        """Whether trained weights get other defaults than an initialisation."""
        self.keeps_masks = recipe in ("keep", "prune") or self.is_default
        """Whether weights that are already 2:4 keep their masks."""
        self.selects_automatically = layers == "auto"
        self.converter = Converter(
            layers,
            exclude,
            RECIPES[recipe or DEFAULT_RECIPE].pattern if pattern is None else pattern,
            backend,
            "exact" if weight_grad is None else weight_grad,
            fp8,
        )
        check_options(phases or (), self.converter)
        self.log_every_n_steps = log_every_n_steps
        self._may_estimate = (
            weight_grad != "exact" and self.converter.config.backend != "cusparselt"
        )
        self.defaults = self._recipe_for(are_trained=False, older=False)

    def for_weights(self, are_trained: bool, older: bool) -> Self:
        """With the recipe's defaults as they are for these weights, or were in an `older` run."""
        options = copy.copy(self)
        options.defaults = self._recipe_for(are_trained, older)
        options.converter = copy.copy(self.converter)
        rule = rule_for_pattern(self.pattern or options.defaults.pattern)
        options.converter.config = self.converter.config._replace(rule=rule)
        return options

    def _recipe_for(self, are_trained: bool, older: bool) -> Recipe:
        name = "prune" if self.is_default and are_trained else self.recipe or DEFAULT_RECIPE
        if older or "activation" in self.converter.selection.targets.values():
            return OLDER_RECIPES[name]
        recipe = RECIPES[name]
        if name == "speedup" and are_trained:
            recipe = PRETRAINED_SPEEDUP
        elif name == "sparse" and self.converter.config.dense_fp8:
            recipe = SPARSE_IN_FP8
        return recipe if self._may_estimate else recipe.with_exact_wgrad()

    @property
    def takes_later_blocks(self) -> bool:
        is_free = self.selects_automatically and self._schedule is None
        return is_free and self.defaults.takes_later_blocks

    @property
    def masks_weights(self) -> bool:
        """In any phase."""
        return any(map(has_masks, self.phases(ASSUMED_STEPS, None)))

    def phases(self, total_steps: int | None, sparse_since: int | None) -> tuple[Phase, ...]:
        return self._schedule or self.defaults.phases(total_steps, sparse_since)


def _check_masks_everywhere(recipe: str, phases: tuple[Phase, ...]) -> None:
    for it in phases:
        if it.gemms is not None and not (isinstance(it.gemms, str) and has_masks(it)):
            raise ValueError(
                f"The {recipe!r} recipe masks every selected layer, which gemms={it.gemms!r} may "
                "not. Use 'forward+dgrad' or 'forward+dgrad+wgrad', and choose with `layers`."
            )
