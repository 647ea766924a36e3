"""Gram matrices and samples in, 2:4 weights out: what `prune` and the "prune" recipe share."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import layer_solver
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.mlp_samples import MlpSamples
from lightning_sp24.pruning.prunable import Prunable
from lightning_sp24.pruning.saved import OUTPUTS


class Pruner:
    """Is shown its layers' inputs and output gradients, then solves and refits them.

    Inputs go by a layer's name, and output gradients by that name with `OUTPUTS` added. Between
    steps, rank 0 holds the sums over all ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Prunable],
        ranks: Ranks,
        sampled_steps: int,
        refit_steps: int,
    ) -> None:
        """A collective. The MLPs' samples are spread over `sampled_steps` steps."""
        self._layers, self._ranks = layers, ranks
        self._device = next((it.store.device for it in layers.values()), torch.device("cpu"))
        self._features: dict[str, int] = {}
        for name, layer in layers.items():
            self._features[name + OUTPUTS], self._features[name] = layer.store.shape
        self._newest: tuple[str, Tensor] | None = None
        self.mlps = MlpSamples(model, layers, ranks, sampled_steps, refit_steps)
        self.widest: int | None = None
        """Of a Gram matrix's diagonal blocks. To be set before anything is seen."""
        self.sources: dict[str, str] = {}
        """For each name that has been seen, the one under which it is collected."""
        self.grams: dict[str, Tensor] = {}

    def begin_batch(self) -> None:
        self._newest = None

    def see(
        self,
        name: str,
        seen: Tensor,
        real_tokens: Tensor | None,
        limit: int,
        *,
        sample: bool = True,
    ) -> int:
        """Collects up to `limit` tokens, and says how many."""
        is_needed = self.sources.get(name, name) == name or (sample and self.mlps.wants(name))
        if limit <= 0 or not is_needed or seen.numel() == 0:
            return 0
        with torch.autocast(seen.device.type, enabled=False):
            rows = real_rows(seen, real_tokens, limit)
            if name not in self.sources:
                is_gradient = name.endswith(OUTPUTS)
                self.sources[name] = name if is_gradient else self._find_source(name, rows)
            if self.sources[name] == name:
                layer_solver.add_to_gram_(self._gram(name), rows)
            if sample:
                self.mlps.see(name, rows)
        return len(rows)

    def end_step(self) -> None:
        """A collective."""
        self.sum_on_first_rank()
        self.mlps.end_step()

    def prune(self, names: Iterable[str]) -> list[str]:
        """Prunes these layers, and gives back those that saw no usable input. A collective."""
        self.sum_on_first_rank()
        unseen = dict.fromkeys(names)
        for source in sorted(self.grams.keys() & self._layers.keys()):
            inputs = self._curvature(source, layer_solver.INPUT_DAMPING)
            if inputs is None:
                continue
            for name in [name for name in unseen if self.sources.get(name) == source]:
                del unseen[name]
                self._prune_layer(name, inputs)
        return list(unseen)

    def forget_inputs(self) -> None:
        """So that the next `prune` works only on the layers that are seen from now on."""
        self.grams = {name: it for name, it in self.grams.items() if name not in self._layers}
        self.sources = {}

    def stop(self) -> None:
        self.grams = {}
        self.mlps.stop()

    def sum_on_first_rank(self) -> None:
        """A collective."""
        if self._ranks.count == 1:
            return
        # With conditional layers, the ranks have seen different ones. The lowest rank decides.
        agreed: dict[str, str] = {}
        for sources in self._ranks.gather(self.sources):
            for name, source in sources.items():
                agreed.setdefault(name, agreed.get(source, source))
        self.sources = agreed
        self.grams = {name: self._gram(name) for name in sorted(set(agreed.values()))}
        for gram in self.grams.values():
            self._ranks.sum_(gram)
            if self._ranks.index > 0:
                gram.zero_()

    def gram_bytes(self, widest: int) -> int:
        return sum(4 * math.prod(self._shape(name, widest)) for name in self._features)

    def _find_source(self, name: str, rows: Tensor) -> str:
        """Layers with one input are called in a row. Under a compiler, only values can show it."""
        energies = rows.square().sum(0)
        if self._newest is not None and self._newest[1].equal(energies) and energies.any():
            return self._newest[0]
        self._newest = name, energies
        return name

    def _gram(self, name: str) -> Tensor:
        if name not in self.grams:
            assert self.widest is not None
            shape = self._shape(name, self.widest)
            with torch.inference_mode(False):
                self.grams[name] = torch.zeros(shape, dtype=torch.float32, device=self._device)
        return self.grams[name]

    def _curvature(self, name: str, damping: float) -> Curvature | None:
        """The Gram matrix stays, so that a run which is interrupted here can prune again."""
        if name not in self.grams:
            return None
        return Curvature.of(self._ranks.sum_(self.grams[name]), self._features[name], damping)

    def _prune_layer(self, name: str, inputs: Curvature) -> None:
        """Each rank solves its own rows, which divides the work and leaves nothing to differ on."""
        layer, ranks = self._layers[name], self._ranks
        weight, config = layer.store.read(), layer.config
        # No gradient reaches a frozen layer that comes before everything trained.
        outputs = self._curvature(name + OUTPUTS, layer_solver.OUTPUT_DAMPING)
        if outputs is None or outputs.vectors is None:
            outputs = Curvature.flat(len(weight), self._device)
        blocks, height = outputs.norms.shape
        first, end = (blocks * index // ranks.count for index in (ranks.index, ranks.index + 1))
        own = slice(first * height, end * height)
        pruned = torch.zeros(weight.shape, dtype=weight.dtype, device=self._device)
        if len(weight[own]):
            pruned[own] = layer_solver.prune(
                weight[own], inputs, outputs.blocks(slice(first, end)), config.rule, config.backend
            )
        dense, input_norms = weight.to(torch.float32, copy=True), inputs.norms.flatten()
        layer.adopt(ranks.sum_(pruned), input_norms[: weight.shape[1]])
        self.mlps.layer_pruned(name, dense, pruned, outputs)

    def _shape(self, name: str, widest: int) -> tuple[int, int, int]:
        return layer_solver.gram_shape(self._features[name], widest, name.endswith(OUTPUTS))


def real_rows(seen: Tensor, real_tokens: Tensor | None, limit: int) -> Tensor:
    """Up to `limit` tokens in fp32, with zeros for padding and for those that have overflowed."""
    rows = seen.reshape(-1, seen.shape[-1])[:limit].float()
    counts = torch.linalg.vector_norm(rows, dim=1).isfinite()
    # Some models flatten their tokens. An input of any other shape does not hold them in order.
    if real_tokens is not None and seen.shape[:-1] in (real_tokens.shape, (real_tokens.numel(),)):
        counts &= real_tokens.flatten()[:limit].to(rows.device)
    return rows.where(counts.unsqueeze(1), 0)
