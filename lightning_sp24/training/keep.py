"""The "keep" recipe: finding weights that are already 2:4, and reading masks from their zeros."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from lightning_sp24 import masks
from lightning_sp24.conversion import structure
from lightning_sp24.conversion.convert import warn_of_rowwise
from lightning_sp24.conversion.experts import find_stacks
from lightning_sp24.conversion.selection import EXCLUDED, Decision
from lightning_sp24.errors import listing, warn
from lightning_sp24.rules import Rule, rule_for_pattern
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.options import Options
from lightning_sp24.weights.store import WeightStore

# A weight with fewer non-zeros was initialised that way, as zeros or the identity, and not pruned.
_LEAST_DENSITY = 0.25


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
        if saved is None and options.converter.config.rule.transposable:
            rowwise = [
                it.name
                for it in decisions
                if it.target == "weight"
                and (found := _read_mask(stores[it.module], _LEAST_DENSITY))
                and not found.rule.transposable
            ]
            warn_of_rowwise(rowwise, "recipe='keep' or pattern='rowwise'")
        return decisions, {}
    fixed: dict[str, FixedMask] = {}
    not_24, not_transposable = [], []
    for decision in decisions:
        name, selected = decision.name, decision.target == "weight"
        if not (selected or (options.selects_automatically and decision.is_spare)):
            continue
        # Any sparse checkpoint is 2:4, so on resuming only the saved run can tell.
        earlier = saved.layers.get(name) if saved else None
        required = (selected and options.recipe == "keep") or bool(earlier and earlier.fixed)
        if saved and not required:
            continue
        found = _read_mask(stores[decision.module], 0 if required else _LEAST_DENSITY)
        if found is None:
            not_24 += [name] * required
        elif options.pattern == "transposable" and not found.rule.transposable:
            not_transposable.append(name)
        elif options.pattern == "rowwise" or (earlier and not earlier.transposable):
            fixed[name] = FixedMask(found.mask, Rule.ROWWISE_ABS)
        else:
            fixed[name] = found

    if not_24:
        raise ValueError(
            f"The 'keep' recipe needs weights that are already 2:4, and these are not: "
            f"{listing(not_24)}. Leave them out with `exclude`, or use another recipe."
        )
    if not_transposable:
        raise ValueError(
            f"These weights are 2:4 along rows only, so pattern='transposable' would delete some "
            f"of what they keep: {listing(not_transposable)}. Remove `pattern`."
        )
    widened = [replace(d, target="weight", reason="") if d.name in fixed else d for d in decisions]
    return widened, fixed


def warn_of_unkept(model: nn.Module, decisions: list[Decision]) -> None:
    """Names the 2:4 matrices that training will fill in, each judged by a corner of it."""
    settled = {id(it.module.weight) for it in decisions if it.target or it.reason == EXCLUDED}
    stacks = {id(it.weight): it.matrices[0] for pair in find_stacks(model) for it in pair}
    unkept = []
    for name, it in model.named_parameters():
        if type(it) is nn.Parameter and it.requires_grad and it.dim() > 1 and id(it) not in settled:
            matrix = stacks.get(id(it), it.detach().flatten(0, -2))
            corner = matrix[:64, :64].cpu()
            is_filled = corner.count_nonzero() > _LEAST_DENSITY * corner.numel()
            if corner.shape[1] >= 8 and is_filled and masks.is_24(corner):
                unkept.append(structure.clean_name(name))
    if unkept:
        warn(
            f"These weights are 2:4, but belong to no converted layer, so training will fill in "
            f"their zeros: {listing(unkept)}. Select their layers, or freeze them."
        )


def is_24(store: WeightStore) -> bool:
    return _read_mask(store, _LEAST_DENSITY) is not None


def _read_mask(store: WeightStore, least_density: float) -> FixedMask | None:
    mask, (rows, cols) = store.nonzeros(), store.shape
    if not (pattern := masks.pattern_of(mask)) or masks.count(mask) < least_density * rows * cols:
        return None
    return FixedMask(mask, rule_for_pattern(pattern))
