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
    """Finds the layers that a run trains. Each costs time until it has a gradient and a call."""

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
        self._awaiting = [weight for name, weight in weights.items() if name not in exempt]
        self._unproven = list(weights.values())
        self._checked = 0
        self._held = dict(weights)
        roles = find_expert_roles(model)
        self._roles = {weight: roles.get(weight.store.layer, weight) for weight in weights.values()}
        for name in untrained:
            weights[name].is_trained = False

    def loaded(self) -> None:
        self._awaiting = [weight for weight in self._awaiting if not weight.known_used]
        self._unproven = list(self._weights.values())

    def run_others_dense(self, in_batch: bool) -> None:
        """In a batch a trained layer runs sparse, so that its first call can be counted."""
        for weight in self._unproven:
            weight.follow_phase(weight.is_trained if in_batch else weight.is_used)

    def see_update(self, stepped: Set[int]) -> None:
        """An optimizer that holds the `stepped` parameters is about to step. A collective."""
        if due := [weight for weight in self._awaiting if id(weight.store.parameter) in stepped]:
            learning = {self._roles[weight] for weight in due if weight.store.has_gradient}
            for weight in due:
                store = weight.store
                is_waiting = self._roles[weight] in learning and store.parameter.requires_grad
                if weight.is_trained != (store.has_gradient or is_waiting):
                    weight.is_trained, weight.known_used = not weight.is_trained, False
            proven = {weight for weight in due if weight.is_trained}
            self._awaiting = [weight for weight in self._awaiting if weight not in proven]
        running = sum([weight.phase_gemms.is_sparse for weight in self._weights.values()])
        if running > self._checked:  # layers that were 2:4 already run before the others do
            self._check_first_step(stepped)
        elif running and any(map(_may_have_run, self._unproven)):
            self.agree()
        for weight in self._unproven if self._checked else ():  # of an optimizer that steps later
            if weight.phase_gemms.is_sparse and id(weight.store.parameter) in stepped:
                weight.is_presumed_used = False

    def agree(self) -> None:
        """Shares which layers have run, as ranks may call different ones. A collective."""
        if unknown := [weight for weight in self._unproven if not weight.known_used]:
            counts = self._ranks.sum([weight.is_used for weight in unknown])
            for weight, count in zip(unknown, counts, strict=True):
                weight.known_used = bool(count)
            used = {role for weight, role in self._roles.items() if weight.known_used}
            for weight in unknown:
                is_running = weight.is_trained and weight.phase_gemms.is_sparse
                weight.known_used |= is_running and self._roles[weight] in used
        for weight in self._unproven:
            if weight.known_used and weight.gemms == DENSE:
                weight.follow_phase()
        proven = {weight for weight in self._unproven if weight.known_used} - set(self._awaiting)
        self._unproven = [weight for weight in self._unproven if weight not in proven]

    def check_in_place(self) -> list[WeightState]:
        """Warns of the layers that other code has taken out of the run, and gives them."""
        modules = set(self._model.modules())
        gone = [name for name, weight in self._held.items() if not weight.is_in_charge(modules)]
        replaced = [self._held.pop(name) for name in gone]
        if gone:
            warn(
                f"These layers were replaced, restored or converted again during the run, which no "
                f"longer keeps them 2:4: {listing(gone)}. Do that before training, or to a copy."
            )
        return replaced

    def _check_first_step(self, stepped: Set[int]) -> None:
        held = self._held.items()
        running = {name: weight for name, weight in held if weight.phase_gemms.is_sparse}
        if not self._has_had_its_turn(running.values(), stepped):
            return
        # One that has just had its first gradient ran dense, and is judged at the next step.
        if any(weight.gemms == DENSE and weight.is_trained for weight in running.values()):
            return
        self._checked = sum(weight.phase_gemms.is_sparse for weight in self._weights.values())
        is_any_awake = any(weight.gemms != DENSE for weight in running.values())
        self.agree()
        for weight in running.values():
            weight.is_presumed_used &= _is_due_later(weight, stepped)
        calls = sum(weight.usage.calls + weight.known_used for weight in running.values())
        (calls,) = self._ranks.sum([calls])
        if is_any_awake and not calls:
            raise RuntimeError(
                f"No converted layer was called in the first sparse step, so training would stay "
                f"dense: {listing(running)}. {_DIRECT_READS}. Turn that off, or select other "
                "layers."
            )
        teachers, others = list[str](), list[str]()
        for name, weight in running.items():
            if weight.phase_gemms.training_only:  # the model stays dense, so this is no surprise
                continue
            if not (weight.is_used or _is_due_later(weight, stepped)):
                is_frozen = not (weight.is_trained or weight.store.parameter.requires_grad)
                (teachers if is_frozen else others).append(name)
        if teachers:
            warn(
                f"These converted layers are frozen, as a teacher's are, so they stay dense until "
                f"they are trained: {listing(teachers)}. To prune one anyway, name it in `layers`."
            )
        if others:
            warn(
                f"These converted layers are not trained, or were not called in the first sparse "
                f"step: {listing(others)}. They may serve as a reference, or in validation only. "
                f"{_DIRECT_READS}. They run dense, in evaluation too, until training calls them."
            )

    def _has_had_its_turn(self, running: Iterable[WeightState], stepped: Set[int]) -> bool:
        """Whether this step trains the converted layers. Another optimizer's can come first."""
        trained = (weight.store for weight in running if weight.is_trained)
        if stores := [store for store in trained if store.parameter.requires_grad]:
            return any(id(store.parameter) in stepped and store.has_gradient for store in stores)
        is_sharded = any(weight.store.is_sharded for weight in running)
        return any(
            id(parameter) in stepped and (is_sharded or parameter.grad is not None)
            for parameter in self._model.parameters()
        )


def _is_due_later(weight: WeightState, stepped: Set[int]) -> bool:
    """Whether another optimizer trains the weight, and may not have had its turn yet."""
    parameter = weight.store.parameter
    return weight.is_trained and parameter.requires_grad and id(parameter) not in stepped


def _may_have_run(weight: WeightState) -> bool:
    """Whether the layer may have had its first sparse call. Unlike a count, ranks agree on it."""
    is_open = weight.phase_gemms.is_sparse and weight.is_trained and not weight.known_used
    return is_open and (weight.store.has_gradient or not weight.store.parameter.requires_grad)
