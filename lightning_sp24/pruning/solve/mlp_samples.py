"""Choosing the MLPs that can be refitted, and sampling their inputs during calibration."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_sp24.conversion.structure import find_mlp_layers, find_mlps
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import budget
from lightning_sp24.pruning.isolation import plain_torch, seeded
from lightning_sp24.pruning.solve import layer_solver, mlp_solver
from lightning_sp24.pruning.solve.mlp_copy import Mlp, can_copy
from lightning_sp24.weights.store import features

SAMPLE_DTYPE = torch.bfloat16
_SAMPLE_BYTES = 4 << 30

_PARTLY_SELECTED = "only part of the MLP is being pruned"
_UNCOPIED = "the MLP has hooks, adapters, inner weights or a wrapped forward, or is no plain MLP"
_UNPRUNED = "not all of the MLP was calibrated with whole Gram matrices"


class MlpSamples:
    """The inputs of each MLP, by its first layer's name. Between steps, rank 0 holds them all."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[nn.Module, str],
        ranks: Ranks,
        steps: int,
        device: torch.device,
    ) -> None:
        """Spreads the samples over `steps` steps. A collective."""
        self._ranks, self._steps = ranks, steps
        found = find_mlps(model)
        whole = [(parent, layers) for parent, layers in found if names.keys() >= {*layers}]
        widths = sum(features(layers[0])[0] for _, layers in whole)
        tokens = _SAMPLE_BYTES // (SAMPLE_DTYPE.itemsize * max(widths, 1))
        tokens = min(tokens, budget.CALIBRATION_TOKENS)
        self._tokens_per_step = -(-tokens // (steps * ranks.count))

        reasons = dict.fromkeys(find_mlp_layers(model), _UNCOPIED)
        reasons |= {layer: _PARTLY_SELECTED for _, layers in found for layer in layers}
        usable, dtype = {}, layer_solver.gemm_dtype(device)
        for parent, layers in whole:
            is_fed = mlp_solver.suffice(tokens, (features(layer)[0] for layer in layers))
            reasons |= dict.fromkeys(layers, _UNCOPIED if is_fed else mlp_solver.FEW_TOKENS)
            if is_fed and can_copy(parent, layers):
                # The model's own code runs here, and may want other arguments or shapes.
                with plain_torch(device), seeded(0, device), contextlib.suppress(Exception):
                    filler = torch.zeros((), dtype=dtype, device=device)
                    mlp = Mlp(parent, {names[layer]: layer for layer in layers}, filler)
                    usable[mlp.first] = mlp
        agreed = set.intersection(*ranks.gather(set(usable)))
        self.mlps = {name: usable[first] for first in agreed for name in usable[first].shapes}
        """The MLP of each layer that is to be refitted."""
        self.reasons = {name: reasons[layer] for layer, name in names.items() if layer in reasons}
        """For each layer of an MLP, what to report unless its refit is tried."""
        self.reasons |= dict.fromkeys(self.mlps, _UNPRUNED)
        self.rows: dict[str, list[Tensor]] = {}
        self._taken = Counter[str]()

    def tokens_before_held_out(self, step: int, tokens: int) -> int:
        """Of a step's `tokens`, how many precede the end of the sample, which judges the refit."""
        share = self._steps * (1 - 1 / mlp_solver.PARTS) - step
        if share >= 1:
            return tokens
        return math.ceil(max(share, 0) * min(tokens, self._tokens_per_step))

    def add(self, name: str, rows: Tensor, home: torch.device) -> None:
        """Keeps the rows on `home`, but for those of zeros, until the step has its share."""
        room = self._tokens_per_step - self._taken[name]
        if room and name in self.mlps and self.mlps[name].first == name:
            real = rows[rows.any(1)][:room]
            self._taken[name] += len(real)
            self.rows.setdefault(name, []).append(real.to(SAMPLE_DTYPE).to(home))

    def end_step(self) -> None:
        """Moves the other ranks' samples to rank 0. A collective."""
        self._taken.clear()
        if self.mlps:
            kept, sent = (self.rows, {}) if self._ranks.index == 0 else ({}, self.rows)
            for rows in self._ranks.gather_on_first(sent):
                for name, pieces in rows.items():
                    kept.setdefault(name, []).extend(pieces)
            self.rows = kept

    def stop(self) -> None:
        self.mlps, self.rows = {}, {}

    def save(self) -> dict[str, Tensor]:
        """The samples of the finished steps. Nothing writes to one, so they are not copied."""
        for pieces in self.rows.values():
            pieces[:] = [torch.cat(pieces)]
        return {name: rows[: len(rows) - self._taken[name]] for name, (rows,) in self.rows.items()}

    def load(self, samples: Mapping[str, Tensor]) -> None:
        if self._ranks.index == 0:
            self.rows = {name: [rows.cpu()] for name, rows in samples.items() if name in self.mlps}
