"""Running a whole model with one block at a time on the working device."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from lightning_sp24.conversion.unstacking import Expert
from lightning_sp24.pruning import blocks
from lightning_sp24.pruning.batches import Batch, seeded
from lightning_sp24.pruning.blocks import Forward
from lightning_sp24.pruning.observer import Observer, real_among
from lightning_sp24.pruning.padding import Padding


class Runner:
    """What lies between the blocks, such as embeddings, runs where the model lives."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self.model, self.home = model, next(model.parameters()).device
        self.device = device or self.home
        self.blocks = blocks.find_blocks(model)
        self.staged: dict[nn.Module, Tensor] = {}
        """The pruned weights so far, in CPU memory. The model runs as if it had them."""
        self._padding: Padding | None = None

    def call(self, batch: Batch) -> Any:
        """Within `streaming`, or another interception. Every call draws the same noise."""
        if self._padding is not None:
            self._padding.forget()
        # Copies, as the model may write to them, and autograd refuses inference tensors.
        args, kwargs = tree_map_only(Tensor, lambda it: it.to(self.home, copy=True), tuple(batch))
        with seeded(0, self.home, self.device):
            return self.model(*args, **kwargs)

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
        kept = _copies(args, kwargs)
        return checkpoint(lambda: run(*_copies(*kept)), use_reentrant=False)

    @contextlib.contextmanager
    def watching(
        self, layers: Mapping[nn.Module, str], see: Callable[[str, Tensor, Tensor, Any], Tensor]
    ) -> Iterator[None]:
        """`see(name, input, output, real tokens)` gives each layer's output. Enter this first."""
        observers = {layer: Observer(_ignore, _ignore) for layer in layers}
        experts = (it for it in self.model.modules() if isinstance(it, Expert))
        expert_of = {layer: it for it in experts for layer in it.children()}

        def watch(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
            output, (input, *_) = forward(*args, **kwargs), (*args, *kwargs.values())
            real_tokens = observers[layer].real_tokens
            if layer in expert_of and (chosen := expert_of[layer].chosen):
                real_tokens = real_among(real_tokens, *chosen)
            return see(layers[layer], input, output, real_tokens)

        self._padding = padding = Padding(self.model, observers)
        try:
            with blocks.intercepted(layers, watch):
                yield
        finally:
            self._padding = None
            padding.remove()


@contextlib.contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """No dropout, gradients, autocast or compilation, whichever modes the caller is in."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        no_autocast = torch.autocast(device.type, enabled=False)
        eager = torch.compiler.set_stance("force_eager")
        with torch.inference_mode(False), torch.no_grad(), no_autocast, eager:
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def repeatable_blocks(model: nn.Module) -> Iterator[None]:
    """A block that runs twice may fill no cache, and torch's fused encoder skips its layers."""
    configs: list[Any] = [vars(it).get("config") for it in model.modules()]
    caching = [it for it in configs if getattr(it, "use_cache", False) is True]
    was_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for config in caching:
            config.use_cache = False
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        for config in caching:
            config.use_cache = True


def _copies(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Of the hidden states. Containers stay shared, as blocks may hand values on through them."""

    def copy(value: Any) -> Any:
        is_state = isinstance(value, Tensor) and value.is_floating_point()
        return value.clone() if is_state else value

    return [copy(it) for it in args], {name: copy(it) for name, it in kwargs.items()}


def _ignore(seen: Tensor, real_tokens: Tensor | None) -> None:
    """These observers only carry the padding."""
