"""Deciding which layers of a model become sparse. Nothing here changes the model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import cast, get_args

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_sp24.conversion import coverage, experts, globs, structure
from lightning_sp24.conversion.subclasses import is_plain_linear
from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.core.config import Target
from lightning_sp24.errors import check_choice, did_you_mean, listing, warn
from lightning_sp24.internals import sharding, styles
from lightning_sp24.nn.packed_base import PackedMatrix
from lightning_sp24.weights.stack import Stack

Predicate = Callable[[str, nn.Module], bool]
Layers = str | Sequence[str] | Mapping[str, str] | Predicate
Patterns = str | Sequence[str] | None

_REGEX_SYNTAX = re.compile(r"[\\^$|(+]|^\.\*|^re:")
_KEYWORDS = ("auto", "mlp", "all")
NOT_SELECTED, EXCLUDED = "not selected", "excluded"
BYSTANDER = "frozen at the start, and may be trained"
ROUTER, _HEAD, _UNCALLED = "router", "head", "its weight is read directly"
_PACKED, _TIED, _SUBCLASS = "packed for inference", "tied weight", "has its own behaviour"
_REMEDIES = {  # by how a reason ends
    (_PACKED,): "Call restore(model) first.",
    (_SUBCLASS,): "A subclass converts only if it adds to nn.Linear no more than a cast of its "
    "weight. Move the rest into a module around a plain nn.Linear.",
    (NOT_SELECTED,): "Widen `layers`, for example to 'all'.",
    (EXCLUDED,): "Narrow `exclude`.",
    (_HEAD, ROUTER): "To convert a head or a router, name it in `layers`.",
}


@dataclass(frozen=True)
class Decision:
    name: str
    module: nn.Module
    target: Target | None
    reason: str = ""
    """Why the layer is skipped, if `target` is None."""
    is_named: bool = False
    """Whether a glob or a callable picked the layer, and not only a keyword."""

    @property
    def is_spare(self) -> bool:
        """Whether the layer could be converted, and was only not asked for."""
        is_stack = isinstance(self.module, Stack)  # whose obstacle counts only once it is selected
        return not is_stack and self.reason in (_HEAD, ROUTER, _UNCALLED, NOT_SELECTED)


class Selection:
    """The `layers` and `exclude` options, checked."""

    def __init__(self, layers: Layers, exclude: Patterns) -> None:
        self.exclude = _as_patterns("exclude", () if exclude is None else exclude)
        if isinstance(layers, type):
            raise TypeError(
                f"`layers` takes no class. Use `lambda name, m: isinstance(m, {layers.__name__})`."
            )
        self.predicate = layers if callable(layers) else None
        self.targets: dict[str, Target] = {}
        if isinstance(layers, Mapping):
            for pattern in _as_patterns("layers", list(layers)):
                check_choice(f"layers[{pattern!r}]", layers[pattern], get_args(Target))
                self.targets[pattern] = cast(Target, layers[pattern])
        elif not callable(layers):
            self.targets = dict.fromkeys(_as_patterns("layers", layers), "weight")
        if self.predicate is None and not self.targets:
            raise ValueError("`layers` is empty. Name some layers, or use 'auto', 'mlp' or 'all'.")

    def decide(
        self, model: nn.Module, allow_sharded: bool = False, no_stacks: str = ""
    ) -> list[Decision]:
        """One decision for each linear layer and each stack of experts. `no_stacks` is a reason to
        take none of those. Raises if the selection cannot be what was meant.
        """
        if "activation" in self.targets.values():
            no_stacks = "they do not go with sparse activations"
        survey = _Survey(model, allow_sharded, no_stacks, self.exclude)
        wanted: dict[nn.Module, Target] = {}
        if self.predicate is not None:
            for layer in filter(structure.is_linear, survey.names):
                answers: list[object] = [self.predicate(key, layer) for key in survey.names[layer]]
                if "activation" in answers:
                    raise TypeError(
                        "A `layers` callable answers True or False. For sparse activations, pass "
                        "a mapping such as {'*.fc2': 'activation'}."
                    )
                if any(answers):
                    wanted[layer] = "weight"
        named = set(wanted)
        for pattern, target in self.targets.items():  # so a later entry overrides an earlier one
            chosen = dict.fromkeys(survey.chosen_by(pattern), target)
            wanted.update(chosen)
            if pattern not in _KEYWORDS:
                named.update(chosen)

        decisions, excluded = [], survey.excluded
        for layer, (name, *_) in survey.names.items():
            reason = EXCLUDED if layer in excluded else ""
            if not reason and (layer in wanted or not isinstance(layer, Stack)):
                reason = survey.obstacle(layer)
            if not reason and layer not in wanted:
                reason = survey.spared.get(layer, NOT_SELECTED)
            is_named = layer in named and layer not in excluded
            asked = None if reason else wanted[layer]
            decisions.append(Decision(name, layer, asked, reason, is_named))
        if not any(decision.target for decision in decisions):
            note = coverage.stacks_note(model, "*")
            raise ValueError(_nothing_selected(decisions, wanted) + note)
        if "auto" in self.targets and "all" not in self.targets:
            selected = {decision.module for decision in decisions if decision.target}
            fallback = set() if survey.has_mlp else selected - named
            if doubts := coverage.doubts(model, selected, excluded & wanted.keys(), fallback):
                warn(doubts)
        return decisions


def with_attention(model: nn.Module, decisions: list[Decision]) -> list[Decision]:
    """The decisions of "auto", with attention's projections added."""
    attention = structure.find_attention_projections(model)
    return [
        replace(layer, target="weight", reason="")
        if layer.reason == NOT_SELECTED and layer.module in attention
        else layer
        for layer in decisions
    ]


def names_chosen_by(model: nn.Module, patterns: Iterable[str], option: str) -> dict[str, set[str]]:
    """The linear layers that each keyword or glob stands for."""
    survey = _Survey(model, allow_sharded=True)
    return {
        pattern: {survey.names[layer][0] for layer in survey.chosen_by(pattern, option)}
        for pattern in patterns
    }


class _Survey:
    """A model's linear layers and stacks, with all the names of each."""

    def __init__(
        self,
        model: nn.Module,
        allow_sharded: bool,
        no_stacks: str = "",
        exclude: Iterable[str] = (),
    ) -> None:
        self._model, self._allow_sharded, self._no_stacks = model, allow_sharded, no_stacks
        self.names: dict[nn.Module, list[str]] = defaultdict(list)
        self._inside: dict[str, list[nn.Module]] = {}  # the layers at or below each module's name
        for raw_name, module in experts.named_layers(model, remove_duplicate=False):
            self._inside.setdefault(name := structure.clean_name(raw_name), [])
            if structure.is_linear(module) or isinstance(module, Stack | PackedMatrix):
                self.names[module].append(name)
                for path in globs.lineage(name):
                    self._inside.setdefault(path, []).append(module)
            elif isinstance(module, Expert):  # its layers go by their stacks' names too
                for stack, layer in module.named_children():
                    path = ".".join([*name.split(".")[:-1], stack])
                    self._inside.setdefault(path, []).append(layer)
        mlp = structure.find_mlp_layers(model)
        self.spared = dict.fromkeys(structure.find_uncalled(model), _UNCALLED)
        """The layers that no keyword takes, each with the reason."""
        self.spared |= dict.fromkeys(structure.find_heads(model, mlp), _HEAD)
        self.spared |= dict.fromkeys(structure.find_routers(model), ROUTER)
        self.mlp = mlp.difference(self.spared)
        self.mlp.update(filterfalse(structure.is_linear, self.names))  # stacks of experts
        self.excluded = {layer for glob in exclude for layer in self.matching(glob, "exclude")}

        self._uses: Counter[int] = Counter()  # of each parameter
        self._bypassed: set[nn.Module] = set()
        self._adapters: set[nn.Module] = set()
        self._adapted: set[nn.Module] = set()
        for module in model.modules():
            self._uses.update(map(id, module.parameters(recurse=False)))
            if isinstance(module, nn.MultiheadAttention):
                self._bypassed.add(module.out_proj)
            if (base := structure.adapted_layer(module)) is not None:
                self._adapters.update(part for part in module.modules() if part is not base)
                self._adapted.add(base)
        self.has_mlp = any(map(self._counts_as_mlp, self.mlp))

    def _counts_as_mlp(self, layer: nn.Module) -> bool:
        """A model whose MLPs are all tied, or are experts that stay dense, has none to convert."""
        if isinstance(layer, Stack):
            return layer not in self.excluded and not self.obstacle(layer)
        return self.obstacle(layer) != _TIED

    def chosen_by(self, pattern: str, option: str = "layers") -> Iterable[nn.Module]:
        if pattern not in _KEYWORDS:
            return self.matching(pattern, option)
        if pattern == "mlp" or (pattern == "auto" and self.has_mlp):
            return self.mlp
        return self.names.keys() - self.spared.keys()

    def matching(self, pattern: str, option: str) -> list[nn.Module]:
        """The layers that the pattern names, or that lie inside a module that it names."""
        paths = globs.matching(pattern, self._inside)
        found = [layer for path in paths for layer in self._inside[path]]
        if found or (option == "exclude" and paths):
            return found
        known = [name for names in self.names.values() for name in names]
        known += _KEYWORDS if option != "exclude" else ()
        advice = " A pattern is compared with whole names, so start it with '*' for any depth."
        if _REGEX_SYNTAX.search(pattern):
            advice = " Patterns are globs, not regular expressions: '*' stands for any text."
        advice += did_you_mean(pattern, known, cutoff=0)
        advice = coverage.stacks_note(self._model, pattern) or advice
        raise ValueError(f"The `{option}` pattern {pattern!r} matches no linear layer.{advice}")

    def obstacle(self, layer: nn.Module) -> str:
        """Why converting the layer would be wrong, whatever the user selects."""
        if isinstance(layer, Stack):
            return self._no_stacks or self._stack_obstacle(layer)
        cls, weight = structure.dense_class(layer), layer._parameters.get("weight")
        if sharding.is_fsdp_class(type(layer)) and not sharding.is_fsdp_class(cls):
            return "it was converted before it was sharded"
        if self._allow_sharded:
            cls = sharding.unsharded_class(cls)
        if layer in self._bypassed:
            return "MultiheadAttention never calls it"
        if layer in self._adapters:
            return "adapter"
        if isinstance(layer, PackedMatrix):
            return _PACKED
        if not (cls is nn.Linear or structure.is_conv1d(cls) or is_plain_linear(layer, cls)):
            return f"{cls.__name__} {_SUBCLASS}"
        if "forward" in vars(layer) and not (
            self._allow_sharded and styles.is_transformers_forward(layer)
        ):
            return "another tool has replaced its forward"
        if weight is None or is_lazy(weight):
            return "its weight is not a plain parameter"
        is_shard = self._allow_sharded and sharding.is_dtensor(weight)
        is_plain = is_shard or type(weight) in (nn.Parameter, Tensor)
        if not (is_plain and weight.is_floating_point()):
            return f"its weight is a {type(weight).__name__} of {weight.dtype}"
        return _TIED if self._uses[id(weight)] > 1 else ""

    def _stack_obstacle(self, stack: Stack) -> str:
        if stack.parent in self._adapted:
            return "they have an adapter"
        if experts.is_sharded(stack) and not self._allow_sharded:
            return "they are sharded"
        if self._uses[id(stack.weight)] > 1:
            return _TIED
        return experts.obstacle(stack)


def _as_patterns(option: str, value: object) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, Sequence | set) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"`{option}` takes glob patterns as strings, not {value!r}.")
    return list(patterns)


def _nothing_selected(decisions: list[Decision], wanted: Mapping[nn.Module, Target]) -> str:
    if not decisions:
        return "The model has no nn.Linear or Conv1D layer to make sparse."
    relevant = [decision for decision in decisions if decision.module in wanted] or decisions
    listed = listing((f"{left.name or 'the model'}: {left.reason}" for left in relevant), 5)
    remedies = (
        f" {remedy}"
        for endings, remedy in _REMEDIES.items()
        if any(left.reason.endswith(endings) for left in relevant)
    )
    return f"The selection leaves no layer to make sparse ({listed}).{''.join(remedies)}"
