"""Making a layer undo the error of all that was pruned before it.

The pruned model's activations drift from the dense model's. Before a layer is pruned, a regression
moves its weight so that from the drifted inputs it gives the dense outputs. One that writes to the
residual stream also takes on the error that the stream carries.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_sp24.pruning import budget
from lightning_sp24.pruning.oneshot import blocks
from lightning_sp24.pruning.oneshot.replay import Replay, SeenEnough
from lightning_sp24.pruning.solve import layer_solver
from lightning_sp24.pruning.solve.mlp_samples import MlpSamples
from lightning_sp24.pruning.solve.statistics import Statistics, real_rows
from lightning_sp24.weights.store import features

Layers = Mapping[str, Any]
_MOST_STAGES = 16  # each takes two passes over the batches
_TOKENS_TO_COMPARE = 256


class LayerCall(NamedTuple):
    input: Tensor
    output: Tensor
    real_tokens: Tensor | None


class Recording:
    """Copies of what a block computes for one batch, as it may write to its tensors."""

    def __init__(
        self, replay: Replay, block: nn.Module, batch: int, layers: Layers, until: str = ""
    ) -> None:
        """Records these layers, and ends the block's call after the one named `until`."""
        self.stream: Tensor | None = None
        """The block's first floating-point argument."""
        self.output: Tensor | None = None
        self.calls: dict[str, LayerCall] = {}
        self.has_repeats, self._until = False, until
        with replay.runner.watching(layers, self._see), blocks.intercepted([block], self._run):
            replay.visit(block, batch)

    def _see(self, name: str, input: Tensor, output: Tensor, real_tokens: Tensor | None) -> Tensor:
        self.has_repeats |= name in self.calls
        self.calls[name] = LayerCall(input.clone(), output.clone(), real_tokens)
        if name == self._until:
            raise SeenEnough
        return output

    def _run(self, block: nn.Module, forward: blocks.Forward, /, *args: Any, **kwargs: Any) -> Any:
        self.stream = _copy_of_first((args, kwargs))
        self.output = _copy_of_first(output := forward(*args, **kwargs))
        return output


def _copy_of_first(nest: Any) -> Tensor | None:
    return next(map(torch.clone, filter(Tensor.is_floating_point, blocks.tensors_in(nest))), None)


class Stages(NamedTuple):
    groups: list[list[str]]
    """The layers to prune, in the order of their calls. Those in one group read the same input."""
    writers: list[str]
    """The layers whose outputs the block adds to the residual stream, pruned or not."""


def find_stages(recording: Recording, names: Collection[str]) -> Stages | None:
    """A block has stages if it calls each layer once, and just adds some outputs to its input.

    That leaves out blocks with a norm after the sum, and mixtures of experts.
    """
    calls = recording.calls
    if recording.has_repeats or not calls.keys() >= set(names):
        return None
    groups: list[list[str]] = []
    for name in (name for name in calls if name in names):
        if groups and calls[groups[-1][0]].input.equal(calls[name].input):
            groups[-1].append(name)
        else:
            groups.append([name])
    writers = _find_writers(recording)
    return Stages(groups, writers) if writers and len(groups) <= _MOST_STAGES else None


def _find_writers(recording: Recording) -> list[str]:
    stream, output = recording.stream, recording.output
    if stream is None or output is None or stream.shape != output.shape or not output.dim():
        return []
    width, written = output.shape[-1], {name: call.output for name, call in recording.calls.items()}
    alike = [name for name, part in written.items() if part.numel() == output.numel()]
    alike = [name for name in alike if written[name].shape[-1] == width]
    terms = output, stream, *(written[name] for name in alike)
    heads = [term.reshape(-1, width)[:_TOKENS_TO_COMPARE].cpu().double() for term in terms]
    # Token by token, as a few can be hundreds of times larger than the rest.
    rows = (torch.stack(heads) / heads[0].norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0).flatten(1)
    added, parts = rows[0] - rows[1], rows[2:]
    is_writer = torch.linalg.pinv(parts.T) @ added > 0.5
    rounding = (2 * torch.finfo(output.dtype).eps + 1e-4) * rows[0].norm()
    if (added - parts[is_writer].sum(0)).norm() > min(rounding, added.norm() / 4):
        return []
    return [name for name, writes in zip(alike, is_writer, strict=True) if writes]


class Drift:
    """Calibrates layers that read one input, once all before them in the model are pruned."""

    def __init__(
        self, names: list[str], writers: Sequence[str], statistics: Statistics, samples: MlpSamples
    ) -> None:
        self._statistics, self._samples, self.last = statistics, samples, names[-1]
        # Two that were solved side by side would both make up for the stream's error.
        self._writers = writers if len(names) == 1 else ()
        zeros = torch.zeros((), dtype=torch.float32, device=statistics.device).new_zeros
        self._cross = {name: zeros(features(statistics.layers[name])) for name in names}
        """For each layer, the product of its inputs and of what its outputs lack."""
        self._tokens = {name: zeros(()) for name in names}
        mlp = samples.mlps.get(self.last)
        self._sampled = mlp.first if mlp and mlp.last == self.last else None
        self.needs = {*names, *self._writers, self._sampled or self.last}
        """The layers whose calls `see` reads."""

    def see(self, batch: int, dense: Recording, pruned: Recording) -> None:
        self._statistics.begin_batch()
        for name in (name for name in self._cross if name in pruned.calls):
            input, output, real_tokens = pruned.calls[name]
            fitted = min(input.shape[:-1].numel(), budget.MOST_TOKENS)
            if name == self.last and self._sampled:  # or no refit could beat it on those tokens
                fitted = self._samples.tokens_before_held_out(batch, fitted)
            self._statistics.add(name, rows := real_rows(input, real_tokens, fitted))
            if (missing := self._missing_output(name, dense, pruned)) is None:
                continue
            lacking = real_rows(missing, real_tokens, fitted)
            layer_solver.add_product_(self._cross[name], rows, lacking)
            self._tokens[name] += rows.any(1).sum()
            if name == self.last and self._sampled in pruned.calls:
                input, _, real_tokens = pruned.calls[self._sampled]
                target = (output + missing).reshape(*input.shape[:-1], -1)
                pairs = real_rows(torch.cat((input.float(), target), -1), real_tokens)
                self._samples.add(self._sampled, pairs, pairs.device)
        self._samples.end_step()

    def errors(self, dense: Recording, pruned: Recording) -> Tensor:
        """What the last layer's output has too much of, [tokens, width], and zero for padding."""
        missing = self._missing_output(self.last, dense, pruned)
        if missing is None:
            raise ValueError("The dense and the pruned block have taken different ways.")
        _, output, real_tokens = dense.calls[self.last]
        counts = real_rows(output, real_tokens).any(1, keepdim=True)  # so that our own NaN shows
        return -missing.reshape(len(counts), -1).where(counts, 0)

    def changes(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the [out, in] change of each weight that best adds what its outputs lack."""
        statistics = self._statistics
        for name in [name for name in self._cross if name in statistics.sources]:
            cross, (gram,) = self._cross.pop(name), statistics.grams[statistics.sources[name]]
            # Most of the drift is noise, which few tokens would fit if it were less damped.
            damping = layer_solver.INPUT_DAMPING + len(cross) / max(float(self._tokens[name]), 1)
            change = layer_solver.regress(gram[: len(cross), : len(cross)].clone(), cross, damping)
            if change is not None:
                yield name, change

    def _missing_output(self, name: str, dense: Recording, pruned: Recording) -> Tensor | None:
        """What the layer's output lacks, in fp32. None if the two calls cannot be compared."""
        wanted, found, writers = dense.calls, pruned.calls, self._writers
        terms = writers[: writers.index(name) + 1] if name in writers else [name]
        if not wanted.keys() & found.keys() >= {*terms}:
            return None
        pairs = [(wanted[term].output, found[term].output) for term in terms]
        if name in writers and dense.stream is not None and pruned.stream is not None:
            pairs.append((dense.stream, pruned.stream))
        shape = found[name].output.shape
        if any(tensor.numel() != shape.numel() for pair in pairs for tensor in pair):
            return None
        return torch.stack([(goal.float() - got).reshape(shape) for goal, got in pairs]).sum(0)
