"""Deciding what a run will do to a model. All that can be refused is, before anything changes."""

import copy
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import nn
from torch.optim import Optimizer

from lightning_sp24 import backends, distributed
from lightning_sp24.conversion import fusion
from lightning_sp24.conversion.convert import Converter
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.later_blocks import select_later_blocks
from lightning_sp24.conversion.merge_guard import unguard_merges
from lightning_sp24.conversion.report import Report
from lightning_sp24.conversion.selection import Decision
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import Gemms
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals import deepspeed, sharding, styles
from lightning_sp24.nn.linear import SparseLayer, make_dense
from lightning_sp24.rules import rule_for_pattern
from lightning_sp24.training import phase_gemms, pretrained, stacks, support
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.keep import FixedMask, find_fixed_masks, refuse_unkept
from lightning_sp24.training.options import Options
from lightning_sp24.training.recipes import ASSUMED_STEPS, RECIPES, Recipe
from lightning_sp24.training.schedule import Phase, has_masks
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.state import WeightState
from lightning_sp24.weights.store import WeightStore


@dataclass(frozen=True)
class Setup:
    options: Options
    recipe: Recipe
    converter: Converter
    """The options', with the recipe's pattern unless they name one."""
    model: nn.Module
    wrapper: nn.Module
    decisions: list[Decision]
    stores: dict[nn.Module, WeightStore]
    fixed: dict[str, FixedMask]
    converted_by_user: set[SparseLayer]
    dense_fp8: list[nn.Module]
    """The layers that the run converts for FP8 alone."""

    @classmethod
    def make(
        cls, options: Options, model: nn.Module, wrapper: nn.Module, saved: SavedRun | None
    ) -> Self:
        support.check_model(wrapper)
        distributed.reshard(wrapper)
        no_stacks = stacks.why_all_stay_dense(options, model, wrapper, saved)
        decisions = options.converter.selection.decide(model, True, no_stacks)
        stacks.refuse_split(decisions)
        decisions = support.without_unsplittable(wrapper, decisions)
        eligible = {it.name: it.module for it in decisions if it.target or it.is_spare}
        stores = distributed.find_stores(wrapper, eligible.values())
        support.check_stores(stores.values())
        decisions, fixed = find_fixed_masks(options, decisions, stores, saved)

        if saved is not None and options.recipe in (None, saved.recipe.name):
            recipe = saved.recipe
        else:
            trained = options.follows_weights and _prunes_trained(model, decisions, stores, fixed)
            recipe = options.recipe_for(trained)
        converter = copy.copy(options.converter)
        rule = rule_for_pattern(options.pattern or recipe.pattern)
        config = converter.config = converter.config._replace(rule=rule)
        if options.takes_later_blocks(recipe) and not _is_settled(decisions, saved):
            decisions = select_later_blocks(model, decisions)
        if saved is not None and not any(decision.is_named for decision in decisions):
            decisions = _as_saved(decisions, saved)

        chosen = [decision for decision in decisions if decision.target]
        pruned = {it.module for it in chosen if it.target == "weight" and it.name not in fixed}
        support.check_adapters(model, pruned)
        for device in {stores[decision.module].device for decision in chosen}:
            backends.check_device(config.backend, device, bool(config.fp8))
        if saved is not None:
            rules = {name: mask.rule for name, mask in fixed.items()}
            saved.check_layers(chosen, dict.fromkeys(eligible, config.rule) | rules)
        if fixed and saved is None:
            refuse_unkept(model, decisions, options.converter.selection.exclude)
        by_user = {it.module for it in chosen if isinstance(it.module, SparseLayer)}
        dense_fp8 = converter.dense_fp8_layers(decisions)
        found = decisions, stores, fixed, by_user, dense_fp8
        return cls(options, recipe, converter, model, wrapper, *found)

    @property
    def masks_weights(self) -> bool:
        """Whether any phase does, leaving aside the layers that were found to be 2:4."""
        return any(map(has_masks, self.options.phases(self.recipe, ASSUMED_STEPS)))

    @property
    def fixed_phase(self) -> Phase | None:
        """The phase of layers that were found to be 2:4, whatever the others' schedule."""
        return None if self.options.recipe == "keep" else RECIPES["keep"].phases(None)[0]

    def phases(self, total_steps: int | None, saved: SavedRun | None) -> tuple[Phase, ...]:
        all_fixed = all(it.name in self.fixed for it in self.decisions if it.target)
        if all_fixed and self.fixed_phase:
            return (self.fixed_phase,)
        begun = () if saved is None or saved.awaits_sparsity else saved.starts[: saved.phase + 1]
        return self.options.phases(self.recipe, total_steps, begun)

    def gemms(self, phases: Sequence[Phase]) -> dict[str, list[Gemms]]:
        """What each layer does in each phase, and last, at index -1, before the first."""
        configs = {own.name: self._config_of(own) for own in self.decisions if own.target}
        stores = {own.name: self.stores[own.module] for own in self.decisions if own.target}
        gemms = phase_gemms.by_layer(self.model, configs, stores, phases)
        if phase := self.fixed_phase:
            for name in self.fixed:
                gemms[name] = [configs[name].gemms(gradient=phase.gradient)] * (len(phases) + 1)
        return gemms

    def warn_of_damage(self, were_loaded_late: bool) -> None:
        """To trained weights, from a new run that does not calibrate. A collective."""
        options = self.options
        if self.recipe.calibrates or not self.masks_weights:
            return
        if options.follows_weights != were_loaded_late:  # the recipe has been chosen for them
            return
        if not _prunes_trained(self.model, self.decisions, self.stores, self.fixed):
            return
        if were_loaded_late:
            cause = "they were loaded after the run had chosen its recipe"
        else:
            cause = f"of recipe={options.recipe!r}" if options.recipe else "of `schedule`"
        warn(
            f"These weights are trained, and because {cause} half of them will be cut by magnitude "
            "alone. A short run does not recover from that. Pass recipe='prune' for a 2:4 model, "
            "or recipe='speedup' with no `schedule` for a dense one, and load the weights first."
        )

    def continuing(self, saved: SavedRun) -> Self:
        """It raises if these options cannot continue `saved`, and changes nothing."""
        return self.make(self.options, self.model, self.wrapper, saved)

    def roles(self, optimizers: Iterable[Optimizer]) -> tuple[set[str], set[str]]:
        """The layers that no optimizer trains and so stay dense, and those that are 2:4 anyway."""
        owned = set[int]().union(*map(support.parameter_ids, optimizers))
        if (engine := deepspeed.find_engine(self.wrapper)) is not None:
            owned = deepspeed.optimized_ids(engine)
        exempt = {it.name for it in self.decisions if it.target == "activation"} | self.fixed.keys()
        chosen = [it for it in self.decisions if it.target == "weight" and it.name not in exempt]
        idle = [
            it
            for it in chosen
            if not (parameter := self.stores[it.module].parameter).requires_grad
            or (owned and id(parameter) not in owned)
        ]
        # A base that is partly 2:4 has its dense layers on purpose.
        bases = _peft_bases(self.model) if not self.fixed or self.options.recipe else set()
        adapted = {it.name for it in idle if it.module in bases}
        is_all_there_is = len(idle) == len(chosen) and not adapted and not self.fixed
        asked = [
            it.name for it in idle if it.name not in adapted and (it.is_named or is_all_there_is)
        ]
        if asked and self.masks_weights:
            warn(
                f"These layers are frozen or in no optimizer, and are pruned all the same, so they "
                f"cannot recover from it: {listing(asked)}. If they are a teacher's or a "
                "reference's, leave them out with `exclude`."
            )
        exempt |= {*adapted, *asked}
        return {it.name for it in idle} - exempt, exempt

    def carry_out(self) -> tuple[Report, dict[str, WeightState]]:
        report = self.converter.apply(self.model, self.decisions)
        adapted, weights = _peft_bases(self.model), {}
        for decision in self.decisions:
            if decision.target and isinstance(layer := decision.module, SparseLayer):
                layer.sp24.config = layer.sp24.config._replace(rule=self._config_of(decision).rule)
                mask = self.fixed[decision.name].mask if decision.name in self.fixed else None
                state = WeightState(layer.sp24, self.stores[layer], mask, layer in adapted)
                layer.sp24 = weights[decision.name] = state
        for layer in self._fp8_only():
            store = self.stores[layer]
            layer.sp24.repacks, layer.sp24.is_split = store.is_gathered, store.is_split
        for layer in self.stores:
            styles.follow_class(layer)
        shapes = sharding.whole_shapes(self.wrapper)
        parameters = report.model_parameters + sum(
            math.prod(shapes[id(part)]) - part.numel()
            for part in self.wrapper.parameters()
            if id(part) in shapes
        )
        return replace(report, model_parameters=parameters), weights

    def hand_back(self, weight: WeightState, masked: bool) -> None:
        """A run that failed unnoticed is still here when the user calls `restore` or `convert`."""
        if weight.is_released:
            return
        weight.release(masked)
        layer, is_enabled = weight.store.layer, weight.phase_gemms.forward.sparse is not None
        gemms = weight.config.gemms(is_enabled, gradient=weight.phase_gemms.gradient)
        layer.sp24 = LayerState(weight.config, gemms, weight.transposed, weight.usage)
        # Sparse activations are not a property of the weights, so their layers have to stay.
        stays = layer in self.converted_by_user or (is_enabled and not weight.prunes_weight)
        if not stays and isinstance(layer, SparseLayer):
            make_dense(layer)

    def finish(self) -> None:
        """Every weight has been handed back."""
        for layer in self._fp8_only():
            make_dense(layer)
        if self.converted_by_user:
            fusion.fuse(self.model)
        unguard_merges(self.model)

    def _config_of(self, decision: Decision) -> LayerConfig:
        assert decision.target is not None
        config, fixed = self.converter.config_for(decision.target), self.fixed.get(decision.name)
        return config if fixed is None else config._replace(rule=fixed.rule)

    def _fp8_only(self) -> list[SparseLayer]:
        """Without those that the user has restored or converted since."""
        converted = [layer for layer in self.dense_fp8 if isinstance(layer, SparseLayer)]
        return [layer for layer in converted if layer.sp24.config.target is None]


def _prunes_trained(
    model: nn.Module,
    decisions: list[Decision],
    stores: dict[nn.Module, WeightStore],
    fixed: Container[str],
) -> bool:
    """A frozen teacher stays dense, so it has no say."""
    moving = [it for it in decisions if it.target == "weight" and it.name not in fixed]
    bases = _peft_bases(model)
    pruned = [
        it
        for it in moving
        if stores[it.module].parameter.requires_grad or it.is_named or it.module in bases
    ]
    return pretrained.are_trained([stores[it.module] for it in pruned or moving])


def _is_settled(decisions: list[Decision], saved: SavedRun | None) -> bool:
    """Whether the run began with these layers, or the user has converted them already."""
    chosen = {it.name: it.module for it in decisions if it.target}
    if saved:
        return saved.layers.keys() == chosen.keys()
    return any(isinstance(it, SparseLayer) for it in chosen.values())


def _as_saved(decisions: list[Decision], saved: SavedRun) -> list[Decision]:
    """What a keyword selects can change with a version, but a run keeps the layers it had."""
    changed = {}
    for it in decisions:
        if it.target and it.name not in saved.layers:
            changed[it.name] = replace(it, target=None, reason="not in the checkpoint")
        elif it.is_spare and it.name in saved.layers:
            changed[it.name] = replace(it, target=saved.layers[it.name].target, reason="")  # type: ignore[arg-type]
    if changed:
        warn(
            f"The run goes on with the layers that its checkpoint has, although `layers` now "
            f"decides otherwise on {listing(changed)}."
        )
    return [changed.get(it.name, it) for it in decisions]


def _peft_bases(model: nn.Module) -> set[nn.Module]:
    """Every module of a model that PEFT adapts, whether or not it has an adapter of its own."""
    owners = [module for module in model.modules() if "peft_config" in vars(module)]
    return {module for owner in owners for _, module in named_layers(owner)}
