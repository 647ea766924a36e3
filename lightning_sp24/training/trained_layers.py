"""Which converted layers a run prunes: those that it trains, and calls in doing so.

Any other runs dense and keeps its weight, as a teacher, an averaged copy, a scorer used
in validation and a layer whose weight a fused kernel reads all have to. An expert counts as trained
and called once another of its mixture is.
"""

from collections.abc import Collection, Iterable, Mapping, Set

from torch import nn

from lightning_sp24.conversion.structure import find_expert_roles
from lightning_sp24.core.gemms import DENSE
from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.errors import listing, warn
from lightning_sp24.weights.state import WeightState

_DIRECT_READS = "The model may read their weights directly, as fused kernels do"


class TrainedLayers:
    """A layer costs it work at each step only until it has had a gradient and a call."""

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, WeightState],
        ranks: Ranks,
        untrained: Collection[str],
        exempt: Collection[str],
    ) -> None:
        """The `exempt` are pruned without a gradient. The others are presumed to get one, unless
        they are known to be `untrained`.
        """
        self._model, self._weights, self._ranks = model, weights, ranks
        self._awaiting = [it for name, it in weights.items() if name not in exempt]
        self._unproven = list(weights.values())
        self._checked = 0
        self._held = dict(weights)
        roles = find_expert_roles(model)
        self._roles = {it: roles.get(it.store.layer, it) for it in weights.values()}
        for name in untrained:
            weights[name].is_trained = False

    def loaded(self) -> None:
        self._awaiting = [weight for weight in self._awaiting if not weight.known_used]
        self._unproven = list(self._weights.values())

    def run_others_dense(self, in_batch: bool) -> None:
        """In a batch a trained layer runs sparse, so that its first call can be counted."""
        for weight in self._unproven:
            is_ours = weight.is_trained if in_batch else weight.is_used
            weight.gemms = weight.phase_gemms if is_ours else DENSE

    def see_update(self, owned: Set[int]) -> None:
        """An optimizer that holds the `owned` parameters is about to step. A collective."""
        if due := [weight for weight in self._awaiting if id(weight.store.parameter) in owned]:
            learning = {self._roles[weight] for weight in due if weight.store.has_gradient}
            for weight in due:
                is_waiting = (
                    self._roles[weight] in learning and weight.store.parameter.requires_grad
                )
                if weight.is_trained != (weight.store.has_gradient or is_waiting):
                    weight.is_trained, weight.known_used = not weight.is_trained, False
            proven = {weight for weight in due if weight.is_trained}
            self._awaiting = [weight for weight in self._awaiting if weight not in proven]
        running = sum([weight.phase_gemms.is_sparse for weight in self._weights.values()])
        if running > self._checked:  # layers that were 2:4 already run before the others do
            self._check_first_step(owned)
        elif running and any(map(_may_have_run, self._unproven)):
            self.agree()
        for weight in self._unproven:  # the network of an optimizer that steps later
            if (
                weight.phase_gemms.is_sparse
                and self._checked
                and id(weight.store.parameter) in owned
            ):
                weight.is_presumed_used = False

    def agree(self) -> None:
        """With conditional layers, another rank may have made calls that this one has not."""
        if unknown := [it for it in self._unproven if not it.known_used]:
            counts = self._ranks.sum([it.is_used for it in unknown])
            for weight, count in zip(unknown, counts, strict=True):
                weight.known_used = bool(count)
            used = {role for it, role in self._roles.items() if it.known_used}
            for it in unknown:
                if self._roles[it] in used and it.is_trained and it.phase_gemms.is_sparse:
                    it.known_used = True
        awaiting = set(self._awaiting)
        for it in self._unproven:
            it.gemms = it.phase_gemms if it.known_used else it.gemms
        self._unproven = [it for it in self._unproven if not it.known_used or it in awaiting]

    def check_in_place(self) -> list[WeightState]:
        """Warns of the layers that other code has taken out of the run, and gives them."""
        modules = set(self._model.modules())
        gone = {name: it for name, it in self._held.items() if not it.is_in_charge(modules)}
        if gone:
            self._held = {name: it for name, it in self._held.items() if name not in gone}
            warn(
                f"These layers were replaced, restored or converted again during the run, which no "
                f"longer keeps them 2:4: {listing(gone)}. Do that before training, or to a copy."
            )
        return list(gone.values())

    def _check_first_step(self, owned: Set[int]) -> None:
        running = {name: it for name, it in self._held.items() if it.phase_gemms.is_sparse}
        if not self._has_had_its_turn(running.values(), owned):
            return
        # One that has just had its first gradient ran dense, and is judged at the next step.
        if any(it.gemms == DENSE and it.is_trained for it in running.values()):
            return
        self._checked = sum(it.phase_gemms.is_sparse for it in self._weights.values())
        is_any_awake = any(it.gemms != DENSE for it in running.values())
        self.agree()
        for weight in running.values():
            weight.is_presumed_used &= _is_due_later(weight, owned)
        (calls,) = self._ranks.sum([sum(it.usage.calls + it.known_used for it in running.values())])
        if is_any_awake and not calls:
            raise RuntimeError(
                f"No converted layer was called in the first sparse step, so training would stay "
                f"dense: {listing(running)}. {_DIRECT_READS}. Turn that off, or select other "
                "layers."
            )
        unused = [
            name for name, it in running.items() if not (it.is_used or _is_due_later(it, owned))
        ]
        frozen = {name for name in unused if not running[name].store.parameter.requires_grad}
        if teachers := [name for name in unused if name in frozen and not running[name].is_trained]:
            warn(
                f"These converted layers are frozen, as a teacher's are, so they stay dense until "
                f"they are trained: {listing(teachers)}. To prune one anyway, name it in `layers`."
            )
        if others := [name for name in unused if name not in frozen or running[name].is_trained]:
            warn(
                f"These converted layers are not trained, or were not called in the first sparse "
                f"step: {listing(others)}. They may serve as a reference, or in validation only. "
                f"{_DIRECT_READS}. They run dense, in evaluation too, until training calls them."
            )

    def _has_had_its_turn(self, running: Iterable[WeightState], owned: Set[int]) -> bool:
        """Another optimizer can step before the converted layers have been called."""
        stores = [it.store for it in running if it.is_trained and it.store.parameter.requires_grad]
        if stores:
            return any(id(it.parameter) in owned and it.has_gradient for it in stores)
        is_sharded = any(it.store.is_sharded for it in running)
        return any(
            id(parameter) in owned and (is_sharded or parameter.grad is not None)
            for parameter in self._model.parameters()
        )


def _is_due_later(weight: WeightState, owned: Set[int]) -> bool:
    """Another optimizer's network may not have had its turn yet."""
    parameter = weight.store.parameter
    return weight.is_trained and parameter.requires_grad and id(parameter) not in owned


def _may_have_run(weight: WeightState) -> bool:
    """The same on every rank, which a count of calls is not."""
    is_open = weight.phase_gemms.is_sparse and weight.is_trained and not weight.known_used
    return is_open and (weight.store.has_gradient or not weight.store.parameter.requires_grad)
