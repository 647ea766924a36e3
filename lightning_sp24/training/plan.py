"""Deciding what a run will do to a model. All that can be refused is, before anything changes."""

from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from lightning_sp24 import backends
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.nn.linear import SparseLayer
from lightning_sp24.nn.report import Report
from lightning_sp24.nn.selection import Decision
from lightning_sp24.training import support
from lightning_sp24.training.checkpoint import SavedRun
from lightning_sp24.training.keep import FixedMask, find_fixed_masks
from lightning_sp24.training.managed import ManagedLayer
from lightning_sp24.training.masters import Master, entries_on_other_ranks, find_masters, reshard
from lightning_sp24.training.options import Options
from lightning_sp24.training.recipes import RECIPES
from lightning_sp24.training.schedule import Phase


@dataclass(frozen=True)
class Plan:
    options: Options
    model: nn.Module
    wrapper: nn.Module
    decisions: list[Decision]
    masters: dict[nn.Module, Master]
    fixed: dict[str, FixedMask]

    @classmethod
    def make(
        cls, options: Options, model: nn.Module, wrapper: nn.Module, saved: SavedRun | None
    ) -> Self:
        support.check_model(wrapper)
        reshard(wrapper)
        converter = options.converter
        decisions = converter.selection.decide(model, allow_sharded=True)
        eligible = {it.name: it.module for it in decisions if it.target or it.is_spare}
        support.check_sharding(model, eligible)
        masters = find_masters(wrapper, eligible.values())
        decisions, fixed = find_fixed_masks(options, decisions, masters, saved)

        chosen = [decision for decision in decisions if decision.target]
        pruned = {it.module for it in chosen if it.target == "weight" and it.name not in fixed}
        support.check_adapters(model, pruned)
        for device in {masters[decision.module].part().device for decision in chosen}:
            backends.check_device(converter.backend, device, converter.products.fp8)
        if saved is not None:
            rules = {name: mask.rule for name, mask in fixed.items()}
            saved.check_layers(chosen, dict.fromkeys(eligible, converter.rule) | rules)
        return cls(options, model, wrapper, decisions, masters, fixed)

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

    def carry_out(self) -> tuple[Report, dict[str, ManagedLayer]]:
        was_sparse = {it.name for it in self.decisions if isinstance(it.module, SparseLayer)}
        adapted = _peft_bases(self.model)
        report = self.options.converter.apply(self.model, self.decisions, GradientMode.STE)
        layers = {
            it.name: ManagedLayer(
                it.module,
                self.masters[it.module],
                self.fixed.get(it.name),
                adapted=it.module in adapted,
                was_sparse=it.name in was_sparse,
            )
            for it in self.decisions
            if it.target and isinstance(it.module, SparseLayer)
        }
        parameters = report.model_parameters + entries_on_other_ranks(self.wrapper)
        return replace(report, model_parameters=parameters), layers


def _peft_bases(model: nn.Module) -> set[nn.Module]:
    """Every module of a model that PEFT adapts, whether or not it has an adapter of its own."""
    owners = [module for module in model.modules() if "peft_config" in vars(module)]
    return {module for owner in owners for module in owner.modules()}
