"""Deciding what a run will do to a model. All that can be refused is, before anything changes."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from lightning_sp24 import backends, distributed
from lightning_sp24.conversion import fusion
from lightning_sp24.conversion.experts import named_layers
from lightning_sp24.conversion.later_blocks import select_later_blocks
from lightning_sp24.conversion.report import Report
from lightning_sp24.conversion.selection import Decision
from lightning_sp24.distributed import zero
from lightning_sp24.errors import listing, warn
from lightning_sp24.nn.linear import SparseLayer, make_dense
from lightning_sp24.nn.state_dict import mask_state_dict, unmask_state_dict
from lightning_sp24.training import pretrained, stacks, support
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.keep import FixedMask, find_fixed_masks, refuse_unkept
from lightning_sp24.training.modes import mode_of, modes_by_layer
from lightning_sp24.training.optimizer_hooks import parameter_ids
from lightning_sp24.training.options import Options
from lightning_sp24.training.recipes import RECIPES
from lightning_sp24.training.schedule import Phase
from lightning_sp24.weights import styles
from lightning_sp24.weights.group import Mode
from lightning_sp24.weights.layer_state import LayerState
from lightning_sp24.weights.stack import parent_of
from lightning_sp24.weights.state import WeightState
from lightning_sp24.weights.store import WeightStore


@dataclass(frozen=True)
class Setup:
    options: Options
    model: nn.Module
    wrapper: nn.Module
    decisions: list[Decision]
    stores: dict[nn.Module, WeightStore]
    fixed: dict[str, FixedMask]
    converted_by_user: set[SparseLayer]
    inherits_layers: bool
    dense_fp8: list[nn.Module]
    """The layers that the run converts for FP8 alone."""
    began_trained: bool
    """Whether the recipe is the one for trained weights, if it follows them."""
    older_recipes: bool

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

        trained, older = False, saved is not None and saved.older_recipes
        if options.follows_weights and saved:
            trained = saved.calibrates if options.is_default else saved.began_trained
        elif options.follows_weights:
            trained = _prunes_trained(model, decisions, stores, fixed)
        options = options.for_weights(trained, older)
        if options.takes_later_blocks and not _is_settled(decisions, saved):
            decisions = select_later_blocks(model, decisions)
        selected = decisions
        if saved and saved.older_selection and not any(it.is_named for it in decisions):
            decisions = _as_saved(decisions, saved)

        chosen = [decision for decision in decisions if decision.target]
        pruned = {it.module for it in chosen if it.target == "weight" and it.name not in fixed}
        support.check_adapters(model, pruned)
        config = options.converter.config
        for device in {stores[decision.module].device for decision in chosen}:
            backends.check_device(config.backend, device, config.fp8)
        if saved is not None:
            rules = {name: mask.rule for name, mask in fixed.items()}
            saved.check_layers(chosen, dict.fromkeys(eligible, config.rule) | rules)
        if fixed and saved is None:
            refuse_unkept(model, decisions, options.converter.selection.exclude)
        by_user = {it.module for it in chosen if isinstance(it.module, SparseLayer)}
        inherits = decisions != selected
        dense_fp8 = options.converter.dense_fp8_layers(model, decisions)
        found = decisions, stores, fixed, by_user, inherits, dense_fp8
        return cls(options, model, wrapper, *found, trained, older)

    @property
    def fixed_phase(self) -> Phase | None:
        """The phase of layers that were found to be 2:4, whatever the others' schedule."""
        return None if self.options.recipe == "keep" else RECIPES["keep"].phases(None)[0]

    def phases(self, total_steps: int | None, saved: SavedRun | None) -> tuple[Phase, ...]:
        all_fixed = all(it.name in self.fixed for it in self.decisions if it.target)
        if all_fixed and self.fixed_phase:
            return (self.fixed_phase,)
        sparse_since = None if saved is None or saved.awaits_sparsity else saved.starts[0]
        return self.options.phases(total_steps, sparse_since)

    def modes(self, phases: Sequence[Phase]) -> dict[str, tuple[Mode, ...]]:
        """What each layer does in each phase, and last, at index -1, before the first."""
        chosen = {it.name: self.stores[it.module] for it in self.decisions if it.target}
        weight_grad = self.options.converter.config.weight_grad
        modes = modes_by_layer(self.model, chosen, phases, weight_grad)
        if self.fixed and (phase := self.fixed_phase):
            always = (mode_of(phase, None, weight_grad),) * (len(phases) + 1)
            modes |= dict.fromkeys(self.fixed, always)
        return modes

    def warn_of_damage(self) -> None:
        """To trained weights, from a new run that does not calibrate. A collective."""
        options = self.options
        if options.defaults.calibrates or not options.masks_weights:
            return
        if not _prunes_trained(self.model, self.decisions, self.stores, self.fixed):
            return
        if options.follows_weights and not self.began_trained:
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
        owned = set[int]().union(*map(parameter_ids, optimizers))
        if (engine := zero.find_engine(self.wrapper)) is not None:
            owned = zero.optimized_ids(engine)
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
        if asked and self.options.masks_weights:
            warn(
                f"These layers are frozen or in no optimizer, and are pruned all the same, so they "
                f"cannot recover from it: {listing(asked)}. If they are a teacher's or a "
                "reference's, leave them out with `exclude`."
            )
        exempt |= {*adapted, *asked}
        return {it.name for it in idle} - exempt, exempt

    def carry_out(self) -> tuple[Report, dict[str, WeightState]]:
        report = self.options.converter.apply(self.model, self.decisions)
        adapted, weights = _peft_bases(self.model), {}
        for it in self.decisions:
            if it.target and isinstance(layer := it.module, SparseLayer):
                mask, rule = self.fixed.get(it.name, (None, layer.sp24.config.rule))
                layer.sp24.configure(rule=rule)
                store = self.stores[layer]
                owner = _split().ManagedSplitWeight if store.is_split else WeightState
                weights[it.name] = owner(layer.sp24, store, mask, layer in adapted)
                layer.sp24 = weights[it.name]
                mask_state_dict(parent_of(layer))
        for layer in self._fp8_only():
            layer.sp24.configure(repacks=self.stores[layer].is_gathered)
            if self.stores[layer].is_split:
                layer.sp24 = _split().SplitWeight(layer.sp24.config, layer.sp24.usage)
        for layer in self.stores:
            styles.follow_class(layer)
        parameters = report.model_parameters + distributed.entries_on_other_ranks(self.wrapper)
        is_backward_only = not (self.fixed or self.options.masks_weights)
        return replace(
            report, model_parameters=parameters, _is_backward_only=is_backward_only
        ), weights

    def hand_back(self, weight: WeightState) -> None:
        """A run that failed unnoticed is still here when the user calls `restore` or `convert`."""
        if weight.is_released:
            return
        weight.release()
        layer, weight_grad = weight.store.layer, self.options.converter.config.weight_grad
        config = weight.config._replace(repacks=False, weight_grad=weight_grad, sparse_backward="")
        layer.sp24 = LayerState(config, weight.usage, None, weight.known_used)
        # Sparse activations are not a property of the weights, so their layers have to stay.
        if weight.prunes_weight or not config.enabled:
            unmask_state_dict(parent_of(layer))
            if layer not in self.converted_by_user and isinstance(layer, SparseLayer):
                make_dense(layer)

    def finish(self) -> None:
        """Every weight has been handed back."""
        for layer in self._fp8_only():
            make_dense(layer)
        if self.converted_by_user:
            fusion.fuse(self.model)

    def _fp8_only(self) -> list[SparseLayer]:
        """Without those that the user has restored or converted since."""
        converted = [it for it in self.dense_fp8 if isinstance(it, SparseLayer)]
        return [it for it in converted if it.sp24.config.target is None]


def _split() -> Any:
    from lightning_sp24.weights import split  # which only a model that is split should pay for

    return split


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
    """The keywords have learnt of more kinds of layer, but a run goes on with those that it had."""
    changed = {}
    for it in decisions:
        if it.target and it.name not in saved.layers:
            changed[it.name] = replace(it, target=None, reason="not in the checkpoint")
        elif it.is_spare and it.name in saved.layers:
            changed[it.name] = replace(it, target="weight", reason="")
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
