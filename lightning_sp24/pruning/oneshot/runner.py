"""Running a whole model with one block at a time on the working device."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.pruning.isolation import seeded
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import Batch, Output, deep_map
from lightning_sp24.pruning.oneshot.blocks import Forward
from lightning_sp24.pruning.padding import Marks, Padding


class Runner:
    """Calls a model. What lies between its blocks, such as embeddings, runs where it lives."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self.model, self.home = model, next(model.parameters()).device
        self.device = device or self.home
        self.blocks = blocks.find_blocks(model)
        self.staged: dict[nn.Module, Tensor] = {}
        """The pruned weights so far, in CPU memory. The model runs as if it had them."""
        self._padding: Padding | None = None

    def call(self, batch: Batch) -> Output:
        """Calls the model, whose blocks must be intercepted. Every call draws the same noise."""
        if self._padding is not None:
            self._padding.forget()
        # A copy, as the model may write to it, and autograd refuses inference tensors.
        batch = deep_map(lambda tensor: tensor.to(self.home, copy=True), batch)
        with seeded(0, self.home, self.device):
            return Output.of(self.model(*batch.args, **batch.kwargs), batch)

    def streaming(self) -> contextlib.AbstractContextManager[None]:
        return blocks.intercepted(self.blocks, self.run_block)

    def run_block(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        def run(args: Any, kwargs: Any) -> Any:
            with blocks.placed(block, self.device, self.staged):
                return blocks.call_on(self.device, self.home, forward, args, kwargs)

        if not torch.is_grad_enabled():
            return run(args, kwargs)
        # Backward brings the block back, so the graph holds nothing of it in the meantime. It has
        # to find the inputs as they were, and the block or its caller may write to them.
        first, kept = [(args, kwargs)], _copies(args, kwargs)
        return checkpoint(
            lambda: run(*first.pop() if first else _copies(*kept)), use_reentrant=False
        )

    @contextlib.contextmanager
    def watching(
        self, layers: Mapping[str, nn.Module], see: Callable[[str, Tensor, Tensor, Any], Tensor]
    ) -> Iterator[None]:
        """Makes `see(name, input, output, real tokens)` give each layer's output."""
        names = {layer: name for name, layer in layers.items()}
        marks = {layer: Marks() for layer in names}
        experts = (module for module in self.model.modules() if isinstance(module, Expert))
        expert_of = {layer: expert for expert in experts for layer in expert.children()}

        def watch(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
            output, (input, *_) = forward(*args, **kwargs), (*args, *kwargs.values())
            own = marks[layer]
            real = (
                own.real_among(*expert_of[layer].chosen) if layer in expert_of else own.real_tokens
            )
            return see(names[layer], input, output, real)

        self._padding = Padding(self.model, marks)
        with blocks.intercepted(names, watch), contextlib.closing(self._padding):
            yield


def _copies(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Copies the hidden states among a block's arguments, and the containers that it may fill."""

    def own(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.is_floating_point() else value
        return copy.copy(value) if isinstance(value, MutableMapping | list) else value

    return [*map(own, args)], {name: own(value) for name, value in kwargs.items()}
