"""Running a whole model with one block at a time on the working device."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_sp24.conversion.structure import is_linear
from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.pruning.isolation import deep_map, seeded
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import Batch, Output
from lightning_sp24.pruning.oneshot.blocks import Forward
from lightning_sp24.pruning.padding import Marks, Padding

See = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]
"""Takes a layer's name, input and output, and which tokens are real. It gives the output to use."""


class Runner:
    """Calls a model inside a `Scratch`. What lies between the blocks runs where the model lives."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self.model, self.home = model, next(model.parameters()).device
        self.device = device or self.home
        self.blocks = blocks.find_blocks(model)
        self.staged: dict[nn.Module | Tensor, Tensor] = {}
        """The new weights and biases so far, in CPU memory. The model runs as if it had them."""
        self._marks = {layer: Marks() for layer in filter(is_linear, model.modules())}
        self._padding = Padding(model, self._marks)
        experts = (module for module in model.modules() if isinstance(module, Expert))
        self._expert_of = {layer: expert for expert in experts for layer in expert.children()}

    def call(self, batch: Batch, run_block: Forward | None = None) -> Output:
        """Calls the model, with `run_block` in place of each block, and always the same noise."""
        self._padding.forget()
        # A copy, as the model may write to it, and autograd refuses inference tensors.
        batch = deep_map(lambda tensor: tensor.to(self.home, copy=True), batch)
        intercepted = blocks.intercepted(self.blocks, run_block or self.run_block)
        with intercepted, seeded(0, self.home, self.device):
            return Output.of(self.model(*batch.args, **batch.kwargs), batch)

    def run_block(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            inputs = first.pop() if first else blocks.map_tensors(torch.clone, kept)
            with blocks.placed(block, self.device, self.staged):
                return blocks.call_on(self.device, self.home, forward, *inputs)

        first = [(args, kwargs)]
        if not torch.is_grad_enabled():
            return run()
        # Backward brings the block back, so the graph holds nothing of it in the meantime. It has
        # to find the inputs as they were, and the block or its caller may write to them.
        kept = blocks.map_tensors(torch.clone, (args, kwargs))
        return checkpoint(run, use_reentrant=False)

    def watching(self, layers: Mapping[str, nn.Module], see: See) -> AbstractContextManager[None]:
        names = {layer: name for name, layer in layers.items()}

        def watch(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
            output, (input, *_) = forward(*args, **kwargs), (*args, *kwargs.values())
            marks, expert = self._marks[layer], self._expert_of.get(layer)
            real_tokens = marks.real_among(*expert.chosen) if expert else marks.real_tokens
            return see(names[layer], input, output, real_tokens)

        return blocks.intercepted(names, watch)
