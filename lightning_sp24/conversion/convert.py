"""Making a model's layers sparse in place, and dense again."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_sp24 import masks
from lightning_sp24.backends.base import FP8_LINE
from lightning_sp24.conversion import fusion, structure, subclasses
from lightning_sp24.conversion.merge_guard import guard_merges, unguard_merges
from lightning_sp24.conversion.report import LayerReport, Report
from lightning_sp24.conversion.selection import (
    BYSTANDER,
    EXCLUDED,
    NOT_SELECTED,
    Decision,
    Layers,
    Patterns,
    Selection,
)
from lightning_sp24.core.config import Fp8, LayerConfig, Target
from lightning_sp24.errors import listing, warn
from lightning_sp24.nn.experts import SparseExperts, make_sparse_stack
from lightning_sp24.nn.linear import SparseLayer, keep_forward_called, make_dense, make_sparse
from lightning_sp24.nn.packed_base import PackedMatrix, PackedModule
from lightning_sp24.rules import Rule, rule_for_pattern
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features, oriented


class Converter:
    """The layer options that `convert` and the callbacks share, checked."""

    def __init__(
        self,
        layers: Layers,
        exclude: Patterns,
        pattern: str,
        backend: str,
        weight_grad: str,
        fp8: Fp8,
        gradient: str = "ste",
    ) -> None:
        self.selection = Selection(layers, exclude)
        options = gradient, backend, weight_grad, fp8
        self.config = LayerConfig.parse("weight", rule_for_pattern(pattern), *options)

    def config_for(self, target: Target) -> LayerConfig:
        # Row-wise keeps each token's activations independent of the others.
        rule = self.config.rule if target == "weight" else Rule.ROWWISE_ABS
        return self.config._replace(target=target, rule=rule)

    def dense_fp8_layers(self, decisions: list[Decision]) -> list[nn.Module]:
        """The layers that stay dense, and that `fp8="all"` runs in FP8."""
        eligible = filter(_may_run_in_fp8, decisions) if self.config.fp8 == "all" else ()
        return [decision.module for decision in eligible]

    def apply(self, model: nn.Module, decisions: list[Decision]) -> Report:
        if signed := [decision.name for decision in decisions if _ranks_by_sign(decision)]:
            warn(
                f"These layers rank their weights by signed value, and will now compute something "
                f"else: {listing(signed)}. To keep their function, call restore(model) first."
            )
        _leave_experts_dense(decisions)
        fusion.unfuse(model)
        for layer in self.dense_fp8_layers(decisions):
            _make_sparse(layer, self.config._replace(target=None))
        for decision in decisions:
            if decision.target is not None:
                _make_sparse(decision.module, self.config_for(decision.target))
        disable_fused_evaluation(model)
        guard_merges(model)
        return Report.of(model, map(_describe, decisions))


def convert(
    model: nn.Module,
    layers: Layers = "auto",
    *,
    exclude: Patterns = None,
    pattern: str = "transposable",
    gradient: str = "ste",
    weight_grad: str = "exact",
    fp8: Fp8 = False,
    backend: str = "auto",
) -> Report:
    """Make the selected layers 2:4 in place, and return the table of what was done.

    Every Parameter object, hook and state-dict key is kept, so an existing optimizer stays valid.
    The layers choose their masks at every call, and need nothing further in any training loop.

    Args:
        layers: "auto" (the MLP blocks; with none, as "all"), "mlp", "all" (everything but heads
            and tied weights), glob patterns, a callable `(name, module) -> bool`, or a mapping
            from any of those strings to "weight" or "activation".
        exclude: Glob patterns of layers to leave dense.
        pattern: "transposable" or "rowwise", for weights. One that is 2:4 already along its rows
            only stays row-wise.
        gradient: "ste", "dense" or "sparse".
        weight_grad: "exact", or "mvue" for an unbiased estimate on sparse tensor cores.
        fp8: True makes the sparse GEMMs FP8. "all" also runs every other eligible layer in dense
            FP8, and these while they are switched off. 2:4 FP8 needs a Hopper GPU.
        backend: "auto", or one to force.
    """
    converter = Converter(layers, exclude, pattern, backend, weight_grad, fp8, gradient)
    decisions = converter.selection.decide(model)
    rowwise = list(filter(_is_rowwise, decisions))
    if rowwise and converter.config.rule.transposable:
        warn(
            "These weights are 2:4 along rows only, and stay so, which leaves their dgrad dense: "
            f"{listing(decision.name for decision in rowwise)}. Pass pattern='rowwise' to say so."
        )
    report = converter.apply(model, decisions)
    for decision in rowwise:
        state: Any = decision.module.sp24
        state.config = state.config._replace(rule=Rule.ROWWISE_ABS)
        state.switch(True)
    fusion.fuse(model)
    return report


def set_sparsity(model: nn.Module, enabled: bool) -> int:
    """Switch every converted layer between sparse and dense, and return how many there are."""
    if not isinstance(enabled, bool):
        raise TypeError(f"`enabled` must be True or False, not {enabled!r}.")
    layers = [layer for layer in sparse_layers(model).values() if layer.sp24.config.target]
    for layer in layers:
        layer.sp24.switch(enabled)
    return len(layers)


def restore(model: nn.Module, masked: bool = True) -> int:
    """Give every converted or packed layer its original class back, and return how many.

    With `masked`, pruned weights become zeros, so the model computes what it did. A layer that is
    switched off has no pruned weights.
    """
    layers = sparse_layers(model)
    if masked:
        _prune_used_layers(model, layers)
    for layer in layers.values():
        layer.sp24.release(masked)
        make_dense(layer)
    fusion.unfuse(model)
    unguard_merges(model)
    packed = [module for module in model.modules() if isinstance(module, PackedModule)]
    matrices = sum(isinstance(module, PackedMatrix) for module in packed)
    for module in reversed(packed):  # a stack before its module of experts
        module.unpack()
    return len(layers) + matrices


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """The converted layers and stacks of experts, by their names."""
    layers: dict[str, SparseLayer] = {}
    for name, module in model.named_modules():
        if isinstance(module, SparseLayer):
            layers[name] = module
        elif isinstance(module, SparseExperts):
            for stack in module.sparse_stacks():
                layers[f"{name}.{stack.attribute}".lstrip(".")] = stack
    return {structure.clean_name(name): layer for name, layer in layers.items()}


def _make_sparse(layer: nn.Module, config: LayerConfig) -> None:
    if isinstance(layer, Stack):
        make_sparse_stack(layer, config)
    else:
        quirks = subclasses.casts_weight(layer), subclasses.ignores_bias(layer)
        make_sparse(layer, config._replace(casts_weight=quirks[0], ignores_bias=quirks[1]))


def _may_run_in_fp8(decision: Decision) -> bool:
    """Heads, routers, and whatever is excluded or cannot be converted keep their precision.

    So do stacks that were never selected, as nothing has checked that we can run them.
    """
    layer = decision.module
    if decision.reason != NOT_SELECTED or not decision.is_spare or isinstance(layer, SparseLayer):
        return False
    return not any(size % FP8_LINE for size in features(layer))


def _leave_experts_dense(decisions: list[Decision]) -> None:
    """Warn of the selected stacks that cannot be taken, and undo any earlier conversion of them."""
    names = defaultdict(list)
    for decision in decisions:
        is_refused = decision.reason not in (BYSTANDER, EXCLUDED, NOT_SELECTED, "")
        if is_refused and isinstance(decision.module, Stack):
            names[decision.reason].append(decision.name)
            if isinstance(decision.module, SparseLayer):
                make_dense(decision.module)
    for reason, alike in names.items():
        listed = listing(alike, 4)
        warn(f"These experts stay dense ({reason}): {listed}. `exclude` ends this warning.")


def _prune_used_layers(model: nn.Module, layers: Mapping[str, SparseLayer]) -> None:
    """Prune the layers that have run. Another may have its weight read directly, and be harmed.

    No calls at all only mean that the model has not been run.
    """
    enabled = {name: layer for name, layer in layers.items() if layer.sp24.gemms.forward.sparse}
    roles = structure.find_expert_roles(model)
    used = {roles.get(layer, layer) for layer in enabled.values() if layer.sp24.usage.calls}
    unused = [name for name, layer in enabled.items() if roles.get(layer, layer) not in used]
    if len(unused) == len(enabled):
        unused = []
    for name in enabled.keys() - unused:
        enabled[name].prune_()
    if unused:
        warn(f"These layers were never called, so they stay dense: {listing(unused)}.")


def _ranks_by_sign(decision: Decision) -> bool:
    if not (decision.target and isinstance(layer := decision.module, SparseLayer)):
        return False
    return layer.sp24.gemms.masks_weight and layer.sp24.config.rule.signed


def _is_rowwise(decision: Decision) -> bool:
    """Whether a weight looks 2:4 along its rows only, judged by a corner of it."""
    weight: Any = decision.module.weight
    if decision.target != "weight" or weight.is_meta:
        return False
    corner = oriented(decision.module, weight)[:64, :64]
    present = masks.compress(corner.detach().cpu() != 0)
    return corner.shape[1] > 2 and masks.pattern_of(present) == "rowwise"


def _describe(decision: Decision) -> LayerReport:
    layer = decision.module
    shape, experts = features(layer), 0
    if isinstance(layer, Stack):
        shape, experts = (layer.in_features, layer.out_features), layer.experts
    if isinstance(layer, SparseLayer):  # now or by an earlier conversion
        target = layer.sp24.config.target
        reason = "" if target else decision.reason
        return LayerReport(decision.name, *shape, target, reason, layer.sp24.usage, experts)
    return LayerReport(decision.name, *shape, None, decision.reason, None, experts)


def disable_fused_evaluation(model: nn.Module) -> None:
    for block in model.modules():
        for layer in block.modules() if isinstance(block, nn.TransformerEncoderLayer) else ():
            is_ours = isinstance(layer, SparseLayer | PackedMatrix)
            if is_ours and keep_forward_called not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(keep_forward_called)
