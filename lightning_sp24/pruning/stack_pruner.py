"""Calibrating stacked experts during a run, each on the tokens that are routed to it.

A stack has one Gram matrix, with each expert's inputs as diagonal blocks of their own. Damping
follows the whole stack, so the fewer tokens an expert saw, the nearer it is pruned by magnitude.
"""

import itertools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.pruning import layer_solver
from lightning_sp24.pruning.layer_solver import Curvature
from lightning_sp24.pruning.pruner import real_rows
from lightning_sp24.weights.stack import by_expert
from lightning_sp24.weights.state import WeightState


class StackPruner:
    """Between steps, rank 0 holds the sums over all ranks."""

    def __init__(self, stacks: Mapping[str, WeightState], ranks: Ranks) -> None:
        self._stacks, self._ranks = stacks, ranks
        self.grams: dict[str, Tensor] = {}
        """[experts, blocks, width, width], by the stack's name."""
        self.tokens: dict[str, Tensor] = {}
        """How many each expert has seen."""

    def gram_bytes(self, widest: int) -> int:
        return sum(4 * math.prod(self._shape(name, widest)) for name in self._stacks)

    def start(self, widest: int) -> None:
        """Makes the sums that no checkpoint has given."""
        with torch.inference_mode(False):
            for name in (it for it in self._stacks if it not in self.grams):
                shape, device = self._shape(name, widest), self._stacks[name].store.device
                self.grams[name] = torch.zeros(shape, dtype=torch.float32, device=device)
                self.tokens[name] = torch.zeros(shape[0], dtype=torch.int64, device=device)

    def see(self, name: str, rows: Tensor, experts: Tensor, limit: int) -> int:
        """Collects up to `limit` tokens for each expert, and says how many on average.

        `experts` has the expert of each row, in ascending order, but -1 for padding.
        """
        if limit <= 0:
            return 0
        gram, is_token = self.grams[name], (experts >= 0) & rows.any(1)
        counts = experts[is_token].bincount(minlength=len(gram))
        with torch.autocast(rows.device.type, enabled=False):
            for blocks, own in zip(gram, rows[is_token].split(counts.tolist()), strict=True):
                if len(own):
                    layer_solver.add_to_gram_(blocks, real_rows(own, None, limit))
        self.tokens[name] += counts.clamp_(max=limit)
        return int(counts.sum()) // len(gram)

    def sum_on_first_rank(self) -> None:
        """A collective."""
        for name in sorted(self.grams):
            for sums in (self.grams[name], self.tokens[name]):
                self._ranks.sum_(sums)
                if self._ranks.index > 0:
                    sums.zero_()

    def prune(self, names: Iterable[str]) -> tuple[list[str], dict[str, int]]:
        """The stacks that saw no usable input, and the experts that saw fewer tokens than they
        have inputs, with their numbers of tokens. A collective.
        """
        self.sum_on_first_rank()
        unseen, underfed = [], {}
        for name in names:
            if name not in self.grams or not self._prune_stack(name):
                unseen.append(name)
                continue
            inputs, parent = self._stacks[name].store.layer.in_features, name.rpartition(".")[0]
            for index, count in enumerate(self._ranks.first(self.tokens[name].tolist())):
                if count < inputs:
                    underfed[f"{parent}.{index}".lstrip(".")] = count
        return unseen, underfed

    def stop(self) -> None:
        self.grams, self.tokens = {}, {}

    def _prune_stack(self, name: str) -> bool:
        """Each rank solves some of the experts."""
        owner, ranks = self._stacks[name], self._ranks
        store, stack, config = owner.store, owner.store.layer, owner.config
        gram = ranks.sum_(self.grams[name].clone())
        features = stack.experts * stack.in_features
        inputs = Curvature.of(gram.flatten(0, 1), features, layer_solver.INPUT_DAMPING)
        if inputs is None:
            return False
        outputs, blocks = Curvature.flat(stack.out_features, store.device), gram.shape[1]
        weight = store.read().to(store.device)
        pruned = torch.zeros_like(weight, memory_format=torch.contiguous_format)
        dense, sparse = (
            by_expert(it, stack.experts, stack.is_transposed) for it in (weight, pruned)
        )
        for index in itertools.islice(range(stack.experts), ranks.index, None, ranks.count):
            own = inputs.blocks(slice(index * blocks, (index + 1) * blocks))
            solved = layer_solver.prune(dense[index], own, outputs, config.rule, config.backend)
            sparse[index].copy_(solved)
        norms = inputs.norms.view(stack.experts, -1)[:, : stack.in_features]
        owner.adopt(ranks.sum_(pruned), norms.flatten() if stack.is_transposed else norms)
        return True

    def _shape(self, name: str, widest: int) -> tuple[int, ...]:
        stack = self._stacks[name].store.layer
        return stack.experts, *layer_solver.gram_shape(stack.in_features, widest)
