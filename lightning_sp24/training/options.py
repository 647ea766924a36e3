"""The options that both callbacks take."""

from collections.abc import Sequence

from torch import nn

from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.selection import Layers, Patterns
from lightning_sp24.core.config import Fp8
from lightning_sp24.errors import check_choice, is_positive_int, plain_number
from lightning_sp24.training.recipes import (
    ACTIVATION_SPEEDUP,
    DEFAULT_RECIPE,
    RECIPES,
    SPARSE_IN_FP8,
    Recipe,
)
from lightning_sp24.training.schedule import Phase, Schedule, has_masks, named_gemms, parse_schedule


class Options:
    """A driver's options, checked on construction, and the recipe and phases that they give."""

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
        has_dense_phase = not all(phase.enabled for phase in phases or ())
        if recipe == "keep" and phases and (phases[0].start or has_dense_phase):
            raise ValueError(
                "The 'keep' recipe cannot have a dense phase, which would fill in the zeros. Start "
                "the schedule at step 0, and leave every phase enabled."
            )
        if recipe == "dense" and (phases or weight_grad == "mvue"):
            raise ValueError(
                "The 'dense' recipe has no sparse GEMM, so it takes neither a `schedule` nor "
                "weight_grad='mvue'. Remove that, or use recipe='speedup'."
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
            RECIPES[recipe or DEFAULT_RECIPE].pattern if pattern is None else pattern,
            backend,
            "exact" if weight_grad is None else weight_grad,
            fp8,
        )
        for phase in phases or ():
            self._check_gemms(phase)
        self.log_every_n_steps = log_every_n_steps
        has_kernels = self.converter.config.backend != "cusparselt"
        self._may_estimate = has_kernels and weight_grad != "exact"

    @property
    def prunes_activations(self) -> bool:
        return "activation" in self.converter.selection.targets.values()

    def recipe_for(self, are_trained: bool) -> Recipe:
        """The recipe of a new run, on weights that may be trained, or surely are not."""
        name = "speedup" if self.is_default and are_trained else self.recipe or DEFAULT_RECIPE
        if name == "speedup" and self.prunes_activations:
            return ACTIVATION_SPEEDUP
        if name == "sparse" and self.converter.config.fp8 == "all":
            return SPARSE_IN_FP8
        return RECIPES[name]

    def takes_attention(self, recipe: Recipe) -> bool:
        return recipe.takes_attention and self.selects_automatically and self._schedule is None

    def phases(
        self, recipe: Recipe, total_steps: int | None, begun: Sequence[int] = ()
    ) -> tuple[Phase, ...]:
        return self._schedule or self.allowed(recipe).phases(total_steps, begun)

    def allowed(self, recipe: Recipe) -> Recipe:
        return recipe if self._may_estimate else recipe.with_exact_wgrad()

    def _check_gemms(self, phase: Phase) -> None:
        masks_all = isinstance(phase.gemms, str) and has_masks(phase)
        for gemms in named_gemms(phase):
            if self.recipe in ("keep", "prune") and not masks_all:
                raise ValueError(
                    f"The {self.recipe!r} recipe masks every selected layer, which "
                    f"gemms={phase.gemms!r} may not. Use 'forward+dgrad' or 'forward+dgrad+wgrad', "
                    "and choose with `layers`."
                )
            if self.prunes_activations:
                raise ValueError(
                    "`gemms` applies to sparse weights only. Map `layers` to 'weight', or drop it."
                )
            if "wgrad" in gemms and self.converter.config.backend == "cusparselt":
                raise ValueError(
                    f"gemms={gemms!r} needs our own kernels. Use backend='auto' or 'native'."
                )
