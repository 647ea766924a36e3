"""The options that both callbacks take."""

import copy
from typing import Self

from torch import nn

from lightning_sp24.autograd.config import Fp8
from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.errors import check_choice, is_positive_int, plain_number
from lightning_sp24.rules import rule_for_pattern
from lightning_sp24.training.recipes import DEFAULT_RECIPE, RECIPES
from lightning_sp24.training.schedule import Phase, Schedule, parse_schedule


class Options:
    """Checked on construction, with the recipe's defaults filled in."""

    def __init__(
        self,
        recipe: str | None,
        schedule: Schedule | None,
        layers: Layers,
        exclude: Patterns,
        pattern: str | None,
        weight_grad: str,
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
        self.defaults = RECIPES[recipe or DEFAULT_RECIPE]
        self._schedule = phases = None if schedule is None else parse_schedule(schedule)
        if recipe == "keep" and phases and (phases[0].start or not all(p.enabled for p in phases)):
            raise ValueError(
                "The 'keep' recipe cannot have a dense phase, which would fill in the zeros. Start "
                "the schedule at step 0, and leave every phase enabled."
            )
        self.recipe, self.pattern, self.distill = recipe, pattern, distill
        self.distills = distill is not False
        self.is_default = recipe is None and schedule is None
        self.keeps_masks = recipe in ("keep", "prune") or self.is_default
        """Whether weights that are already 2:4 keep their masks."""
        self.selects_automatically = layers == "auto"
        self.converter = Converter(
            layers,
            exclude,
            self.defaults.pattern if pattern is None else pattern,
            backend,
            weight_grad,
            fp8,
        )
        self.log_every_n_steps = log_every_n_steps

    def with_defaults_of(self, recipe: str) -> Self:
        options = copy.copy(self)
        options.defaults, options.converter = RECIPES[recipe], copy.copy(self.converter)
        rule = rule_for_pattern(self.pattern or options.defaults.pattern)
        options.converter.config = self.converter.config._replace(rule=rule)
        return options

    def phases(self, total_steps: int | None, sparse_since: int | None) -> tuple[Phase, ...]:
        return self._schedule or self.defaults.phases(total_steps, sparse_since)
