"""The table of a model's linear layers: which are selected, why others are not, and what ran."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_sp24 import tables
from lightning_sp24.conversion import coverage, structure
from lightning_sp24.core.config import Target
from lightning_sp24.ops.usage import FUSED, Usage
from lightning_sp24.weights.stack import Stack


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

    @classmethod
    def of(cls, model: nn.Module, layers: Iterable[LayerReport]) -> Self:
        parameters = sum(weight.numel() for weight in model.parameters() if not is_lazy(weight))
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
            layer.in_features * layer.out_features * max(layer.experts, 1)
            for layer in self.converted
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
        """The first line. It claims no sparsity, which a phase or `set_sparsity` can switch off."""
        return (
            f"lightning_sp24: {len(self.converted)} of {len(self.layers)} linear layers are "
            f"selected, holding {self.coverage:.1%} of the parameters"
        )

    def _tables(self) -> Iterator[tables.Rows]:
        header = "layer", "count", "in -> out", "status", "backend", "sparse calls"
        yield [header, *tables.grouped(self.layers, _layer_cells, _calls)]
        unfused = [(layer.name, layer.fusion) for layer in self if layer.fusion not in ("", FUSED)]
        if unfused:
            yield [("MLP layer", "count", "not fused, because"), *tables.grouped(unfused, tuple)]
        if rows := tables.grouped(self.other_weights, _weight_cells, self._fraction):
            yield [("not covered", "count", "shape", "held by", "fraction"), *rows]

    def _fraction(self, weights: list[OtherWeight]) -> list[str]:
        parameters = sum(weight.parameters for weight in weights)
        return [f"{parameters / max(self.model_parameters, 1):.1%}"]


def _layer_cells(layer: LayerReport) -> tuple[str, ...]:
    shape = f"{layer.in_features} -> {layer.out_features}" if layer.out_features else "-"
    if layer.converted:
        status = f"selected: {layer.target}" + (", has run dense FP8" if layer.dense_fp8 else "")
    else:
        status = f"skipped: {layer.reason}" if layer._usage is None else "dense FP8"
    count = f"{layer.experts} x " if layer.experts else ""
    return layer.name, count + shape, status, layer.backend or "-"


def _calls(layers: list[LayerReport]) -> list[str]:
    return [str(sum(layer.calls for layer in layers)) if layers[0].converted else "-"]


def _weight_cells(weight: OtherWeight) -> tuple[str, ...]:
    return weight.name, " x ".join(map(str, weight.shape)), weight.owner


def _find_other_weights(model: nn.Module) -> Iterator[OtherWeight]:
    linear = filter(structure.is_linear, model.modules())
    covered = {part for layer in linear for part in layer.modules()}
    for name, module, shape, *_ in coverage.list_weights(model):
        # Biases, scales and class tokens are vectors, whatever their number of axes.
        is_matrix = sum(size > 1 for size in shape) > 1
        if is_matrix and module not in covered and not isinstance(module, Stack):
            yield OtherWeight(name, type(module).__name__, tuple(shape), shape.numel())
