"""Sampling the MLPs' inputs during calibration, and refitting each once its layers are pruned."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import Sparse24Warning
from lightning_sp24.pruning import budget, layer_solver, mlp_search
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.mlp_copy import Mlp, Weights
from lightning_sp24.pruning.mlp_solver import PARTS, Problem, refit
from lightning_sp24.pruning.prunable import Prunable
from lightning_sp24.pruning.saved import SAMPLE_DTYPE
from lightning_sp24.weights.store import features

_SAMPLE_BYTES = 4 << 30
_TOKENS_PER_FEATURE = 4  # with fewer, the last layer's regression would mostly fit noise

_PARTLY_SELECTED = "only part of the MLP is being pruned"
_UNCOPIED = (
    "the MLP has hooks, adapters, other weights or a wrapped forward, or does more than an MLP"
)
_FEW_TOKENS = "calibration saw too few tokens"
_UNPRUNED = "not all of the MLP was calibrated with whole Gram matrices"
_NO_GAIN = "refitting found nothing better"
_FAILED = "refitting failed, as a warning has said"


class _Pruned(NamedTuple):
    dense: Tensor
    sparse: Tensor
    input_norms: Tensor
    outputs: Curvature


class MlpSamples:
    """Between steps, rank 0 holds the samples of all ranks, at `home`. It alone computes."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Prunable],
        ranks: Ranks,
        sampled_steps: int,
        refit_steps: int,
    ) -> None:
        """A collective."""
        self._layers, self._ranks, self._steps = layers, ranks, refit_steps
        self._device = next((it.store.device for it in layers.values()), torch.device("cpu"))
        self._sampled_steps = sampled_steps
        self._dtype = layer_solver.gemm_dtype(self._device)
        self.home = torch.device("cpu")

        names = {it.store.layer: name for name, it in layers.items()}
        groups = mlp_search.find_groups(model)
        widths = sum(features(it.layers[0])[0] for it in groups if names.keys() >= {*it.layers})
        tokens = _SAMPLE_BYTES // (SAMPLE_DTYPE.itemsize * max(widths, 1))
        tokens = min(tokens, budget.CALIBRATION_TOKENS)
        self._tokens_per_step = -(-tokens // (sampled_steps * ranks.count))

        in_mlps = structure.find_mlp_layers(model)
        self.unrefitted = {name: _UNCOPIED for layer, name in names.items() if layer in in_mlps}
        """Why each layer of an MLP has not been refitted, so far."""
        usable = []
        for group in groups:
            selected = [names[layer] for layer in group.layers if layer in names]
            if len(selected) < len(group.layers):
                self._explain(selected, _PARTLY_SELECTED)
            elif not self._suffice(tokens, selected):
                self._explain(selected, _FEW_TOKENS)
            else:
                with self._undisturbed(), torch.enable_grad():
                    if mlp := mlp_search.copy_mlp(group, names, self._device, self._dtype):
                        usable.append(mlp)
        agreed = set.intersection(*ranks.gather({mlp.first for mlp in usable}))
        self._mlps = {mlp.first: mlp for mlp in usable if mlp.first in agreed}
        """By the layer whose inputs are sampled."""
        for mlp in self._mlps.values():
            self._explain(mlp.shapes, _UNPRUNED)

        self._fresh: dict[str, Tensor] = {}
        self._samples: dict[str, list[Tensor]] = {}
        self._pruned: dict[str, _Pruned] = {}
        self.refitted: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._mlps)

    def first_before(self, last: str) -> str | None:
        """If this is the last layer of an MLP, the one under whose name that is sampled."""
        return next((it.first for it in self._mlps.values() if it.last == last), None)

    def tokens_before_held_out(self, step: int, tokens: int) -> int:
        """Of a step's `tokens`, how many precede the end of the sample, which judges the refit."""
        share = self._sampled_steps * (1 - 1 / PARTS) - step
        if share >= 1:
            return tokens
        return math.ceil(max(share, 0) * min(tokens, self._tokens_per_step))

    def wants(self, name: str) -> bool:
        return name in self._mlps and len(self._fresh.get(name, ())) < self._tokens_per_step

    def see(self, name: str, rows: Tensor) -> None:
        """Rows of zeros are padding."""
        if self.wants(name):
            earlier = [self._fresh[name]] if name in self._fresh else []
            real = rows[rows.any(1)][: self._tokens_per_step - sum(map(len, earlier))]
            self._fresh[name] = torch.cat([*earlier, real.to(SAMPLE_DTYPE).to(self.home)])

    def end_step(self) -> None:
        """A collective."""
        if self._mlps:
            by_rank, self._fresh = self._ranks.gather_on_first(self._fresh), {}
            for fresh in by_rank:
                for name, rows in fresh.items():
                    self._samples.setdefault(name, []).append(rows)

    def layer_pruned(self, name: str, dense: Tensor, sparse: Tensor, outputs: Curvature) -> None:
        """Refits the layer's MLP if it was the last of it to come. A collective."""
        mlp = next((mlp for mlp in self._mlps.values() if name in mlp.shapes), None)
        if mlp is None:
            return
        input_norms = self._layers[name].input_norms
        assert input_norms is not None
        self._pruned[name] = _Pruned(dense, sparse.float(), input_norms, outputs)
        if self._pruned.keys() >= mlp.shapes.keys():
            with self._undisturbed():
                self._refit(mlp, {name: self._pruned.pop(name) for name in mlp.shapes})

    def stop(self) -> None:
        self._mlps, self._fresh, self._samples, self._pruned = {}, {}, {}, {}

    def save(self) -> dict[str, Tensor]:
        # Nothing writes to a sample, so the result can share their memory.
        for pieces in self._samples.values():
            pieces[:] = [torch.cat(pieces)]
        return {name: whole for name, (whole,) in self._samples.items()}

    def load(self, samples: Mapping[str, Tensor]) -> None:
        if self._ranks.index == 0:
            self._samples = {name: [it.cpu()] for name, it in samples.items() if name in self._mlps}

    def _explain(self, names: Iterable[str], reason: str) -> None:
        self.unrefitted |= dict.fromkeys(names, reason)

    def _suffice(self, tokens: int, names: Iterable[str]) -> bool:
        return tokens >= _TOKENS_PER_FEATURE * max(self._layers[it].store.shape[1] for it in names)

    def _refit(self, mlp: Mlp, layers: Mapping[str, _Pruned]) -> None:
        ranks, pieces = self._ranks, self._samples.pop(mlp.first, [])
        if not ranks.first(self._suffice(sum(map(len, pieces)), layers)):
            self._explain(layers, _FEW_TOKENS)
            return
        self._explain(layers, _NO_GAIN)
        gathered = {name: self._layers[name].store.whole_bias() for name in layers}
        biases = {name: bias for name, bias in gathered.items() if bias is not None}
        better = self._solve(mlp, layers, biases, pieces) if ranks.index == 0 else None
        if ranks.first(better is not None):
            self.refitted += layers
            for name, it in layers.items():
                del self.unrefitted[name]
                own = torch.zeros_like(it.sparse) if better is None else better[name].contiguous()
                self._layers[name].adopt(ranks.sum_(own), it.input_norms)

    def _solve(
        self, mlp: Mlp, layers: Mapping[str, _Pruned], biases: Weights, pieces: list[Tensor]
    ) -> Weights | None:
        config, outputs = self._layers[mlp.last].config, layers[mlp.last].outputs

        def prune_last(weight: Tensor, inputs: Curvature) -> Tensor:
            return layer_solver.prune(weight, inputs, outputs, config.rule, config.backend)

        dense = {name: it.dense for name, it in layers.items()}
        sparse = {name: it.sparse for name, it in layers.items()}
        norms = {name: it.input_norms for name, it in layers.items()}
        try:
            metric = outputs.matrix(mlp.shapes[mlp.last][0])
            rows = torch.cat([it.to(self._device, self._dtype) for it in pieces])
            pieces.clear()
            problem = Problem(mlp, dense, biases, norms, metric, prune_last)
            best = refit(problem, sparse, rows, self._steps)
        except Exception as error:  # memory, or the model's own code: neither should end the run
            warnings.warn(
                f"Pruning could not refit the MLP of {mlp.last}, whose layers stay "
                f"pruned one by one. That loses more accuracy. The cause: {error!r}",
                Sparse24Warning,
                stacklevel=2,
            )
            self._explain(layers, _FAILED)
            return None
        return None if best is sparse else best

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Whichever modes the trainer calls its hooks in."""
        no_autocast = torch.autocast(self._device.type, enabled=False)
        # Compiling for the copy would use up the real module's recompilations.
        eager = torch.compiler.set_stance("force_eager")
        with torch.inference_mode(False), torch.no_grad(), no_autocast, eager:
            yield
