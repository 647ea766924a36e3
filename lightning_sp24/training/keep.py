"""The "keep" recipe: finding weights that are already 2:4, and reading masks from their zeros."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24 import masks, ops
from lightning_sp24.conversion import globs, structure
from lightning_sp24.conversion.experts import find_stacks
from lightning_sp24.conversion.selection import EXCLUDED, ROUTER, Decision
from lightning_sp24.errors import listing, warn
from lightning_sp24.rules import Rule, rule_for_pattern
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.options import Options
from lightning_sp24.weights.stack import Stack, by_expert
from lightning_sp24.weights.store import WeightStore

# A weight with fewer non-zeros is not taken for a pruned one, unless "keep" is asked for.
_LEAST_DENSITY = 0.25
# Nobody prunes this far, so such a weight is new: zeros, an identity, small blocks on a diagonal.
_NEW_DENSITY = 1 / 32

_NOT_24 = (
    "The 'keep' recipe needs weights that are already 2:4, and these are not: {}. Leave them out "
    "with `exclude`, or use another recipe."
)
_NEW = (
    "These weights, or some of their experts, are new: all zeros, an identity or nearly as empty. "
    "Keeping their zeros would stop them from learning: {}. `exclude` them to train them dense."
)
_ROWWISE = (
    "These weights are 2:4 along rows only, so pattern='transposable' would delete some of what "
    "they keep: {}. Remove `pattern`."
)
_CUT_AGAIN = (
    "These weights are already 2:4 along rows, and a transposable mask drops about a fifth of what "
    "is left of them: {}. Pass recipe='keep' or pattern='rowwise' to keep it."
)
_UNKEPT = (
    "These weights are 2:4, but belong to no converted layer, so training would fill in their "
    "zeros: {}. Select their layers, freeze them, or `exclude` their modules to allow it."
)


class FixedMask(NamedTuple):
    mask: Tensor
    rule: Rule


def find_fixed_masks(
    options: Options,
    decisions: list[Decision],
    stores: Mapping[nn.Module, WeightStore],
    saved: SavedRun | None,
) -> tuple[list[Decision], dict[str, FixedMask]]:
    """The decisions, widened to the 2:4 layers that "auto" would let grow dense, and the masks."""
    if not options.keeps_masks:
        cuts = options.recipe not in ("speedup", "dense")
        if saved is None and cuts and options.converter.config.rule.transposable:
            rowwise = [
                decision.name
                for decision in decisions
                if decision.target == "weight"
                and (found := read_mask(stores[decision.module]))
                and not found.rule.transposable
            ]
            if rowwise:
                warn(_CUT_AGAIN.format(listing(rowwise)))
        return decisions, {}
    fixed: dict[str, FixedMask] = {}
    refused: dict[str, list[str]] = {_NOT_24: [], _NEW: [], _ROWWISE: []}
    for decision in decisions:
        name, selected = decision.name, decision.target == "weight"
        # Any sparse checkpoint is 2:4, so on resuming only the saved run can tell.
        earlier = saved.layers.get(name) if saved else None
        required = bool(earlier and earlier.fixed) or (selected and options.recipe == "keep")
        is_open = not saved and (selected or _may_add(options, decision))
        if not (is_open or (required and (selected or decision.is_spare))):
            continue
        found = read_mask(stores[decision.module], 0 if required else _LEAST_DENSITY)
        if found is None:
            refused[_NOT_24] += [name] * required
        elif not saved and _is_new(stores[decision.module], found.mask):
            refused[_NEW] += [name] * (required or isinstance(decision.module, Stack))
        elif options.pattern == "transposable" and not found.rule.transposable:
            refused[_ROWWISE].append(name)
        elif options.pattern == "rowwise" or (earlier and not earlier.transposable):
            fixed[name] = FixedMask(found.mask, Rule.ROWWISE_ABS)
        else:
            fixed[name] = found
    for message, names in refused.items():
        if names:
            raise ValueError(message.format(listing(names)))
    for decision in (decision for decision in decisions if decision.name in fixed):
        fixed[decision.name] = _opened(fixed[decision.name], stores[decision.module].shape)
    widened = [
        replace(decision, target="weight", reason="") if decision.name in fixed else decision
        for decision in decisions
    ]
    return widened, fixed


def _opened(found: FixedMask, shape: tuple[int, int]) -> FixedMask:
    """The mask, with room to learn in the rows and columns of zeros that growing a layer leaves.

    A unit that was removed on purpose is zero on both sides, and so gets no gradient.
    """
    if 2 * masks.count(found.mask) >= math.prod(shape):
        return found
    kept = masks.expand(found.mask, *shape)
    rows, cols = (torch.arange(size, device=kept.device) for size in shape)
    is_open = ~kept.any(1, keepdim=True) | ~masks.in_groups(kept).any(0).any(1)[cols // 4]
    is_favoured = (rows[:, None] % 2) == (cols % 2)  # so that every input reaches some new row
    scores = (is_open * (1 + is_favoured.half())).masked_fill_(kept, 3)
    rule = Rule.GREEDY_ABS if found.rule.transposable else found.rule
    chosen = ops.select_mask(scores, rule, "auto")
    return found._replace(mask=chosen & masks.compress(kept | is_open))


def _may_add(options: Options, decision: Decision) -> bool:
    """Whether a layer that is not selected is converted if it is 2:4, which keeps its zeros."""
    if decision.reason == ROUTER:  # FP8 would round it
        return not options.converter.config.fp8
    return options.selects_automatically and decision.is_spare


def refuse_unkept(model: nn.Module, decisions: list[Decision], exclude: Iterable[str]) -> None:
    """Raises if training would fill in a 2:4 matrix that the user has not left out."""
    by_weight = {id(decision.module.weight): decision for decision in decisions}
    stacks = {id(stack.weight): stack.matrices[0] for pair in find_stacks(model) for stack in pair}
    unkept: dict[str, bool] = {}  # whether it is by the user's choice of `layers`
    for raw_name, weight in model.named_parameters():
        is_trained = type(weight) is nn.Parameter and weight.requires_grad
        decision = by_weight.get(id(weight))
        if is_trained and weight.dim() > 1 and not (decision and decision.reason in ("", EXCLUDED)):
            matrix = stacks.get(id(weight), weight.detach().flatten(0, -2))
            path = list(globs.lineage(structure.clean_name(raw_name)))
            is_pruned = _is_pruned(matrix[:64, :64]) and _is_pruned(matrix)  # a corner is quick
            if is_pruned and not any(globs.matching(glob, path) for glob in exclude):
                is_spare = decision is not None and decision.is_spare and decision.reason != ROUTER
                unkept[path[-1]] = is_spare
    if not all(unkept.values()):
        raise ValueError(_UNKEPT.format(listing(unkept)))
    if unkept:
        warn(_UNKEPT.format(listing(unkept)))


def _is_pruned(matrix: Tensor) -> bool:
    is_filled = bool(matrix.count_nonzero() > _LEAST_DENSITY * matrix.numel())
    return matrix.shape[1] >= 8 and is_filled and masks.is_24(matrix)


def _is_new(store: WeightStore, mask: Tensor) -> bool:
    """Whether the weight, or one of its experts, is too empty to have been pruned."""
    parts, (rows, cols) = [mask], store.shape
    if isinstance(stack := store.layer, Stack):
        parts = list(by_expert(mask, stack.experts, stack.is_transposed))
        rows, cols = stack.out_features, stack.in_features
    most = min(max(rows, cols, _NEW_DENSITY * rows * cols), _LEAST_DENSITY * rows * cols)
    return any(masks.count(part) <= most for part in parts)


def read_mask(store: WeightStore, least_density: float = _LEAST_DENSITY) -> FixedMask | None:
    """The mask that a weight's zeros give, or None unless it is 2:4 and at least that dense."""
    mask, (rows, cols) = store.nonzeros(), store.shape
    if not (pattern := masks.pattern_of(mask)) or masks.count(mask) < least_density * rows * cols:
        return None
    return FixedMask(mask, rule_for_pattern(pattern))
