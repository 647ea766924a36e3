"""The table of a model's linear layers: which are sparse, which are not, and why."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sp24 import tables
from lightning_sp24.conversion import experts, structure
from lightning_sp24.core.config import Target
from lightning_sp24.ops.usage import FUSED, Usage


@dataclass(frozen=True)
class LayerReport:
    """One linear layer, or one stack of experts.

    `backend` and `calls` stay current as the model runs.
    """

    name: str
    in_features: int
    out_features: int
    target: Target | None
    """What is sparse: "weight", "activation", or None for a skipped layer."""
    reason: str
    """Why the layer was skipped."""
    _usage: Usage | None
    experts: int = 0
    """How many matrices of that shape a stack of experts holds. 0 for a linear layer."""

    @property
    def dense_fp8(self) -> bool:
        """Whether it has run dense in FP8, under `fp8="all"`."""
        return self._usage is not None and self._usage.ran_dense_fp8

    @property
    def fusion(self) -> str:
        """For a converted layer of an MLP: "fused", or why it runs layer by layer."""
        return "" if self._usage is None else self._usage.fusion

    @property
    def converted(self) -> bool:
        return self.target is not None

    @property
    def backend(self) -> str | None:
        """The backend that ran the latest sparse call."""
        return None if self._usage is None else self._usage.backend

    @property
    def calls(self) -> int:
        """Forward calls made with sparsity on."""
        return 0 if self._usage is None else self._usage.calls


@dataclass(frozen=True)
class OtherWeight:
    """A matrix or kernel outside the layers, which stays dense: an embedding, for example."""

    name: str
    owner: str
    """The class of the module that holds it."""
    shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True, repr=False)
class Report:
    """What a conversion did. Print it for a table, or iterate over its layers."""

    layers: tuple[LayerReport, ...]
    model_parameters: int
    other_weights: tuple[OtherWeight, ...] = ()
    _is_backward_only: bool = False

    @classmethod
    def of(cls, model: nn.Module, layers: Iterable[LayerReport]) -> Self:
        parameters = sum(p.numel() for p in model.parameters() if not is_lazy(p))
        return cls(tuple(layers), parameters, tuple(_find_other_weights(model)))

    @property
    def converted(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if layer.converted)

    @property
    def skipped(self) -> tuple[LayerReport, ...]:
        return tuple(layer for layer in self.layers if not layer.converted)

    @property
    def coverage(self) -> float:
        """The converted layers' weights as a fraction of all the model's parameters."""
        covered = sum(
            it.in_features * it.out_features * max(it.experts, 1) for it in self.converted
        )
        return covered / max(self.model_parameters, 1)

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __repr__(self) -> str:
        return "\n".join((self._summary(), "\n\n".join(map(tables.as_text, self._tables()))))

    def _repr_html_(self) -> str:
        parts = map(tables.as_html, self._tables())
        return f"<p>{html.escape(self._summary())}</p>{''.join(parts)}"

    def _summary(self) -> str:
        state = "have a 2:4 backward pass" if self._is_backward_only else "are 2:4"
        return (
            f"lightning_sp24: {len(self.converted)} of {len(self.layers)} linear layers {state}, "
            f"holding {self.coverage:.1%} of the parameters"
        )

    def _tables(self) -> Iterator[tables.Rows]:
        """Entries that differ only in their index share a row."""
        yield [("layer", "count", "in -> out", "status", "backend", "calls"), *self._layer_rows()]
        if rows := list(self._fusion_rows()):
            yield [("MLP layer", "count", "not fused, because"), *rows]
        if self.other_weights:
            yield [("not covered", "count", "shape", "held by", "fraction"), *self._other_rows()]

    def _layer_rows(self) -> Iterator[tuple[str, ...]]:
        groups: dict[tuple[str, ...], list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            sparse = "backward" if self._is_backward_only else layer.target
            status = f"2:4 {sparse}" if layer.converted else f"skipped: {layer.reason}"
            if layer._usage is not None and not layer.converted:
                status = "dense FP8"
            shape = f"{layer.in_features} -> {layer.out_features}"
            shape = f"{layer.experts} x {shape}" if layer.experts else shape
            shape = "-" if shape == "0 -> 0" else shape
            pattern = tables.without_indices(layer.name)
            groups[pattern, shape, status, layer.backend or "-"].append(layer)
        for (pattern, shape, status, backend), group in groups.items():
            name = pattern if len(group) > 1 else group[0].name or "(model)"
            calls = str(sum(layer.calls for layer in group)) if group[0].converted else "-"
            yield name, str(len(group)), shape, status, backend, calls

    def _fusion_rows(self) -> Iterator[tuple[str, ...]]:
        unfused = (it for it in self.layers if it.fusion not in ("", FUSED))
        counts = Counter((tables.without_indices(it.name), it.fusion) for it in unfused)
        for (pattern, reason), count in counts.items():
            yield pattern, str(count), reason

    def _other_rows(self) -> Iterator[tuple[str, ...]]:
        groups: dict[tuple[str, ...], list[OtherWeight]] = defaultdict(list)
        for weight in self.other_weights:
            shape = " x ".join(map(str, weight.shape))
            groups[tables.without_indices(weight.name), shape, weight.owner].append(weight)
        for (pattern, shape, owner), group in groups.items():
            name = pattern if len(group) > 1 else group[0].name
            fraction = sum(weight.parameters for weight in group) / max(self.model_parameters, 1)
            yield name, str(len(group)), shape, owner, f"{fraction:.1%}"


def _find_other_weights(model: nn.Module) -> Iterator[OtherWeight]:
    in_linear = {
        part for layer in model.modules() if structure.is_linear(layer) for part in layer.modules()
    }
    seen = {id(stack.weight) for it in model.modules() for stack in experts.stacks_of(it)}
    for prefix, module in model.named_modules():
        if module in in_linear:
            continue
        for name, weight in module.named_parameters(prefix, recurse=False):
            # Biases, scales and class tokens are vectors, whatever their number of axes.
            is_matrix = not is_lazy(weight) and sum(size > 1 for size in weight.shape) > 1
            if is_matrix and id(weight) not in seen:
                seen.add(id(weight))
                owner, shape = type(module).__name__, tuple(weight.shape)
                yield OtherWeight(structure.clean_name(name), owner, shape, weight.numel())
