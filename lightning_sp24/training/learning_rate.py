"""The learning rate at which pruned weights recover."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_sp24.errors import warn
from lightning_sp24.weights.state import WeightState

# Adam moves a weight by about its rate, so that is a fraction of the weights' size. It is GPT-2's
# best, and scales to near the best of SmolLM2-135M and of Pythia-14M, on smaller steps.
_FRACTION, _STEP_TOKENS, _WIDTH = 0.005, 32_768, 768
_USUAL_TOKENS, _FAR_TOO_LOW = 4096, 0.1


def to_recover(weights: Iterable[Tensor], step_tokens: int, width: int = _WIDTH) -> float:
    """Adam's peak rate for these dense weights, in a model of that width."""
    sizes = (weight.detach().float().square().mean().sqrt().cpu() for weight in weights)
    scale = (min(step_tokens / _STEP_TOKENS, 1) * _WIDTH / width) ** 0.5
    return _FRACTION * float(torch.stack([*sizes]).median()) * scale


def warn_if_too_low(weights: Iterable[WeightState], optimizers: Iterable[Optimizer]) -> None:
    """Warns if an optimizer like Adam will hardly move the `weights`, which are to be pruned."""
    parts = {id(weight.store.parameter): weight.store.local() for weight in weights}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    for group in filter(lambda group: "betas" in group, groups):
        trained = (id(weight) for weight in group["params"] if weight.requires_grad)
        own = [parts[key] for key in trained if key in parts and parts[key].numel()]
        if own and (peak := _peak(group)) < _FAR_TOO_LOW * (rate := to_recover(own, _USUAL_TOKENS)):
            warn(
                f"The learning rate, at most {peak:.2g}, is far too low to recover from pruning: "
                f"half of each weight goes, and the rest has to move. Try about {rate:.1g}."
            )
            return


def _peak(group: Mapping[str, float]) -> float:
    """A scheduler may be warming up, and notes where it is going."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr"))
