"""Halving what DDP all-reduces for weights whose gradient is masked."""

import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_sp24 import masks
from lightning_sp24.errors import warn
from lightning_sp24.gradient_mode import GradientMode
from lightning_sp24.weights.state import WeightState
from lightning_sp24.weights.store import oriented


class _Reducer:
    """DDP's hook cannot be removed, so it outlives a run and then averages whole buckets."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.layers: weakref.WeakValueDictionary[int, WeightState] = weakref.WeakValueDictionary()
        self._group = group

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        whole, gradients = bucket.buffer(), bucket.gradients()
        layers = [self._halved(parameter) for parameter in bucket.parameters()]
        if not any(layers):
            return self._average(whole).then(lambda done: done.value()[0])

        parts = [
            gradient if layer is None else _groups(layer, gradient).gather(2, self._index(layer))
            for layer, gradient in zip(layers, gradients, strict=True)
        ]
        sizes = [part.numel() for part in parts]

        def spread(done: torch.futures.Future[list[Tensor]]) -> Tensor:
            averages = done.value()[0].split(sizes)
            for layer, gradient, average in zip(layers, gradients, averages, strict=True):
                if layer is None:
                    gradient.copy_(average.view_as(gradient))
                else:
                    # Made again, because it is larger than the gradient that is in flight.
                    index = self._index(layer)
                    _groups(layer, gradient.zero_()).scatter_(2, index, average.view_as(index))
            return whole

        return self._average(torch.cat([part.flatten() for part in parts])).then(spread)

    def _halved(self, parameter: Tensor) -> WeightState | None:
        """Every rank has to give the same answer, so only what they have agreed on counts."""
        layer = self.layers.get(id(parameter))
        if layer is None or layer.gemms.gradient is not GradientMode.SPARSE:
            return None
        fits = parameter.is_contiguous() and layer.store.shape[1] % 4 == 0
        return layer if fits and layer.known_used and layer.mask is not None else None

    def _index(self, layer: WeightState) -> Tensor:
        assert layer.mask is not None
        return masks.places(layer.mask)[: layer.store.shape[0]]

    def _average(self, values: Tensor) -> torch.futures.Future[list[Tensor]]:
        values.div_(self._group.size())  # before the sum, which could overflow in fp16
        work = dist.all_reduce(values, group=self._group, async_op=True)
        assert work is not None
        return work.get_future()


def _groups(layer: WeightState, gradient: Tensor) -> Tensor:
    return oriented(layer.store.layer, gradient).unflatten(1, (-1, 4))


_REDUCERS = weakref.WeakKeyDictionary[DistributedDataParallel, _Reducer]()


def reduce_kept_halves(wrapper: nn.Module, layers: Iterable[WeightState]) -> None:
    models = (module for module in wrapper.modules() if isinstance(module, DistributedDataParallel))
    if (model := next(models, None)) is None:
        return
    if model not in _REDUCERS:
        reducer = _Reducer(model.process_group)
        try:
            model.register_comm_hook(reducer, _Reducer.reduce)
        except RuntimeError as error:
            warn(
                "DDP will all-reduce whole gradients, not their kept halves, because it accepts "
                f"one communication hook only: {error}"
            )
            return
        _REDUCERS[model] = reducer
    _REDUCERS[model].layers.update({id(layer.store.parameter): layer for layer in layers})
