"""Recording what a block's layers compute, and the order in which they depend on each other."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.conversion import structure
from lightning_sp24.pruning import blocks
from lightning_sp24.pruning.batches import tensors_in
from lightning_sp24.pruning.blocks import Forward
from lightning_sp24.pruning.replay import SeenEnough
from lightning_sp24.pruning.runner import Runner

_MOST_STAGES = 16  # each takes two passes over the batches
_TOKENS_TO_COMPARE = 256


class LayerCall(NamedTuple):
    name: str
    input: Tensor
    output: Tensor
    real_tokens: Tensor | None


@dataclass
class Recording:
    """Copies, as the block may write to its tensors."""

    stream: Tensor | None = None
    """The block's first floating-point argument."""
    calls: list[LayerCall] = field(default_factory=list)
    output: Tensor | None = None

    def by_name(self) -> dict[str, LayerCall]:
        return {it.name: it for it in self.calls}


class Recorder:
    def __init__(self, runner: Runner, block: nn.Module, names: Mapping[nn.Module, str]) -> None:
        """Layers without a name get a number."""
        self._runner, self._block, self._recording = runner, block, Recording()
        layers = filter(structure.is_linear, block.modules())
        self._names = {it: names.get(it, f"#{index}") for index, it in enumerate(layers)}

    @contextlib.contextmanager
    def listening(self, wanted: Collection[str] | None = None, until: str = "") -> Iterator[None]:
        """To these layers, or to all. Each call of the block ends after the layer `until`."""

        def see(name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
            self._recording.calls.append(
                LayerCall(name, input.clone(), output.clone(), real_tokens)
            )
            if name == until:
                raise SeenEnough
            return output

        layers = {it: name for it, name in self._names.items() if wanted is None or name in wanted}
        with self._runner.watching(layers, see), blocks.intercepted([self._block], self._run):
            yield

    def record(self, visits: Iterator[None]) -> Recording:
        """The next batch's call of the block."""
        next(visits)
        recording, self._recording = self._recording, Recording()
        return recording

    def _run(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._recording.stream = _copy_of_first((args, kwargs))
        output = forward(*args, **kwargs)
        self._recording.output = _copy_of_first(output)
        return output


def _copy_of_first(nest: Any) -> Tensor | None:
    return next((it.clone() for it in tensors_in(nest) if it.is_floating_point()), None)


class Stages(NamedTuple):
    groups: list[list[str]]
    """Of the layers to prune, in the order of their calls. Those in one read the same input."""
    writers: list[str]
    """The layers whose outputs the block adds to the residual stream, pruned or not."""


def find_stages(recording: Recording, names: Collection[str]) -> Stages | None:
    """None unless the block calls each layer once, and just adds some outputs to its input.

    That leaves out blocks with a norm after the sum, and mixtures of experts.
    """
    called = recording.by_name()
    if len(called) < len(recording.calls) or not called.keys() >= set(names):
        return None
    groups: list[list[str]] = []
    for it in (it for it in recording.calls if it.name in names):
        if groups and called[groups[-1][0]].input.equal(it.input):
            groups[-1].append(it.name)
        else:
            groups.append([it.name])
    writers = _find_writers(recording)
    return Stages(groups, writers) if writers and len(groups) <= _MOST_STAGES else None


def _find_writers(recording: Recording) -> list[str]:
    stream, output = recording.stream, recording.output
    if stream is None or output is None or stream.shape != output.shape or not output.dim():
        return []
    width = output.shape[-1]
    alike = [
        it
        for it in recording.calls
        if (it.output.numel(), it.output.shape[-1]) == (output.numel(), width)
    ]
    rows = torch.stack(
        [
            it.reshape(-1, width)[:_TOKENS_TO_COMPARE].cpu().double()
            for it in (output, stream, *(call.output for call in alike))
        ]
    )
    # Token by token, as a few can be hundreds of times larger than the rest.
    rows = (rows / rows[0].norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0).flatten(1)
    added, parts = rows[0] - rows[1], rows[2:]
    is_writer = torch.linalg.pinv(parts.T) @ added > 0.5
    rounding = (2 * torch.finfo(output.dtype).eps + 1e-4) * rows[0].norm()
    if (added - parts[is_writer].sum(0)).norm() > min(rounding, added.norm() / 4):
        return []
    return [it.name for it, is_one in zip(alike, is_writer, strict=True) if is_one]
