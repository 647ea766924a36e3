"""The sums over calibration tokens that weights are solved from."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.weights.stack import Stack
from lightning_sp24.weights.store import features

OUTPUTS = ":outputs"
"""Added to a layer's name, it names the Gram matrix of its output gradients."""
_WIDEST_FOR_OUTPUTS, _WIDEST_FOR_EXPERTS_OUTPUTS = 1024, 64  # wider ones would outgrow the model
_SHORTFALL_DAMPING = 0.1


class Statistics:
    """The Gram matrices of layers' inputs and output gradients, and each expert's token count."""

    def __init__(
        self, model: nn.Module, layers: Mapping[str, Any], device: torch.device, widest: int
    ) -> None:
        """`widest` is how wide the diagonal blocks of a Gram matrix may be."""
        self.layers, self.device, self.widest = layers, device, widest
        listed = structure.find_expert_layers(model)
        self.experts = {name: [listed[layer]] for name, layer in layers.items() if layer in listed}
        """For each layer that sees only routed tokens, its expert's name. A stack has several."""
        for name, layer in layers.items():
            if isinstance(layer, Stack):
                mixture = name.removesuffix(layer.attribute)
                self.experts[name] = [f"{mixture}{index}" for index in range(layer.experts)]
        counts = {name: len(experts) for name, experts in self.experts.items()}
        self.tokens = {name: torch.zeros(counts[name], device=device).long() for name in counts}
        self.grams: dict[str, Tensor] = {}
        """Each is [blocks, width, width], and for a stack [experts, blocks, width, width]."""
        self.sources: dict[str, str] = {}
        """For each name that has been seen, its key in `grams`, shared by layers with one input."""
        self._newest: tuple[str, Tensor] | None = None

    def width(self, name: str) -> int:
        """How many features the rows of that name have."""
        layer = self.layers[name.removesuffix(OUTPUTS)]
        is_stack = isinstance(layer, Stack)
        inputs, outputs = (layer.in_features, layer.out_features) if is_stack else features(layer)
        return outputs if name.endswith(OUTPUTS) else inputs

    def shape(self, name: str, widest: int) -> tuple[int, ...]:
        layer = self.layers[stem := name.removesuffix(OUTPUTS)]
        if name != stem:
            is_expert = stem in self.experts
            widest = min(widest, _WIDEST_FOR_EXPERTS_OUTPUTS if is_expert else _WIDEST_FOR_OUTPUTS)
        shape = layer_solver.gram_shape(self.width(name), widest)
        return (layer.experts, *shape) if isinstance(layer, Stack) else shape

    def most_bytes(self, widest: int) -> int:
        names = (name + suffix for name in self.layers for suffix in ("", OUTPUTS))
        return sum(4 * math.prod(self.shape(name, widest)) for name in names)

    def begin_batch(self) -> None:
        self._newest = None

    def add(self, name: str, rows: Tensor, expert: int = 0) -> None:
        """`rows` is [tokens, features] in fp32, with zeros for padding."""
        if not len(rows):
            return
        with torch.autocast(rows.device.type, enabled=False):
            if name not in self.sources:
                self.sources[name] = self._find_source(name, rows)
            if self.sources[name] == name:
                layer_solver.add_to_gram_(_by_expert(self._gram(name))[expert], rows)
        if name in self.tokens:
            self.tokens[name][expert] += rows.any(1).sum()

    def sum_over(self, ranks: Ranks) -> None:
        """Gives every rank the sums over all of them. A collective."""
        # With conditional layers, the ranks have seen different ones. The lowest rank decides.
        agreed: dict[str, str] = {}
        for sources in ranks.gather(self.sources):
            for name, source in sources.items():
                agreed.setdefault(name, agreed.get(source, source))
        self.sources = agreed
        self.grams = {name: self._gram(name) for name in sorted(set(agreed.values()))}
        for sums in (*self.grams.values(), *self.tokens.values()):
            ranks.sum_(sums)

    def forget(self, names: Iterable[str]) -> None:
        """Frees the Gram matrices of these layers."""
        for name in names:
            self.grams.pop(name, None)
            self.grams.pop(name + OUTPUTS, None)

    def inputs(self, name: str, expert: int = 0) -> Curvature | None:
        """The curvature of a layer's inputs, or None if it saw no finite, non-zero one.

        A mixture has to be 2:4 throughout, so an expert without tokens gets a flat curvature.
        """
        source, damping = self.sources.get(name, name), layer_solver.INPUT_DAMPING
        if name not in self.experts:
            return self._curvature(source, 0, damping)
        # Fewer tokens than inputs leave directions unseen, in which a weight must not move far.
        shortfall = self.width(name) / max(int(self.tokens[name][expert]), 1) - 1
        found = self._curvature(source, expert, damping + _SHORTFALL_DAMPING * max(shortfall, 0))
        return found or Curvature.flat(self.width(name), self.device)

    def outputs(self, name: str, expert: int = 0) -> Curvature:
        """The curvature of a layer's outputs. It is flat if no gradient has reached them."""
        found = self._curvature(name + OUTPUTS, expert, layer_solver.OUTPUT_DAMPING)
        if found is None or found.vectors is None:
            return Curvature.flat(self.width(name + OUTPUTS), self.device)
        return found

    def idle(self) -> set[str]:
        """The layers of those mixtures in which no expert has seen a token. They stay dense."""
        mixtures = {name: experts[0].rpartition(".")[0] for name, experts in self.experts.items()}
        running = {mixtures[name] for name, counts in self.tokens.items() if counts.any()}
        return {name for name, mixture in mixtures.items() if mixture not in running}

    def underfed(self) -> dict[str, int]:
        """The other mixtures' experts that saw fewer tokens than they have inputs, with counts."""
        idle = self.idle()
        return {
            expert: count
            for name, experts in self.experts.items()
            for expert, count in zip(experts, self.tokens[name].tolist(), strict=True)
            if count < self.width(name) and name not in idle
        }

    def _curvature(self, name: str, expert: int, damping: float) -> Curvature | None:
        if name not in self.grams:
            return None
        gram = _by_expert(self.grams[name])[expert].to(self.device)
        return Curvature.of(gram, self.width(name), damping)

    def _find_source(self, name: str, rows: Tensor) -> str:
        """Finds layers with one input by its values, as a compiler hides which tensor it is."""
        if name.endswith(OUTPUTS):
            return name
        energies = rows.square().sum(0)
        newest, known = self._newest or (name, energies)  # such layers are called in a row
        is_sibling = self.experts.get(newest) == self.experts.get(name)
        if newest != name and is_sibling and known.equal(energies) and energies.any():
            return newest
        self._newest = name, energies
        return name

    @torch.inference_mode(False)
    def _gram(self, name: str) -> Tensor:
        if name not in self.grams:
            shape = self.shape(name, self.widest)
            self.grams[name] = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return self.grams[name]


def _by_expert(gram: Tensor) -> Tensor:
    return gram.view(-1, *gram.shape[-3:])


def real_rows(seen: Tensor, real_tokens: Tensor | None, limit: int | None = None) -> Tensor:
    """Up to `limit` tokens in fp32, with zeros for padding and for those that have overflowed."""
    rows = seen.reshape(-1, seen.shape[-1])[:limit].float()
    counts = torch.linalg.vector_norm(rows, dim=1).isfinite()
    # Some models flatten their tokens. An input of any other shape does not hold them in order.
    if real_tokens is not None and seen.shape[:-1] in (real_tokens.shape, (real_tokens.numel(),)):
        counts &= real_tokens.flatten()[:limit].to(rows.device)
    return rows.where(counts.unsqueeze(1), 0)
