"""Deciding what a run will do to a model. All that can be refused is, before anything changes."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_sp24 import backends, distributed
from lightning_sp24.conversion import fusion
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.merge_guard import unguard_merges
from lightning_sp24.conversion.report import Report
from lightning_sp24.conversion.selection import BYSTANDER, NOT_SELECTED, Decision, with_attention
from lightning_sp24.core.config import LayerConfig
from lightning_sp24.core.gemms import DENSE, Gemms
from lightning_sp24.core.plan import gemms_on
from lightning_sp24.errors import listing, warn
from lightning_sp24.internals import deepspeed, sharding, styles
from lightning_sp24.nn.linear import SparseLayer, make_dense
from lightning_sp24.rules import rule_for_pattern
from lightning_sp24.training import phase_gemms, pretrained, stacks, support
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.keep import find_fixed_masks, refuse_unkept
from lightning_sp24.training.options import Options
from lightning_sp24.training.recipes import ASSUMED_STEPS
from lightning_sp24.training.schedule import Phase, has_masks
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.state import WeightState


class Setup:
    """Which layers a run converts, and under which recipe. Making one changes nothing."""

    def __init__(
        self,
        options: Options,
        model: nn.Module,
        wrapper: nn.Module,
        saved: SavedRun | None,
        optimizers: Iterable[Optimizer] = (),
    ) -> None:
        self.options, self.model, self.wrapper = options, model, wrapper
        self._optimized = set[int]().union(*map(support.parameter_ids, optimizers))
        if (engine := deepspeed.find_engine(wrapper)) is not None:
            self._optimized = deepspeed.optimized_ids(engine)
        support.check_model(wrapper)
        distributed.reshard(wrapper)
        no_stacks = stacks.why_all_stay_dense(options, model, wrapper, saved)
        decisions = options.converter.selection.decide(model, True, no_stacks)
        stacks.refuse_split(decisions)
        decisions = support.without_unsplittable(wrapper, decisions)
        eligible = [layer.module for layer in decisions if layer.target or layer.is_spare]
        self.stores = distributed.find_stores(wrapper, eligible)
        support.check_stores(self.stores.values())
        self.decisions, self.fixed = find_fixed_masks(options, decisions, self.stores, saved)

        if saved is not None and options.recipe in (None, saved.recipe.name):
            self.recipe = saved.recipe
        else:
            self.recipe = options.recipe_for(options.is_default and not self._are_new())
        self.converter = copy.copy(options.converter)
        rule = rule_for_pattern(options.pattern or self.recipe.pattern)
        config = self.converter.config = self.converter.config._replace(rule=rule)
        if options.takes_attention(self.recipe) and not (self.fixed or self._is_converted()):
            self.decisions = with_attention(model, self.decisions)
        self.bystanders = self._find_bystanders() if saved is None else saved.bystanders
        self.decisions = [
            replace(layer, target=None, reason=BYSTANDER)
            if layer.name in self.bystanders and not layer.is_named
            else layer
            for layer in self.decisions
        ]
        if saved is not None and not any(layer.is_named for layer in self.decisions):
            self.decisions = _as_saved(self.decisions, saved)

        if self.masks_weights:
            support.check_adapters(model, {layer.module for layer in self._moving()})
        modules = [layer.module for layer in self.chosen]
        for device in {self.stores[module].device for module in modules}:
            backends.check_device(config.backend, device, bool(config.fp8))
        if saved is not None:
            layers = {layer.name: (layer.module, self._config_of(layer)) for layer in self.chosen}
            saved.check_layers(layers)
        elif self.fixed:
            refuse_unkept(model, self.decisions, options.converter.selection.exclude)
        self._converted_by_user = {module for module in modules if isinstance(module, SparseLayer)}
        self.mlps = phase_gemms.find_mlps(model, self.chosen)
        self._dense_fp8 = self.converter.dense_fp8_layers(self.decisions)

    @property
    def chosen(self) -> list[Decision]:
        return [layer for layer in self.decisions if layer.target]

    @property
    def masks_weights(self) -> bool:
        """Whether any phase masks weights, leaving aside those that were found to be 2:4."""
        return any(map(has_masks, self.options.phases(self.recipe, ASSUMED_STEPS)))

    @property
    def fixed_phase(self) -> Phase | None:
        """The phase of layers that were found to be 2:4, whatever the others' schedule."""
        options = self.options
        return None if options.recipe == "keep" else options.allowed(self.recipe).frozen_phase()

    def phases(self, total_steps: int | None, saved: SavedRun | None) -> tuple[Phase, ...]:
        if self.fixed_phase and all(layer.name in self.fixed for layer in self.chosen):
            return (self.fixed_phase,)
        begun = () if saved is None or saved.awaits_sparsity else saved.starts[: saved.phase + 1]
        return self.options.phases(self.recipe, total_steps, begun)

    def gemms(self, phases: Sequence[Phase]) -> dict[str, list[Gemms]]:
        """What each layer does in each phase, and last, at index -1, before the first.

        It refuses GEMMs that the model needs and the layer's GPU lacks.
        """
        configs = {layer.name: self._config_of(layer) for layer in self.chosen}
        stores = {layer.name: self.stores[layer.module] for layer in self.chosen}
        gemms = phase_gemms.by_layer(self.model, configs, stores, self.mlps, phases)
        if self.fixed and (phase := self.fixed_phase):
            kept = phase_gemms.by_layer(self.model, configs, stores, self.mlps, [phase])
            gemms |= {name: kept[name][:1] * (len(phases) + 1) for name in self.fixed}
        backend = self.converter.config.backend
        for name, store in stores.items():
            gemms[name] = [gemms_on(store.device, backend, asked) for asked in gemms[name]]
            for taken in gemms[name]:
                backends.check_device(backend, store.device, taken.has_fp8, taken.is_sparse)
        return gemms

    def warn_of_damage(self) -> None:
        """Warns if a new run will prune trained weights without calibrating. A collective."""
        options = self.options
        is_safe = options.is_default or self.recipe.calibrates or not self.masks_weights
        if not is_safe and self._are_trained(self._at_stake()):
            cause = f"recipe={options.recipe!r}" if options.recipe else "`schedule`"
            warn(
                f"These weights may be trained, and because of {cause} half of them will be cut by "
                "magnitude alone. A short run does not recover from that. Pass recipe='prune' for "
                "a 2:4 model, or recipe='speedup' with no `schedule` for a dense one."
            )

    def roles(self) -> tuple[set[str], set[str]]:
        """The layers that no optimizer trains and so stay dense, and those that are 2:4 anyway."""
        moving = self._moving()
        idle = list(filter(self._is_idle, moving))
        # A base that is partly 2:4 has its dense layers on purpose.
        bases = _peft_bases(self.model) if not self.fixed or self.options.recipe else set()
        adapted = {layer.name for layer in idle if layer.module in bases}
        is_all_there_is = len(idle) == len(moving) and not adapted and not self.fixed
        others = (layer for layer in idle if layer.name not in adapted)
        asked = [layer.name for layer in others if layer.is_named or is_all_there_is]
        if asked and self.masks_weights:
            warn(
                f"These layers are frozen or in no optimizer, and are pruned all the same, so they "
                f"cannot recover from it: {listing(asked)}. If they are a teacher's or a "
                "reference's, leave them out with `exclude`."
            )
        activations = (layer.name for layer in self.chosen if layer.target == "activation")
        exempt = {*activations, *self.fixed, *adapted, *asked}
        return {layer.name for layer in idle} - exempt, exempt

    def carry_out(self, gemms: Mapping[str, list[Gemms]]) -> tuple[Report, dict[str, WeightState]]:
        """Converts the model, and gives each chosen layer a state that follows its `gemms`."""
        report = self.converter.apply(self.model, self.decisions)
        adapted, weights = _peft_bases(self.model), {}
        for decision in self.chosen:
            if isinstance(layer := decision.module, SparseLayer):
                layer.sp24.config = layer.sp24.config._replace(rule=self._config_of(decision).rule)
                mask = self.fixed[decision.name].mask if decision.name in self.fixed else None
                state = WeightState(layer.sp24, self.stores[layer], mask, layer in adapted)
                state.schedule = tuple(gemms[decision.name])
                if state.schedule[-1].training_only:
                    state.gemms = DENSE
                layer.sp24 = weights[decision.name] = state
        for layer in self.fp8_only():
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
        """Takes a layer out of the run, unless the user's `restore` or `convert` has done so."""
        if weight.is_released:
            return
        weight.release(masked)
        layer, is_enabled = weight.store.layer, weight.phase_gemms.forward.sparse is not None
        gemms = weight.config.gemms(is_enabled, gradient=weight.phase_gemms.gradient)
        layer.sp24 = LayerState(weight.config, gemms, weight.transposed, weight.usage)
        # Sparse activations are not a property of the weights, so their layers have to stay.
        stays = layer in self._converted_by_user or (is_enabled and not weight.prunes_weight)
        if not stays and isinstance(layer, SparseLayer):
            make_dense(layer)

    def finish(self) -> None:
        """Undoes the rest of the conversion, once every weight has been handed back."""
        for layer in self.fp8_only():
            make_dense(layer)
        if self._converted_by_user:
            fusion.fuse(self.model)
        unguard_merges(self.model)

    def _config_of(self, decision: Decision) -> LayerConfig:
        assert decision.target is not None
        config, fixed = self.converter.config_for(decision.target), self.fixed.get(decision.name)
        return config if fixed is None else config._replace(rule=fixed.rule)

    def fp8_only(self) -> list[SparseLayer]:
        """The layers converted for FP8 alone, unless the user has restored or converted them."""
        converted = [layer for layer in self._dense_fp8 if isinstance(layer, SparseLayer)]
        return [layer for layer in converted if layer.sp24.config.target is None]

    def _moving(self) -> list[Decision]:
        """The layers whose weights are to get masks of the run's own choice."""
        weights = (layer for layer in self.decisions if layer.target == "weight")
        return [layer for layer in weights if layer.name not in self.fixed]

    def _is_idle(self, layer: Decision) -> bool:
        parameter = self.stores[layer.module].parameter
        is_left_out = bool(self._optimized) and id(parameter) not in self._optimized
        return is_left_out or not parameter.requires_grad

    def _at_stake(self) -> list[Decision]:
        """The layers that masks would cut."""
        spared = {layer.name for layer in self._spared()}
        return [layer for layer in self._moving() if layer.name not in spared]

    def _spared(self) -> list[Decision]:
        """The idle layers that stay dense beside others, as a frozen teacher's do."""
        moving, bases = self._moving(), _peft_bases(self.model)
        unasked = (layer for layer in moving if not (layer.is_named or layer.module in bases))
        idle = list(filter(self._is_idle, unasked))
        return idle if len(idle) < len(moving) else []

    def _are_trained(self, layers: Sequence[Decision]) -> bool:
        stores = [self.stores[layer.module] for layer in layers]
        return bool(stores) and pretrained.are_trained(stores, self.model)

    def _are_new(self) -> bool:
        """Whether masks would cut nothing but an initialisation that is about to be trained."""
        layers = self._at_stake()
        return not (any(map(self._is_idle, layers)) or self._are_trained(layers))

    def _find_bystanders(self) -> list[str]:
        """A frozen, trained backbone beside new layers, which the default must not cut later."""
        if not (self.options.is_default and self.recipe.name == "sparse"):
            return []
        spared = self._spared()
        return [layer.name for layer in spared] if self._are_trained(spared) else []

    def _is_converted(self) -> bool:
        """Whether the user has converted layers already, and so chosen them."""
        return any(isinstance(layer.module, SparseLayer) for layer in self.chosen)


def _as_saved(decisions: list[Decision], saved: SavedRun) -> list[Decision]:
    """The checkpoint's choice of layers, as what a keyword selects can change with a version."""
    changed = {}
    for layer in decisions:
        entry: Any = saved.layers.get(layer.name)
        if layer.target and not entry:
            changed[layer.name] = replace(layer, target=None, reason=NOT_SELECTED)
        elif layer.is_spare and entry:
            changed[layer.name] = replace(layer, target=entry.target, reason="")
    if changed and not saved.recipe.takes_attention:  # whose layers depend on the model's state
        warn(
            f"The run goes on with the layers that its checkpoint has, although `layers` now "
            f"decides otherwise on {listing(changed)}."
        )
    return [changed.get(layer.name, layer) for layer in decisions]


def _peft_bases(model: nn.Module) -> set[nn.Module]:
    """Every module of a model that PEFT adapts, whether or not it has an adapter of its own."""
    peft_models = [module for module in model.modules() if "peft_config" in vars(module)]
    return {module for adapted in peft_models for _, module in named_layers(adapted)}
