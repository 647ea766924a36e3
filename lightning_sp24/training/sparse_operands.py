"""The feature that prunes an MLP's operands in training only while they are nearly 2:4 already.

Keeping the two largest of each four is biased, so it needs evidence. Every few steps, the layers
measure the fraction of the squared norm that it drops. The rule depends on nothing but those
values, summed over the ranks, and its verdicts are saved, so a resumed run decides alike.

MLPs of one shape share their verdicts. Each combination is a graph to a compiler, and a verdict for
each MLP would give a model more of them than it keeps.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_sp24.core.gemms import Gemm, Gemms
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.training.checkpoint.format import SavedRun
from lightning_sp24.training.feature import Batch, Feature
from lightning_sp24.training.phase_gemms import Mlp
from lightning_sp24.training.schedule import Timeline
from lightning_sp24.weights.state import WeightState

_CHECK_INTERVAL = 32
_MOST_DROPPED_GRADIENT = 0.06
"""Gaussian values lose 0.13. The gradients inside a gated MLP lose 0.05 or less."""
_MOST_DROPPED_HIDDEN = 0.015
"""Of Gaussian values, squared ReLU leaves what loses 0.01, and ReLU what loses 0.04."""
_TOLERANCE = 1.4
"""Pruning stops only this far above its limit, as each change may make a compiler start again."""


class SparseOperands(Feature):
    def __init__(
        self,
        weights: Mapping[str, WeightState],
        mlps: Iterable[Mlp],
        timeline: Timeline,
        ranks: Ranks,
    ) -> None:
        self._weights, self._timeline, self._ranks = weights, timeline, ranks
        self._by_shape: dict[str, list[Mlp]] = defaultdict(list)
        for mlp in mlps:
            outputs, inputs = weights[mlp.first_layers[0]].store.shape
            self._by_shape[f"{inputs} -> {outputs}"].append(mlp)
        self._prunes: dict[str, bool] = {}
        """The verdicts. Until there is one, gradients are pruned, and the forward pass is exact."""
        self._is_due = False

    def begin_batch(self, batch: Batch) -> None:
        start = self._timeline.starts[batch.position.index]
        self._is_due = (batch.step - start) % _CHECK_INTERVAL == 0
        watches = self._is_due or (batch.is_measured and batch.ends_step)
        for weight in self._weights.values():  # sparse activations have a statistic too
            weight.usage.watched = "input" if watches and not weight.prunes_weight else None
        for shape, mlps in self._taking_part().items():
            prunes_gradients = self._prunes.get(f"gradients of {shape}", True)
            prunes_hidden = self._prunes.get(f"hidden values of {shape}", False)
            for firsts, last in mlps:
                for name in filter(None, (*firsts, last)):
                    weight, is_last = self._weights[name], name == last
                    if self._is_due and batch.begins_step:
                        weight.usage.energy = None
                    if watches:
                        weight.usage.watched = "input" if is_last else "gradient"
                    prunes = prunes_hidden if is_last else prunes_gradients
                    weight.gemms = _under_verdict(weight.gemms, is_last, prunes)

    def end_batch(self, ends_step: bool) -> None:
        for weight in self._weights.values():
            weight.usage.watched = None
        for shape, mlps in self._taking_part().items() if ends_step and self._is_due else ():
            self._judge(shape, mlps)
        self._is_due &= not ends_step

    def save(self) -> dict[str, Any]:
        return {"sparse_operands": dict(self._prunes)}

    def load(self, saved: SavedRun) -> None:
        self._prunes = dict(saved.sparse_operands)

    def _taking_part(self) -> dict[str, list[Mlp]]:
        def takes_part(mlp: Mlp) -> bool:
            return self._weights[mlp.first_layers[0]].phase_gemms.dgrad.sparse == "gradient"

        alike = {shape: list(filter(takes_part, mlps)) for shape, mlps in self._by_shape.items()}
        return {shape: mlps for shape, mlps in alike.items() if mlps}

    def _judge(self, shape: str, mlps: list[Mlp]) -> None:
        """The gradients' errors add up over the blocks, but forward has to be right in each."""
        rows = []
        for firsts, last in mlps:
            by_token = self._energy(last)  # of which the largest must not hide the others
            gradients = torch.cat(list(map(self._energy, firsts))).sum(0)
            rows.append(torch.cat((gradients, (by_token / by_token[:, 1:]).nansum(0))).tolist())
        sums = torch.tensor(self._ranks.sum(rows), dtype=torch.float64, device="cpu")
        if not sums.isfinite().all():  # fp16's loss scale overflows on purpose
            return
        # NaN where nothing was measured: a layer without a call, or an MLP without a ReLU.
        gradients, hidden = (1 - sums[:, ::2] / sums[:, 1::2]).unbind(1)
        self._decide(f"gradients of {shape}", gradients.nanmean(), _MOST_DROPPED_GRADIENT)
        if self._prunes.get(name := f"hidden values of {shape}"):
            hidden = hidden.nan_to_num(0)
        self._decide(name, hidden.max(), _MOST_DROPPED_HIDDEN)

    def _decide(self, name: str, dropped: Tensor, limit: float) -> None:
        prunes = self._prunes.get(name, False)
        limit *= _TOLERANCE if prunes else 1
        self._prunes[name] = prunes if dropped.isnan() else bool(dropped < limit)

    def _energy(self, name: str | None) -> Tensor:
        energy = None if name is None else self._weights[name].usage.energy
        return torch.zeros(1, 2, device="cpu") if energy is None else energy.cpu()


def _under_verdict(gemms: Gemms, is_last: bool, prunes: bool) -> Gemms:
    """A phase's GEMMs, which prune the first layers' gradients and not the last layer's input."""
    if is_last and prunes and gemms.training_only:
        return gemms._replace(forward=gemms.forward.top_of("input"), gradient=GradientMode.DENSE)
    stays = is_last or prunes or gemms.dgrad.sparse != "gradient"
    return gemms if stays else gemms._replace(dgrad=Gemm(fp8=gemms.dgrad.fp8))
