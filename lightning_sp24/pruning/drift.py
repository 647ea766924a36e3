"""Making a layer undo the error of all that was pruned before it.

The pruned model's activations drift from the dense model's. Before a layer is pruned, a regression
moves its weight so that from the drifted inputs it gives the dense outputs. One that writes to the
residual stream also takes on the error that the stream carries.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_sp24.pruning import budget, layer_solver
from lightning_sp24.pruning.prunable import LentWeight
from lightning_sp24.pruning.pruner import Pruner, real_rows
from lightning_sp24.pruning.stages import Recording


class Stage:
    """Layers that read one input. All before them in the model are pruned already."""

    def __init__(
        self, pruner: Pruner, weights: Mapping[str, LentWeight], writers: Sequence[str]
    ) -> None:
        self._pruner, self._weights = pruner, weights
        # Two that were solved side by side would both make up for the stream's error.
        self._writers = writers if len(weights) == 1 else ()
        self._corrections = {
            name: _Correction(*it.store.shape[::-1], it.store.device)
            for name, it in weights.items()
        }
        *_, self.last = weights
        self._batches = 0
        self._sampled = pruner.mlps.first_before(self.last)
        self.needs = {*weights, *self._writers, self._sampled or self.last}
        """The layers whose calls `see` reads."""

    def see(self, dense: Recording, pruned: Recording) -> None:
        pruner, calls, most = self._pruner, pruned.by_name(), budget.MOST_TOKENS
        pruner.begin_batch()
        for name, input, output, real_tokens in (calls[it] for it in self._weights if it in calls):
            fitted = min(input.shape[:-1].numel(), most)
            if name == self.last and self._sampled:  # or no refit could beat it on those tokens
                fitted = pruner.mlps.tokens_before_held_out(self._batches, fitted)
            pruner.see(name, input, real_tokens, fitted, sample=False)
            if (missing := _missing_output(name, dense, pruned, self._writers)) is None:
                continue
            self._corrections[name].see(
                *(real_rows(it, real_tokens, fitted) for it in (input, missing))
            )
            if name == self.last and (first := calls.get(self._sampled or "")):
                target = (output + missing).reshape(*first.input.shape[:-1], -1)
                pairs = torch.cat((first.input.float(), target), -1)
                pruner.mlps.see(first.name, real_rows(pairs, first.real_tokens, most))
        pruner.end_step()
        self._batches += 1

    def prune(self) -> list[str]:
        """Gives back the layers that saw no usable input."""
        pruner = self._pruner
        for name in self._weights.keys() & pruner.sources.keys():
            weight, (gram,) = self._weights[name], pruner.grams[pruner.sources[name]]
            weight.replace(weight.store.read() + self._corrections.pop(name).solve(gram))
        unseen = pruner.prune(self._weights)
        pruner.forget_inputs()
        return unseen


def _missing_output(
    name: str, dense: Recording, pruned: Recording, writers: Sequence[str]
) -> Tensor | None:
    """What the layer's output lacks, in fp32. None if the two calls cannot be compared."""
    wanted, found = dense.by_name(), pruned.by_name()
    terms = writers[: writers.index(name) + 1] if name in writers else [name]
    if not wanted.keys() & found.keys() >= {*terms}:
        return None
    pairs = [(wanted[it].output, found[it].output) for it in terms]
    if name in writers and dense.stream is not None and pruned.stream is not None:
        pairs.append((dense.stream, pruned.stream))
    shape = found[name].output.shape
    if any(it.numel() != shape.numel() for pair in pairs for it in pair):
        return None
    return torch.stack([(goal.float() - own).reshape(shape) for goal, own in pairs]).sum(0)


class _Correction:
    """The change of a weight that best adds what its outputs lack."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._cross = torch.zeros(inputs, outputs, dtype=torch.float32, device=device)
        self._tokens = self._cross.new_zeros(())

    def see(self, rows: Tensor, missing: Tensor) -> None:
        """Rows of zeros are padding."""
        layer_solver.add_product_(self._cross, rows, missing)
        self._tokens += rows.any(1).sum()

    def solve(self, gram: Tensor) -> Tensor:
        """[out, in]. Most of the drift is noise, which few tokens would fit if less damped."""
        inputs = len(self._cross)
        damping = layer_solver.INPUT_DAMPING + inputs / max(float(self._tokens), 1)
        change = layer_solver.regress(gram[:inputs, :inputs].clone(), self._cross, damping)
        return torch.zeros_like(self._cross.T) if change is None else change
