"""Bringing every batch to a block, without running the blocks before it again.

The model's own `forward` is called each time, so masks, positions and whatever else lies between
its blocks are right for any architecture. The earlier blocks answer from memory.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.batches import Batch
from lightning_sp24.pruning.oneshot.blocks import Forward, map_tensors, tensors_in
from lightning_sp24.pruning.oneshot.runner import Runner

_TOLERANCE = 1e-3  # some GPU kernels sum in a different order each time


class SeenEnough(BaseException):
    """Ends the model's call for one batch. It is no `Exception`, which the model might catch."""


class _Reached(BaseException):
    """Ends the call with the visited block's output, or with None if it has strayed."""


class _Trace(TorchDispatchMode):
    """The order of the blocks in one call, and how long each one's output is needed."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        super().__init__()
        self.order: list[nn.Module] = []
        self.outputs: list[Any] = []
        self.last_readers: list[float] = []
        """For each output, the last block to read it, or infinity if code between blocks does."""
        self._runner, self._reader = runner, math.inf
        self._producers: dict[int, int] = {}
        self._held: list[Any] = []  # or their ids would be used again
        with self:
            runner.call(batch, self._run)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note_reads((args, kwargs))
        return func(*args, **kwargs or {})

    def _run(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._reader = len(self.order)
        self._note_reads((args, kwargs))
        output = self._runner.run_block(block, forward, *args, **kwargs)
        self._note_reads(output)
        self._producers |= dict.fromkeys(map(id, tensors_in(output)), len(self.order))
        self.last_readers.append(len(self.order))
        self.order.append(block)
        self._held.append(output)
        self.outputs.append(map_tensors(torch.clone, output))  # it may be written to
        self._reader = math.inf
        return output

    def _note_reads(self, nest: Any) -> None:
        for tensor in tensors_in(nest):
            if (producer := self._producers.get(id(tensor))) is not None:
                self.last_readers[producer] = max(self.last_readers[producer], self._reader)


class Replay:
    """Visit the blocks in `order`, and `advance` past each.

    A batch for which memory cannot answer runs through the whole model at each visit: one that
    takes its own way, and all of them if a block is called twice or has side effects.
    """

    def __init__(self, runner: Runner, batches: Sequence[Batch]) -> None:
        self.runner, self._batches = runner, batches
        trace = _Trace(runner, batches[0])
        self._traced, self._last_readers = trace.order, trace.last_readers
        self.order = list(dict.fromkeys((*trace.order, *runner.blocks)))
        self._reached: dict[int, set[nn.Module]] = {}
        """For each batch that has strayed from the traced way, the blocks that it reaches."""
        remembered = range(len(batches)) if self._can_replay(trace) else ()
        self._outputs: dict[int, list[Any]] = {index: [] for index in remembered}
        """For each of the other batches, what its blocks have returned so far."""

    def visit(self, block: nn.Module, index: int) -> None:
        """Calls the block, which is placed, with the batch of that index if that reaches it."""

        def run(called: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            reached.add(called)
            return self.runner.run_block(called, forward, *args, **kwargs)

        reached: set[nn.Module] = set()
        with contextlib.suppress(SeenEnough):
            if self._replay(block, index) is None and block in self._reached.get(index, [block]):
                self.runner.call(self._batches[index], run)
                self._reached[index] = reached

    def remembers(self, block: nn.Module) -> bool:
        """Whether memory has answered for every batch so far, so that a visit is cheap."""
        return block in self._traced and len(self._outputs) == len(self._batches)

    def advance(self, block: nn.Module) -> None:
        """Remembers what the block, which is placed, returns now, and forgets what it has used."""
        for index, outputs in list(self._outputs.items()):
            outputs.append(self._replay(block, index))
            for earlier, last_reader in enumerate(self._last_readers[: len(outputs)]):
                if last_reader == len(outputs) - 1:
                    outputs[earlier] = map_tensors(_placeholder, outputs[earlier])

    def _replay(self, target: nn.Module, index: int) -> Any:
        """What the target returns. If the batch strays on the way, None, and it is forgotten."""
        runner, positions = self.runner, itertools.count()

        def answer(block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if self._traced[position := next(positions)] is not block:
                raise _Reached(None)
            if block is target:
                raise _Reached(blocks.call_on(runner.device, runner.home, forward, args, kwargs))
            outputs, last_reader = self._outputs[index], self._last_readers[position]
            is_sent_away = runner.device != runner.home and last_reader < math.inf
            if is_sent_away or last_reader < len(outputs):
                return outputs[position]
            return map_tensors(torch.clone, outputs[position])  # it may be written to

        try:
            if index in self._outputs and target in self._traced:
                runner.call(self._batches[index], answer)
        except _Reached as reached:
            if reached.args[0] is not None:
                return reached.args[0]
        self._outputs.pop(index, None)
        return None

    def _can_replay(self, trace: _Trace) -> bool:
        """Whether each block returns what it did when those before it really ran."""
        if len(set(trace.order)) < len(trace.order):
            return False
        self.runner.call(self._batches[-1])  # so that what blocks leave behind is another batch's
        for position, block in reversed(list(enumerate(trace.order))):
            self._outputs = {0: trace.outputs[:position]}
            try:
                with blocks.placed(block, self.runner.device, {}):
                    found = tensors_in(self._replay(block, 0))
            except Exception:  # the model's own code, which misses a side effect
                return False
            wanted = tensors_in(trace.outputs[position])
            if not 0 < len(found) == len(wanted) or not all(map(_is_close, found, wanted)):
                return False
        return True


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    found, wanted = (tensor.float().nan_to_num(0, 0, 0) for tensor in (found, wanted))
    return found.shape == wanted.shape and bool(found.dist(wanted) <= _TOLERANCE * wanted.norm())


def _placeholder(tensor: Tensor) -> Tensor:
    """A tensor of the same shape that takes no memory. If it were read, its NaN would show."""
    is_float = tensor.is_floating_point()
    return tensor.new_full((), math.nan).expand(tensor.shape) if is_float else tensor
