"""Giving linked layers the basis in which pruning costs least, which keeps the dense function."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.links import Link, find_links
from lightning_sp24.pruning.oneshot.runner import Runner
from lightning_sp24.pruning.solve import basis_solver, layer_solver
from lightning_sp24.pruning.solve.layer_solver import Curvature
from lightning_sp24.pruning.solve.statistics import OUTPUTS, Statistics
from lightning_sp24.weights.store import features, oriented


class Bases:
    def __init__(
        self,
        runner: Runner,
        batch: Batch,
        names: Mapping[Any, str],
        statistics: Statistics,
        energies: Mapping[str, Tensor],
    ) -> None:
        """`names` are the layers that may change, and `energies` their inputs' sums of squares."""
        self._names, self._device, self._grams = names, runner.device, statistics.grams
        self._norms: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """Those of each layer's output gradients, as a column, and of its inputs, as a row."""
        for layer, name in names.items():
            # A layer without a gradient may not reach the output, which then would prove nothing.
            if name in energies and (gram := self._grams.get(name + OUTPUTS)) is not None:
                diagonal = gram.diagonal(dim1=1, dim2=2).flatten()[: features(layer)[1]]
                outputs = _uncorrelated(diagonal, layer_solver.OUTPUT_DAMPING)
                inputs = _uncorrelated(energies[name], layer_solver.INPUT_DAMPING)
                if outputs and inputs:
                    self._norms[layer] = outputs.norms, inputs.norms.T
        self.links = find_links(runner, self._norms, batch)

    def change(self, link: Link) -> None:
        """Gives placed layers other weights and biases, which never reach the model's own."""
        basis = self._choose(link)
        writer, reader = link.writer, link.reader
        for layer, weight in (
            (writer, _in_basis(oriented(writer, writer.weight).T, link.outputs, basis).T),
            (reader, _in_basis(oriented(reader, reader.weight), link.inputs, basis)),
        ):
            layer._parameters["weight"] = oriented(layer, weight)
        if writer.bias is not None:
            writer._parameters["bias"] = _in_basis(writer.bias, link.outputs, basis)
        gram = self._grams[self._names[writer] + OUTPUTS]
        gram.copy_(_gram_in_basis(gram.to(self._device), link.outputs, basis))

    def _choose(self, link: Link) -> Tensor:
        def scaled(layer: Any, norms: Tensor) -> Tensor:
            return oriented(layer, layer.weight).float() * norms.to(self._device)

        def by_head(rows: Tensor, indices: Tensor) -> Tensor:
            return rows[indices.permute(1, 2, 0)].flatten(2)

        # The values' own norms would change with the rotation, and weighing by them gains nothing.
        writer = scaled(link.writer, self._norms[link.writer][1])
        reader = scaled(link.reader, self._norms[link.reader][0])
        writer = by_head(F.pad(writer, (0, -writer.shape[1] % 4)), link.outputs)
        return basis_solver.rotations(writer, by_head(reader.T, link.inputs))


def _uncorrelated(energies: Tensor, damping: float) -> Curvature | None:
    return Curvature.of(energies.view(-1, 1, 1), len(energies), damping)


def _in_basis(rows: Tensor, indices: Tensor, basis: Tensor) -> Tensor:
    """A copy of `rows`, whose last dimension has the indexed features in that basis."""
    changed, parts = rows.clone(), rows[..., indices].to(basis.dtype)
    changed[..., indices] = torch.einsum("pij,...cpj->...cpi", basis, parts).to(rows.dtype)
    return changed


def _gram_in_basis(gram: Tensor, indices: Tensor, basis: Tensor) -> Tensor:
    """The same for a Gram matrix's diagonal blocks. A head may lie in two of them."""
    count, width, _ = gram.shape
    changed = []
    for block in range(count):
        own = gram.new_zeros(width, count, width)
        own[:, block].fill_diagonal_(1)
        mixing = _in_basis(own.flatten(1), indices, basis.mT).view_as(own).transpose(0, 1)
        changed.append((mixing @ gram @ mixing.mT).sum(0))
    return torch.stack(changed)
